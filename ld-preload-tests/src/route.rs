//! The ways in which a program can find the driver's functions. The shim must intercept every one.

/// How the probe finds the driver's functions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// It is linked against the driver.
    Linked,
    /// It looks each function up at run time, by the method that has this name in `programs/driver.h`.
    LookUp(&'static str),
}

impl Route {
    /// It calls `dlsym` on the library's handle.
    pub const DLSYM: Self = Self::LookUp("dlsym");
    /// It calls `cuGetProcAddress_v2`, as the CUDA runtime does.
    pub const RESOLVER: Self = Self::LookUp("resolver");
    /// Every route.
    pub const ALL: [Self; 6] = [
        Self::Linked,
        Self::DLSYM,
        Self::RESOLVER,
        Self::LookUp("default"),
        Self::LookUp("resolver-v1"),
        Self::LookUp("resolver-of-resolver"),
    ];
}
