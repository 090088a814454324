//! Searches the program and its loaded libraries, in the order in which the loader lists them. The shim uses
//! this to find a driver that was loaded by path, and to learn which library has called `dlsym`.

use std::ffi::{CStr, CString, c_int, c_void};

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

/// Returns the path of the first object whose file name starts with `stem`.
pub fn path_of(stem: &[u8]) -> Option<CString> {
    find(|Object { path, .. }| {
        path.to_bytes().rsplit(|&byte| byte == b'/').next()?.starts_with(stem).then(|| path.to_owned())
    })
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

/// Returns a handle of the library that holds `address`. The handle is valid while that library stays loaded.
pub fn handle_of(address: usize) -> Option<*mut c_void> {
    let path = find(|object| object.contains(address).then(|| object.path.to_owned()))
        .filter(|path| !path.is_empty())?;
    // SAFETY: the library is loaded already, so no code runs, and closing it only undoes the opening.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        (!handle.is_null() && libc::dlclose(handle) == 0).then_some(handle)
    }
}
