//! Reading files in a folder that somebody else controls.

use std::ffi::{CString, OsStr};
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub struct Folder(File);

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let flags = libc::O_PATH | libc::O_DIRECTORY | libc::O_NOFOLLOW;
        OpenOptions::new().read(true).custom_flags(flags).open(path).map(Self)
    }

    /// Opens a plain file of exactly `size` bytes.
    pub fn file(&self, name: &OsStr, size: usize) -> io::Result<File> {
        // Merely opening a device can set it off, so the file is pinned and looked at first.
        let (name, flags) =
            (CString::new(name.as_bytes())?, libc::O_PATH | libc::O_NOFOLLOW | libc::O_CLOEXEC);
        // SAFETY: the name is a C string, and nothing else owns the new descriptor.
        let pinned = match unsafe { libc::openat(self.0.as_raw_fd(), name.as_ptr(), flags) } {
            ..0 => return Err(io::Error::last_os_error()),
            // SAFETY: as above.
            descriptor => unsafe { File::from_raw_fd(descriptor) },
        };
        let metadata = pinned.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a plain file"));
        }
        if metadata.len() != size as u64 {
            return Err(io::Error::other(format!("it has {} bytes, and should have {size}", metadata.len())));
        }
        // Without O_NONBLOCK, a lease on the file would hold this up for 45 seconds.
        let again = format!("/proc/self/fd/{}", pinned.as_raw_fd());
        OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(again).map_err(|error| match error
            .kind()
        {
            io::ErrorKind::NotFound => io::Error::other("/proc is not mounted"),
            _ => error,
        })
    }
}

/// The word at a byte offset, or zero past the end.
pub fn word(bytes: &[u8], offset: usize) -> u64 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |word| u64::from_le_bytes(*word))
}

/// The same for half a word.
pub fn half_word(bytes: &[u8], offset: usize) -> u32 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |half| u32::from_le_bytes(*half))
}
