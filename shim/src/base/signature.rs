//! Describes a C function's arguments, in test builds only. The macros that declare hooks and driver calls
//! record a [`Signature`] for each function, and `abi_tests` compares them with NVIDIA's headers.

/// Holds the name of a function and the layout of each of its arguments.
pub struct Signature {
    pub name: &'static str,
    pub arguments: Vec<Layout>,
}

/// Holds what the shim assumes about one argument.
pub struct Layout {
    pub size: usize,
    /// The size of what the argument points to, if it is a pointer that the shim follows.
    pub target_size: Option<usize>,
}

/// Marks a type that can be an argument of a driver function.
pub trait Argument: Sized {
    const TARGET_SIZE: Option<usize> = None;

    fn layout() -> Layout {
        Layout { size: size_of::<Self>(), target_size: Self::TARGET_SIZE }
    }
}

/// Makes the [`Signature`] of `name(argument: Type, ...)`.
macro_rules! signature {
    ($name:ident($($argument:ident: $kind:ty),* $(,)?)) => {
        $crate::base::signature::Signature {
            name: stringify!($name),
            arguments: vec![$(<$kind as $crate::base::signature::Argument>::layout()),*],
        }
    };
}
pub(crate) use signature;
