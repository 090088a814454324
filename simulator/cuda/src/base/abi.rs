//! The C structures that several groups of exports share. Each has only the fields that the simulator reads.

/// Mirrors `CUmemLocation`, which names a device or a part of the host.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

impl Location {
    // These are the values of `CUmemLocationType` that the simulator knows.
    pub const DEVICE: u32 = 1;
    pub const HOST: u32 = 2;
    pub const HOST_NUMA: u32 = 3;
    pub const LOCALITY_DOMAIN: u32 = 6;
}

/// Mirrors the fields with which both `CUmemAllocationProp` and `CUmemPoolProps` start.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Properties {
    _type_and_handle_types: [u32; 2],
    pub location: Location,
}

/// Converts a size for the functions from before CUDA 3.2, whose sizes have 32 bits.
pub fn saturate_to_u32(bytes: u64) -> u32 {
    u32::try_from(bytes).unwrap_or(u32::MAX)
}
