//! Hooks for launching kernels and graphs. A launch that its thread's budget covers goes straight to the driver, and
//! any other goes to `ops::launch`.

use aliquot_share::limiter::Shape;

use super::declare::{Real, hooks};
use super::pointer::Pointer;
use crate::base::driver::cuda::{DeviceLaunch, Graph, LaunchConfig, Stream};
use crate::base::outcome::Outcome;
use crate::ops::compute::budget::try_spend;
use crate::ops::launch::{self, Launch, Work};

hooks! { CUDA:
    fn cuLaunchKernel | cuLaunchKernel_ptsz(
        function: usize, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Stream, parameters: usize, extra: usize,
    ) = |real| launch_kernel(real, function, [grid_x, grid_y, grid_z], [block_x, block_y, block_z], stream),
        unless try_spend(Shape::new(function, [grid_x, grid_y, grid_z], [block_x, block_y, block_z]), stream);

    fn cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
        function: usize, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Stream, parameters: usize,
    ) = |real| launch_kernel(real, function, [grid_x, grid_y, grid_z], [block_x, block_y, block_z], stream),
        unless try_spend(Shape::new(function, [grid_x, grid_y, grid_z], [block_x, block_y, block_z]), stream);

    fn cuLaunchKernelEx | cuLaunchKernelEx_ptsz(
        config: Pointer<LaunchConfig>, function: usize, parameters: usize, extra: usize,
    ) = |real| {
        let LaunchConfig { grid, block, stream, .. } = config.input()?;
        launch_kernel(real, function, grid, block, stream)
    }, unless config.get().is_some_and(|config| try_spend(Shape::new(function, config.grid, config.block), config.stream));

    fn cuGraphLaunch | cuGraphLaunch_ptsz(graph: Graph, stream: Stream) =
        |real| launch_graph(real, graph, stream), unless try_spend(graph_shape(graph), stream);

    // These three predate CUDA 4.0. A separate call sets the block's shape, so the shim does not know it.
    fn cuLaunch(function: usize) =
        |real| launch_kernel(real, function, [1, 1, 1], [0; 3], Stream::DEFAULT);
    fn cuLaunchGrid(function: usize, width: u32, height: u32) =
        |real| launch_kernel(real, function, [width, height, 1], [0; 3], Stream::DEFAULT);
    fn cuLaunchGridAsync(function: usize, width: u32, height: u32, stream: Stream) =
        |real| launch_kernel(real, function, [width, height, 1], [0; 3], stream);

    fn cuLaunchCooperativeKernelMultiDevice(launches: Pointer<DeviceLaunch>, count: u32, flags: u32) =
        |real| launch_on_each_card(real, &launches.get_all(count as usize));
}

fn launch_kernel(real: Real, function: usize, grid: [u32; 3], block: [u32; 3], stream: Stream) -> Outcome {
    let launch = describe(real, Work::Kernel(function), Shape::new(function, grid, block), stream);
    launch::run(launch, || real.call())
}

fn launch_graph(real: Real, graph: Graph, stream: Stream) -> Outcome {
    launch::run(describe(real, Work::Graph(graph.0), graph_shape(graph), stream), || real.call())
}

/// Runs one call that launches on several cards. The call is nested inside each card's wait and timing.
fn launch_on_each_card(real: Real, launches: &[DeviceLaunch]) -> Outcome {
    let [DeviceLaunch { function, grid, block, stream, .. }, ref rest @ ..] = *launches else {
        return real.call();
    };
    let launch = describe(real, Work::Kernel(function), Shape::new(function, grid, block), stream);
    launch::run(launch, || launch_on_each_card(real, rest))
}

fn describe(real: Real, work: Work, shape: Shape, given_stream: Stream) -> Launch {
    Launch { work, shape, given_stream, stream: real.resolve(given_stream) }
}

#[inline(always)]
fn graph_shape(graph: Graph) -> Shape {
    Shape::new(graph.0, [0; 3], [0; 3])
}
