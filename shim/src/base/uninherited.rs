//! A pointer that is null again in every child process, so that a child never acts on its parent's state.
//!
//! A fork handler is not enough, because `clone` and `_Fork` run none. So the kernel is asked to wipe the pointer's page.

use std::ops::Deref;
use std::sync::atomic::AtomicPtr;

/// Holds the pointer on a page of its own. It must be a static that starts as zeroes, which makes the page anonymous.
#[repr(C, align(4096))]
pub struct Uninherited<T>(AtomicPtr<T>);

impl<T> Uninherited<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// Has the kernel wipe the pointer in children. Kernels before 4.14 cannot, so a fork handler must clear it too.
    pub fn wipe_in_children(&'static self) {
        let page = std::ptr::from_ref(self).cast_mut().cast();
        // SAFETY: the page holds nothing but the pointer, for which zeroes are valid.
        unsafe { libc::madvise(page, size_of::<Self>(), libc::MADV_WIPEONFORK) };
    }
}

impl<T> Deref for Uninherited<T> {
    type Target = AtomicPtr<T>;

    #[inline(always)]
    fn deref(&self) -> &AtomicPtr<T> {
        &self.0
    }
}
