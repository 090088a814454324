//! Building, instantiating and uploading graphs. Only memory nodes can be added by hand; kernels are captured.

use aliquot_simulator::abi::{In, Out};

use crate::base::abi::Properties;
use crate::base::error::{Error, Result, require};
use crate::base::handle::Handle;
use crate::state::driver::{self, Driver};
use crate::state::graph::{Graph, Node};
use crate::state::pool::Role;

// These are values of `CUgraphInstantiate_flags`.
const AUTO_FREE_FLAG: u64 = 1;
const UPLOAD_FLAG: u64 = 2;
/// This is the `CUgraphNodeType` of an allocation.
const ALLOCATION_NODE: u32 = 10;
// These are values of `CUgraphMem_attribute`.
const USED: u32 = 0;
const RESERVED: u32 = 2;

/// Mirrors `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy)]
struct AllocationParameters {
    properties: Properties,
    _rest_of_pool_and_access: [u64; 11],
    bytes: u64,
    address: u64,
}

/// Mirrors the start of `CUgraphNodeParams`.
#[repr(C)]
#[derive(Clone, Copy)]
struct NodeParameters {
    kind: u32,
    _reserved: [u32; 3],
    allocation: AllocationParameters,
}

fn add_node(driver: &mut Driver, handle: Out<Handle>, graph: Handle, node: Node) -> Result {
    handle.set(driver.new_handle())?;
    driver.graph(graph)?.nodes.push(node);
    Ok(())
}

/// Adds an allocation node, and returns the parameters with the address filled in.
fn add_allocation(
    node: Out<Handle>,
    graph: Handle,
    asked: AllocationParameters,
) -> Result<AllocationParameters> {
    let mut driver = driver::lock()?;
    let device = driver.device_at(asked.properties.location)?;
    let address = driver.new_pool_address(asked.bytes)?;
    add_node(&mut driver, node, graph, Node::Allocate { device, address, bytes: asked.bytes })?;
    Ok(AllocationParameters { address, ..asked })
}

/// Answers `cuGraphAddNode`, which supports only allocation nodes here.
fn add_generic_node(node: Out<Handle>, graph: Handle, parameters: Out<NodeParameters>) -> Result {
    let asked = parameters.get()?;
    require(asked.kind == ALLOCATION_NODE, Error::NotSupported)?;
    let allocation = add_allocation(node, graph, asked.allocation)?;
    Ok(parameters.set(NodeParameters { allocation, ..asked })?)
}

fn instantiate(executable: Out<Handle>, graph: Handle, flags: u64) -> Result {
    let mut driver = driver::lock()?;
    executable.require()?;
    if flags & UPLOAD_FLAG != 0 {
        driver.upload_graph(graph)?;
    }
    let copy = Graph { auto_frees: flags & AUTO_FREE_FLAG != 0, ..driver.graph(graph)?.clone() };
    Ok(executable.set(driver.add_graph(copy))?)
}

exports! {
    fn cuGraphCreate @ 10000 (graph: Out<Handle>) {
        Ok(graph.set(driver::lock()?.add_graph(Graph::default()))?)
    }

    fn cuGraphAddMemAllocNode @ 11040
        (node: Out<Handle>, graph: Handle, _after: usize, _count: usize, parameters: Out<AllocationParameters>) {
        Ok(parameters.set(add_allocation(node, graph, parameters.get()?)?)?)
    }

    fn cuGraphAddMemFreeNode @ 11040
        (node: Out<Handle>, graph: Handle, _after: usize, _count: usize, address: u64) {
        add_node(&mut *driver::lock()?, node, graph, Node::Free { address })
    }

    fn cuGraphAddNode @ 12020
        (node: Out<Handle>, graph: Handle, _after: usize, _count: usize, parameters: Out<NodeParameters>) {
        add_generic_node(node, graph, parameters)
    }

    fn cuGraphAddNode_v2 @ 12030 (
        node: Out<Handle>, graph: Handle, _after: usize, _edges: usize, _count: usize, parameters: Out<NodeParameters>
    ) {
        add_generic_node(node, graph, parameters)
    }

    fn cuGraphInstantiate @ 10000 | cuGraphInstantiate_v2 @ 11000 (executable: Out<Handle>, graph: Handle) {
        instantiate(executable, graph, 0)
    }

    fn cuGraphInstantiateWithFlags @ 11040 (executable: Out<Handle>, graph: Handle, flags: u64) {
        instantiate(executable, graph, flags & !UPLOAD_FLAG)
    }

    fn cuGraphInstantiateWithParams @ 12000 | cuGraphInstantiateWithParams_ptsz @ 12000
        (executable: Out<Handle>, graph: Handle, flags: In<u64>) {
        instantiate(executable, graph, flags.get()?)
    }

    fn cuGraphUpload @ 11010 | cuGraphUpload_ptsz @ 11010 (executable: Handle, stream: Handle) {
        let mut driver = driver::lock()?;
        driver.resolve_stream(stream)?;
        driver.upload_graph(executable)
    }

    fn cuGraphDestroy @ 10000 | cuGraphExecDestroy @ 10000 (graph: Handle) {
        require(driver::lock()?.graphs.remove(&graph).is_some(), Error::InvalidValue)
    }

    fn cuDeviceGetGraphMemAttribute @ 11040 (device: i32, attribute: u32, value: Out<u64>) {
        let mut driver = driver::lock()?;
        driver.check_unsafe_call()?;
        let pool = driver.pool_with_role(Some(device), Role::Graphs)?;
        let pool = driver.pool(pool)?;
        Ok(value.set(match attribute {
            USED => pool.used,
            RESERVED => pool.reserved,
            _ => return Err(Error::InvalidValue),
        })?)
    }

    fn cuDeviceGraphMemTrim @ 11040 (device: i32) {
        let mut driver = driver::lock()?;
        driver.check_unsafe_call()?;
        let pool = driver.pool_with_role(Some(device), Role::Graphs)?;
        driver.trim_pool(pool, 0)
    }
}
