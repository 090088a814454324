//! NVIDIA's two libraries and their functions, each looked up when it is first needed and then remembered.
//! Hooks and the shim's own driver calls both get their addresses from here.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::objects;
use super::real_dlsym::real_dlsym;
use crate::base::status::Status;

pub static CUDA: Library = Library {
    soname: c"libcuda.so.1",
    handle: AtomicPtr::new(null_mut()),
    missing_function: Status::CUDA_NOT_SUPPORTED,
    refusal: Status::CUDA_NOT_PERMITTED,
};

pub static NVML: Library = Library {
    soname: c"libnvidia-ml.so.1",
    handle: AtomicPtr::new(null_mut()),
    missing_function: Status::NVML_FUNCTION_NOT_FOUND,
    refusal: Status::NVML_NO_PERMISSION,
};

/// Describes CUDA or NVML.
pub struct Library {
    soname: &'static CStr,
    /// The handle is never closed, so addresses in the library stay valid.
    handle: AtomicPtr<c_void>,
    /// The status to return for a function that the library lacks.
    pub missing_function: Status,
    /// The status to return when the share cannot be enforced.
    pub refusal: Status,
}

impl Library {
    /// Loads the library if the program has not, and returns whether it is available.
    pub fn load(&self) -> bool {
        self.handle().or_else(|| self.open(self.soname, 0)).is_some()
    }

    /// Returns a handle of the library if the program has loaded it, under any name or path.
    fn handle(&self) -> Option<*mut c_void> {
        let known = Some(self.handle.load(Acquire)).filter(|handle| !handle.is_null());
        known.or_else(|| self.open(self.soname, libc::RTLD_NOLOAD)).or_else(|| {
            self.open(&objects::path_of(self.soname.to_bytes().strip_suffix(b".1")?)?, libc::RTLD_NOLOAD)
        })
    }

    fn open(&self, name: &CStr, flags: c_int) -> Option<*mut c_void> {
        // SAFETY: the name is a C string, and NVIDIA's libraries are made to be loaded late.
        let handle = clear_error_if_null(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) })?;
        self.handle.store(handle, Release);
        Some(handle)
    }
}

/// Turns a null result of the loader into `None`, and clears the error. Otherwise the program's next
/// `dlerror` would report the shim's failure.
fn clear_error_if_null(found: *mut c_void) -> Option<*mut c_void> {
    if found.is_null() {
        // SAFETY: `dlerror` has no preconditions.
        unsafe { libc::dlerror() };
        return None;
    }
    Some(found)
}

/// Names one function of a library, and caches the function's address.
pub struct Symbol {
    pub library: &'static Library,
    terminated_name: &'static str,
    address: AtomicUsize,
}

impl Symbol {
    const UNKNOWN: usize = 0;
    const MISSING: usize = 1;

    pub const fn new(library: &'static Library, terminated_name: &'static str) -> Self {
        assert!(matches!(terminated_name.as_bytes(), [.., 0]));
        Self { library, terminated_name, address: AtomicUsize::new(Self::UNKNOWN) }
    }

    pub fn name(&self) -> &'static str {
        &self.terminated_name[..self.terminated_name.len() - 1]
    }

    /// Returns the function's address if an earlier look-up found it. It never calls the loader.
    #[inline(always)]
    pub fn known_address(&self) -> Option<usize> {
        Some(self.address.load(Relaxed)).filter(|&address| address > Self::MISSING)
    }

    /// Returns the function's address, if the library is loaded and has the function.
    #[inline]
    pub fn address(&self) -> Option<usize> {
        match self.address.load(Relaxed) {
            Self::UNKNOWN => self.look_up(),
            Self::MISSING => None,
            address => Some(address),
        }
    }

    #[cold]
    fn look_up(&self) -> Option<usize> {
        // SAFETY: the handle is open, and `new` checked that the name is terminated.
        let found = clear_error_if_null(unsafe {
            real_dlsym()(self.library.handle()?, self.terminated_name.as_ptr().cast())
        });
        let address = found.map(|address| address as usize);
        self.address.store(address.unwrap_or(Self::MISSING), Relaxed);
        address
    }
}
