//! The plumbing that `cuda` and `nvml` share: declaring a driver function, and reading its output.

use crate::base::status::Status;

/// Declares a library's functions. One that is not there fails with the library's "missing function" status.
macro_rules! functions {
    ($library:ident: $(fn $name:ident($($argument:ident: $kind:ty),*);)*) => {
        #[cfg(test)]
        pub fn signatures() -> Vec<$crate::base::signature::Signature> {
            vec![$($crate::base::signature::signature!($name($($argument: $kind),*))),*]
        }

        /// Looks every function up, once the library is bound. A later look-up could deadlock: it would wait for the
        /// loader with one of the shim's locks held, while a library's constructor waits for that lock in a hook.
        fn look_up_all() {
            $(symbols::$name.address();)*
        }

        #[allow(non_upper_case_globals)]
        mod symbols {
            use $crate::base::loader::{Symbol, $library};

            $(pub static $name: Symbol = Symbol::new(&$library, concat!(stringify!($name), "\0"));)*
        }

        $(functions!(@one $library $name($($argument: $kind),*));)*
    };
    (@one $library:ident $name:ident($($argument:ident: $kind:ty),*)) => {
        #[allow(non_snake_case)]
        unsafe fn $name($($argument: $kind),*) -> Result<(), Status> {
            let address = symbols::$name.address().ok_or($library.missing_function)?;
            // SAFETY: the signature is NVIDIA's, and the caller vouches for the arguments.
            unsafe { std::mem::transmute::<usize, unsafe extern "C" fn($($kind),*) -> Status>(address)($($argument),*) }
                .into_result()
        }
    };
}
pub(super) use functions;

/// Runs a call that writes its result through a pointer, and returns that result.
pub fn output<T: Default>(call: impl FnOnce(&mut T) -> Result<(), Status>) -> Result<T, Status> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}
