//! Finds a copy of CUDA that `dlmopen` has loaded into a namespace of its own, and hides the cards from it.
//!
//! Nothing is preloaded into such a namespace, so its calls to the driver pass no hook. It also has its own C library,
//! and so its own environment, in which the shim can tell that one copy of the driver to use no card.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null;

use super::handle;
use super::library::CUDA;
use crate::base::environment;

const NO_CARDS: &CStr = c"CUDA_VISIBLE_DEVICES=";

/// Holds the address of `environ` in a namespace that has a copy of CUDA.
pub struct NamespaceWithDriver(*mut *const *const c_char);

impl NamespaceWithDriver {
    /// Returns the namespace of a handle, unless it is the program's own or the handle leads to no driver. The handle
    /// must be open.
    pub unsafe fn of(library: *mut c_void) -> Option<Self> {
        let mut namespace: libc::Lmid_t = 0;
        // SAFETY: the caller vouches for the handle, and the path lives as long as the handle's libraries.
        unsafe {
            if libc::dlinfo(library, libc::RTLD_DI_LMID, (&raw mut namespace).cast()) != 0 {
                // musl has no namespaces.
                libc::dlerror();
            }
            if namespace == 0 {
                return None;
            }
            let (_, path) = handle::locate(handle::symbol(library, c"cuInit")?)?;
            let environment = handle::symbol(library, c"environ")?;
            CUDA.is_named_in(CStr::from_ptr(path)).then_some(Self(environment as *mut _))
        }
    }

    /// Makes that copy's `cuInit` find no card. Returns `false` if that has been done already.
    pub fn hide_cards(self) -> bool {
        // SAFETY: this is the namespace's own list. The old array may be the program's too, so it is only read.
        unsafe {
            let entries = || environment::entries(*self.0);
            if entries().next() == Some(NO_CARDS) {
                return false;
            }
            let others = entries().filter(|entry| !entry.to_bytes().starts_with(NO_CARDS.to_bytes()));
            let list = Vec::from_iter([NO_CARDS].into_iter().chain(others).map(CStr::as_ptr).chain([null()]));
            *self.0 = list.leak().as_ptr();
        }
        true
    }
}
