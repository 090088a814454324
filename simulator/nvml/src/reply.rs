//! NVML's conventions for returning strings, lists and versioned structures to the caller.

use std::ffi::c_char;

use aliquot_simulator::abi::Out;

use crate::error::{Error, Result};
use crate::export::machine;

/// Writes a string. Unlike CUDA, NVML fails if the buffer is too short.
pub fn write_text(buffer: Out<c_char>, capacity: u32, text: &str) -> Result {
    machine()?;
    if text.len() >= capacity as usize {
        return Err(Error::InsufficientSize);
    }
    Ok(buffer.set_text(text, capacity as usize)?)
}

/// Writes a list. `count` holds the buffer's capacity before the call, and the number of rows afterwards.
pub fn write_rows<T>(rows: impl IntoIterator<Item = T>, count: Out<u32>, buffer: Out<T>) -> Result {
    let mut length = count.get()?;
    let outcome = fill_rows(rows, &mut length, buffer);
    count.set(length)?;
    outcome
}

/// Does the same as [`write_rows`], for a count that is a field of a structure.
///
/// The count is updated even if the buffer is too short, which is how a caller learns the size that it needs.
pub fn fill_rows<T>(rows: impl IntoIterator<Item = T>, count: &mut u32, buffer: Out<T>) -> Result {
    let rows: Vec<_> = rows.into_iter().collect();
    let capacity = if buffer.is_null() { 0 } else { *count as usize };
    *count = rows.len() as u32;
    if rows.len() > capacity {
        return Err(Error::InsufficientSize);
    }
    Ok(rows.into_iter().enumerate().try_for_each(|(index, row)| buffer.set_at(index, row))?)
}

/// Returns the value of a structure's `version` field, which combines its size with its version number.
pub fn struct_version<T>(number: u32) -> u32 {
    size_of::<T>() as u32 | number << 24
}

/// Checks that the `version` field from the caller names version `number` of the structure `T`.
pub fn require_version<T>(field: u32, number: u32) -> Result {
    if field == struct_version::<T>(number) { Ok(()) } else { Err(Error::ArgumentVersionMismatch) }
}
