//! Pointer arguments for the C functions that the simulated CUDA and NVML libraries export.
//!
//! [`In`] and [`Out`] have no constructors, so a value can only arrive as an argument from a C caller. NVIDIA's
//! APIs oblige that caller to pass either null or a valid pointer, which is why the methods here are safe.

use std::ffi::{CStr, c_char};

/// Says that a pointer argument was null.
#[derive(Debug)]
pub struct Null;

/// Wraps a pointer to which the function writes a result. Some functions first read a capacity from it.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Out<T> {}

impl<T> Out<T> {
    /// Returns whether the caller passed null.
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Fails if the caller passed null. A function uses this to check its arguments before it changes anything.
    pub fn require(&self) -> Result<(), Null> {
        if self.is_null() { Err(Null) } else { Ok(()) }
    }

    /// Writes the result.
    pub fn set(&self, value: T) -> Result<(), Null> {
        self.set_at(0, value)
    }

    /// Writes one element of an array whose length the caller gave.
    pub fn set_at(&self, index: usize, value: T) -> Result<(), Null> {
        self.require()?;
        // SAFETY: the pointer is not null, so the C caller guarantees that the element can be written.
        unsafe { self.0.add(index).write(value) };
        Ok(())
    }

    /// Reads the value that the caller stored before the call.
    pub fn get(&self) -> Result<T, Null>
    where
        T: Copy,
    {
        In(self.0.cast_const()).get()
    }
}

impl Out<c_char> {
    /// Writes as much of `text` as fits in `capacity` bytes, including a terminating NUL.
    pub fn set_text(&self, text: &str, capacity: usize) -> Result<(), Null> {
        let bytes = text.bytes().take(capacity.checked_sub(1).ok_or(Null)?).chain([0]);
        bytes.enumerate().try_for_each(|(index, byte)| self.set_at(index, byte as c_char))
    }
}

/// Wraps a pointer from which the function reads an argument.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    /// Returns a pointer to one element of an array whose length the caller gave.
    pub fn at(self, index: usize) -> Self {
        if self.0.is_null() { self } else { Self(self.0.wrapping_add(index)) }
    }

    /// Reads the value.
    pub fn get(&self) -> Result<T, Null> {
        if self.0.is_null() {
            return Err(Null);
        }
        // SAFETY: the pointer is not null, so the C caller guarantees that it can be read.
        Ok(unsafe { self.0.read_unaligned() })
    }
}

impl In<c_char> {
    /// Reads a NUL-terminated string, and replaces any bytes that are not UTF-8.
    pub fn text(&self) -> Result<String, Null> {
        self.get()?;
        // SAFETY: the pointer is not null, so the C caller guarantees that it points to a C string.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}

/// Returns `text` as a NUL-terminated C array, truncated if it does not fit.
pub fn text_array<const N: usize>(text: &str) -> [u8; N] {
    let mut array = [0; N];
    let length = text.len().min(N - 1);
    array[..length].copy_from_slice(&text.as_bytes()[..length]);
    array
}
