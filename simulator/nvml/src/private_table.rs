//! The undocumented table of functions from which `nvidia-smi` takes its process list.

use std::sync::LazyLock;

use aliquot_simulator::abi::{In, Out, text_array};

use crate::error::Error;
use crate::export::enter;
use crate::handle::Device;
use crate::process::{Process, compute_processes, write_empty_list};
use crate::reply::write_rows;
use crate::system::process_name;

/// `nvidia-smi` asks for the table by this UUID.
const TABLE_ID: [u8; 16] = 0xc4fe3e6c_c98f_6c4e_a327_ee696e12f7c4_u128.to_be_bytes();
/// The table has this many words.
const WORDS: usize = 251;

/// Describes one process, in the layout that `nvidia-smi` expects.
#[repr(C)]
struct Row {
    process: Process,
    _unknown: u64,
    name: [u8; 4096],
}

extern "C" fn list_compute(device: Device, count: Out<u32>, rows: Out<Row>) -> u32 {
    let row = |process: Process| Row {
        name: text_array(&process_name(process.pid).unwrap_or_default()),
        _unknown: 0,
        process,
    };
    enter("private process list", || write_rows(compute_processes(device)?.into_iter().map(row), count, rows))
}

extern "C" fn list_graphics(device: Device, count: Out<u32>) -> u32 {
    enter("private process list", || write_empty_list(device, count))
}

extern "C" fn not_supported() -> u32 {
    Error::NotSupported as u32
}

/// The first word is the table's size in bytes, and the others are functions.
static TABLE: LazyLock<[usize; WORDS]> = LazyLock::new(|| {
    std::array::from_fn(|word| match word {
        0 => WORDS * size_of::<usize>(),
        213 => list_compute as *const () as usize,
        214 | 215 => list_graphics as *const () as usize,
        _ => not_supported as *const () as usize,
    })
});

exports! {
    fn nvmlInternalGetExportTable (table: Out<*const usize>, id: In<[u8; 16]>) {
        if id.get()? != TABLE_ID {
            return Err(Error::InvalidArgument);
        }
        Ok(table.set(TABLE.as_ptr())?)
    }
}
