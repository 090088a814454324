//! A wrapper for the pointers that a program passes to hooks, which keeps `unsafe` out of the hooks' bodies.

use std::ffi::{CStr, c_char};

use crate::base::outcome::{Outcome, Stop};
use crate::base::status::Status;

/// Holds a pointer that the program passed. The driver's API requires it to be valid or null, so these methods are as
/// safe as the program's own call.
#[repr(transparent)]
pub struct Pointer<T>(*mut T);

impl<T> Clone for Pointer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Pointer<T> {}

impl<T: Copy> Pointer<T> {
    /// Points to an array of the shim's, which the program will only read.
    pub fn to_read_only(values: &'static [T]) -> Self {
        Self(values.as_ptr().cast_mut())
    }

    /// Wraps a pointer that the program passed in a field of a structure.
    pub fn from_field(array: *mut T) -> Self {
        Self(array)
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Reads the value, or returns `None` if the pointer is null.
    pub fn get(self) -> Option<T> {
        self.element(0).map(|element| {
            // SAFETY: see the type's comment.
            unsafe { element.read_unaligned() }
        })
    }

    /// Reads an input. If the pointer is null, the call is passed to the driver, which reports the error.
    pub fn input(self) -> Outcome<T> {
        self.get().ok_or(Stop::Bypass)
    }

    /// Reads an output of a call that has succeeded. If the pointer is null, the hook ends and reports that success.
    pub fn output(self) -> Outcome<T> {
        self.get().ok_or(Stop::Fail(Status::SUCCESS))
    }

    /// Lets `change` modify a value that is both an input and an output. It is written back even if `change` fails.
    pub fn update(self, change: impl FnOnce(&mut T) -> Outcome) -> Outcome {
        let mut value = self.input()?;
        let outcome = change(&mut value);
        self.set(value);
        outcome
    }

    /// Writes a value, unless the pointer is null.
    pub fn set(self, value: T) {
        self.set_all(&[value]);
    }

    /// Fills the start of an array. The caller must check the capacity that the program gave.
    pub fn set_all(self, values: &[T]) {
        for (index, value) in values.iter().enumerate() {
            if let Some(element) = self.element(index) {
                // SAFETY: see the type's comment.
                unsafe { element.write_unaligned(*value) };
            }
        }
    }

    /// Reads the first `count` elements of an array.
    pub fn get_all(self, count: usize) -> Vec<T> {
        (0..count).filter_map(|index| Self(self.element(index)?).get()).collect()
    }

    fn element(self, index: usize) -> Option<*mut T> {
        (!self.is_null()).then(|| self.0.wrapping_add(index))
    }
}

impl Pointer<c_char> {
    /// Reads a C string, or returns `None` if the pointer is null or the string is not UTF-8.
    pub fn text(&self) -> Option<&str> {
        // SAFETY: see the type's comment.
        self.element(0).and_then(|start| unsafe { CStr::from_ptr(start) }.to_str().ok())
    }
}
