//! Modules and libraries, which hold code, and the kernels in them.
//!
//! The simulator never runs code. It scans PTX only for the names of the kernels and for the memory that they need.

use std::ffi::CString;

use crate::base::error::{Error, Result, require};
use crate::base::handle::Handle;

/// ELF files, fat binaries and their wrappers begin with these bytes, after lossy conversion to UTF-8.
const BINARY_MAGIC: [&str; 3] = ["\x7fELF", "P\u{fffd}U", "\u{fffd}CbF"];

/// Holds a module or a library.
pub struct Module {
    /// The names of the kernels. This is `None` for a binary, which is not parsed and so accepts every name.
    pub kernel_names: Option<Vec<String>>,
    /// The memory that the code takes in each context into which it is loaded.
    pub bytes: u64,
    /// The bytes of stack that each thread of its kernels needs.
    pub stack: u64,
    /// The context of a module. A library has none, and is loaded into each context that uses it.
    pub owner: Option<Handle>,
    /// The contexts that have been charged for the code.
    pub loaded_in: Vec<Handle>,
}

impl Module {
    /// Scans an image.
    ///
    /// The code takes the size of the image plus its `.global` byte arrays, in whole pages. The stack is the
    /// size of its `.local` byte arrays.
    pub fn parse(image: &str, owner: Option<Handle>, page: u64) -> Result<Self> {
        let is_binary = BINARY_MAGIC.iter().any(|magic| image.starts_with(magic));
        require(is_binary || image.contains(".version"), Error::InvalidImage)?;
        let first_word =
            |rest: &str| rest.trim_start().split(['(', ' ', '\n', '{']).next().map(str::to_owned);
        let kernel_names =
            (!is_binary).then(|| image.split(".entry").skip(1).filter_map(first_word).collect());
        let array_bytes = |space: &str| -> u64 {
            let lines = image.lines().filter(|line| line.contains(space) && line.contains(".b8 "));
            lines.filter_map(|line| line.split(['[', ']']).nth(1)?.parse().ok()).fold(0, u64::saturating_add)
        };
        let bytes = array_bytes(".global ").saturating_add(image.len() as u64);
        let bytes = bytes.checked_next_multiple_of(page).ok_or(Error::OutOfMemory)?;
        Ok(Self { kernel_names, bytes, stack: array_bytes(".local "), owner, loaded_in: Vec::new() })
    }
}

/// Holds a kernel. One handle serves as both its `CUfunction` and its `CUkernel`.
#[derive(Clone, PartialEq)]
pub struct Function {
    pub module: Handle,
    pub name: CString,
}

/// Says how a kernel behaves. The start of its name decides.
#[derive(Clone, Copy, PartialEq)]
pub enum Behaviour {
    /// A `spin…` kernel runs for as many nanoseconds as its first parameter says.
    Spin,
    /// A `meet…` or `nccl…` kernel stays on the card until any process launches another such kernel.
    /// It then runs like a `spin…` kernel.
    Collective,
    /// A `touch…` kernel is an ordinary one that also uses pageable memory. Its first two parameters are the
    /// address and the size.
    Touch,
    /// Any other kernel takes a fixed time for each wave of blocks.
    Ordinary,
}

impl Function {
    pub fn behaviour(&self) -> Behaviour {
        match self.name.to_bytes() {
            name if name.starts_with(b"spin") => Behaviour::Spin,
            name if name.starts_with(b"meet") || name.starts_with(b"nccl") => Behaviour::Collective,
            name if name.starts_with(b"touch") => Behaviour::Touch,
            _ => Behaviour::Ordinary,
        }
    }
}
