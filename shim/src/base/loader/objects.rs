//! Searches the program and its loaded libraries, in the order in which the loader lists them. The shim uses
//! this to find a driver that was loaded by path, and to learn which library has called `dlsym`.

use std::ffi::{CStr, CString, c_int, c_void};

use super::handle::Handle;

/// Describes the program or one loaded library.
struct Object<'a> {
    path: &'a CStr,
    info: &'a libc::dl_phdr_info,
}

impl Object<'_> {
    fn contains(&self, address: usize) -> bool {
        // SAFETY: the loader describes an array of this length.
        let segments =
            unsafe { std::slice::from_raw_parts(self.info.dlpi_phdr, self.info.dlpi_phnum.into()) };
        let offset = (address as u64).wrapping_sub(self.info.dlpi_addr);
        segments.iter().any(|segment| {
            segment.p_type == libc::PT_LOAD && offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz
        })
    }
}

/// Calls `pick` on each loaded object, and returns its first `Some`.
fn find<T>(mut pick: impl FnMut(Object) -> Option<T>) -> Option<T> {
    type Visitor<'a> = &'a mut dyn FnMut(Object) -> bool;
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the loader passes a named object, and the visitor that `find` gave it.
        unsafe {
            (*visitor.cast::<Visitor>())(Object { path: CStr::from_ptr((*info).dlpi_name), info: &*info })
                .into()
        }
    }

    let mut found = None;
    let mut visitor: Visitor = &mut |object| {
        found = pick(object);
        found.is_some()
    };
    // SAFETY: the visitor outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut visitor).cast()) };
    found
}

/// Returns the path of the first object whose path `is_wanted`.
pub fn first_path(is_wanted: impl Fn(&CStr) -> bool) -> Option<CString> {
    find(|Object { path, .. }| is_wanted(path).then(|| path.to_owned()))
}

/// Returns how many places the object that holds the address `later` comes after the one that holds
/// `earlier`, or `None` if it comes before.
pub fn distance(earlier: usize, later: usize) -> Option<usize> {
    let mut steps = None;
    find(|object| {
        steps = if object.contains(earlier) { Some(0) } else { steps.map(|steps| steps + 1) };
        object.contains(later).then_some(steps)
    })?
}

/// Returns the path of the library that holds `address`, which must stay loaded meanwhile.
pub fn path_at(address: usize) -> Option<CString> {
    let path = find(|object| object.contains(address).then_some(object.path.as_ptr()))?;
    // SAFETY: the path lives as long as its library.
    Some(unsafe { CStr::from_ptr(path) }.to_owned()).filter(|path| !path.is_empty())
}

/// Returns a handle of the library that holds `address`. The handle is valid while that library stays loaded.
pub fn handle_of(address: usize) -> Option<*mut c_void> {
    Handle::of_loaded(&path_at(address)?).map(|library| library.raw())
}
