//! The `hooks!` macro, which declares hooks, and the code that runs around every hook's body.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::pointer::Pointer;
use crate::base::driver::cuda::Stream;
use crate::base::loader::{Library, Symbol};
use crate::base::nesting::Mark;
use crate::base::outcome::{Outcome, Stop};
use crate::base::status::Status;

/// Declares hooks for the functions of one library, and lists them in a static called `HOOKS`.
///
/// ```text
/// hooks! { CUDA:
///     fn name | other_name(argument: Type, ...) = |real| body;
///     fn name(argument: Type, ...) = |real| body, unless condition;
/// }
/// ```
///
/// The names and the arguments are NVIDIA's. An argument that the shim only passes on can be a `usize`. The body is
/// given the driver's function as a [`Real`], and returns an [`Outcome`].
///
/// `unless` adds a hot path. If the condition holds, the hook jumps straight to the driver. The condition runs outside
/// [`guard`], so it must not panic or call the driver.
///
/// A body runs behind a `Shield`, so that its thread cannot be cancelled there. Two attributes change that:
///
/// - `#[unshielded]` saves those instructions. Every path of the body that makes a system call must raise its own.
/// - `#[driver_first]` is for calls that wait for the card. The driver runs before the body and outside it, so the
///   program can cancel the wait or jump out of it, as it could without the shim. `real.call()` only gives the result.
macro_rules! hooks {
    ($library:ident: $($(#[$mode:ident])? fn $($name:ident)|+ ($($arguments:tt)*) = $body:expr $(, unless $skip:expr)?;)*) => {
        $(hooks!(@each_name $library [$($mode)?] [$($name)+] ($($arguments)*) $body, [$($skip)?]);)*

        pub(super) static HOOKS: &[&$crate::hooks::declare::Hook] = &[$($(&$name::HOOK),+),*];
    };
    (@each_name $library:ident $mode:tt [$($name:ident)+] $arguments:tt $body:expr, $skip:tt) => {
        $(hooks!(@one $library $mode $name $arguments $body, $skip);)+
    };
    (@one $library:ident $mode:tt $name:ident ($($argument:ident: $kind:ty),* $(,)?) $body:expr, $skip:tt) => {
        // A module can share the function's name, which gives each hook a place for its static.
        mod $name {
            #[allow(unused_imports, reason = "only tests name the arguments' types here")]
            use super::*;

            pub static HOOK: $crate::hooks::declare::Hook = $crate::hooks::declare::Hook {
                real: $crate::base::loader::Symbol::new(
                    &$crate::base::loader::$library,
                    concat!(stringify!($name), "\0"),
                ),
                function: || super::$name as *const () as usize,
                #[cfg(test)]
                signature: || $crate::base::signature::signature!($name($($argument: $kind),*)),
            };
        }

        #[cfg_attr(not(test), unsafe(no_mangle))]
        extern "C" fn $name($($argument: $kind),*) -> $crate::base::status::Status {
            type Function = unsafe extern "C" fn($($kind),*) -> $crate::base::status::Status;
            hooks!(@hot_path $name Function ($($argument: $kind),*) $skip {
                // SAFETY: the driver's function has this signature, and gets the program's own arguments.
                let forward = move |address| unsafe { std::mem::transmute::<usize, Function>(address)($($argument),*) };
                hooks!(@run $mode $name forward $body)
            })
        }
    };
    (@run [] $name:ident $forward:ident $body:expr) => {{
        let _shield = $crate::base::shield::Shield::raise();
        hooks!(@run [unshielded] $name $forward $body)
    }};
    (@run [unshielded] $name:ident $forward:ident $body:expr) => {{
        let is_per_thread = const { matches!(stringify!($name).as_bytes(), [.., b'_', b'p', b't', b's', b'z']) };
        $name::HOOK.enter(is_per_thread, &$forward, $body)
    }};
    (@run [driver_first] $name:ident $forward:ident $body:expr) => {{
        // The hook's frame holds nothing while the driver waits, so a thread that ends there leaves nothing behind.
        #[inline(never)]
        extern "C" fn address() -> usize {
            $name::HOOK.real.address().unwrap_or(0)
        }
        #[inline(never)]
        extern "C" fn afterwards(status: $crate::base::status::Status) -> $crate::base::status::Status {
            let result = |_| status;
            hooks!(@run [] $name result $body)
        }
        match address() {
            0 => $name::HOOK.real.library.missing_function,
            address => afterwards($forward(address)),
        }
    }};
    (@hot_path $name:ident $function:ident $arguments:tt [] $slow_path:block) => { $slow_path };
    (@hot_path $name:ident $function:ident ($($argument:ident: $kind:ty),*) [$skip:expr] $slow_path:block) => {{
        // With the slow path in a function of its own, the hook needs no stack frame, and ends in a single jump.
        #[inline(never)]
        extern "C" fn slow_path($($argument: $kind),*) -> $crate::base::status::Status $slow_path

        let driver = $name::HOOK.real.known_address().filter(|_| $skip);
        // SAFETY: the driver's function has this signature, and gets the program's own arguments.
        unsafe {
            let to_function = |address| std::mem::transmute::<usize, $function>(address);
            driver.map_or(slow_path as $function, to_function)($($argument),*)
        }
    }};
}
pub(super) use hooks;

/// Describes one hook.
pub struct Hook {
    /// The driver's function that the hook stands in for.
    pub real: Symbol,
    /// Returns the hook's own address, which a static cannot hold as a number.
    pub function: fn() -> usize,
    #[cfg(test)]
    pub signature: fn() -> crate::base::signature::Signature,
}

impl Hook {
    pub fn address(&self) -> usize {
        (self.function)()
    }

    /// Runs a hook's body. `forward` calls the function at an address with the program's arguments.
    #[inline(always)]
    pub fn enter(
        &'static self,
        is_per_thread: bool,
        forward: &dyn Fn(usize) -> Status,
        body: impl FnOnce(Real) -> Outcome,
    ) -> Status {
        let Some(address) = self.real.address() else { return self.real.library.missing_function };
        guard(self.real.library, || forward(address), || body(Real { is_per_thread, address, forward }))
    }
}

/// Holds the driver's function behind a hook, together with the program's arguments.
#[derive(Clone, Copy)]
pub struct Real<'a> {
    /// The function's address, for the few hooks that call it with other arguments.
    pub address: usize,
    /// Whether this is a `_ptsz` variant, for which the default stream means the calling thread's own.
    is_per_thread: bool,
    forward: &'a dyn Fn(usize) -> Status,
}

impl Real<'_> {
    /// Makes the program's call.
    #[inline(always)]
    pub fn call(self) -> Outcome {
        (self.forward)(self.address).into_result().map_err(Stop::Fail)
    }

    /// Makes the program's call, and returns what the driver wrote to `output`.
    #[inline(always)]
    pub fn call_and_read<T: Copy>(self, output: Pointer<T>) -> Outcome<T> {
        self.call().and_then(|()| output.output())
    }

    /// Returns the stream that this function means by `stream`, in the form that the shim's own calls need.
    pub fn resolve(self, stream: Stream) -> Stream {
        if stream == Stream::DEFAULT && self.is_per_thread { Stream::PER_THREAD } else { stream }
    }
}

/// Runs a hook's body, and turns its outcome into a status. `bypass` makes the program's call unchanged. A panic is
/// caught here, because it must not unwind into C.
#[inline(always)]
pub fn guard(library: &Library, bypass: impl FnOnce() -> Status, body: impl FnOnce() -> Outcome) -> Status {
    let mark = Mark::new();
    if !mark.enter() {
        return bypass();
    }
    let outcome = catch_unwind(AssertUnwindSafe(body));
    mark.leave();
    match outcome {
        Ok(Ok(())) => Status::SUCCESS,
        Ok(Err(Stop::Bypass)) => bypass(),
        Ok(Err(Stop::Fail(status))) => status,
        Ok(Err(Stop::Unenforceable)) => library.refusal,
        Err(_) => Status::UNKNOWN,
    }
}
