//! CUDA's opaque handles, each as a type of its own. Their methods, which call the driver, are in `calls`.

/// Names a card by its ordinal (`CUdevice`). One card can have different ordinals in different processes.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Device(pub i32);

/// Names a context (`CUcontext`). The default is the null handle.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ContextHandle(pub usize);

/// Names a stream (`CUstream`).
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(pub usize);

/// Names an event (`CUevent`).
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Event(usize);

/// Names loaded code (`CUmodule` or `CUlibrary`).
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct Code(usize);

/// Names a memory pool (`CUmemoryPool`).
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PoolHandle(usize);

/// Names a graph or an executable graph (`CUgraph` or `CUgraphExec`).
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Graph(pub usize);

/// Names a green context (`CUgreenCtx`), which is a part of a card's primary context.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GreenContext(usize);
