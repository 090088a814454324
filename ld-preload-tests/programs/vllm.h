// Repeats the driver calls of vLLM's sleep mode and of NCCL's start-up, in their order. It is part of probe.c.
enum { FILE_DESCRIPTOR = 1, HOST_NUMA = 3 };

// vLLM never gives up a range of addresses. Sleeping and waking only unmap and map the physical memory.
static struct segment {
    u64 address, bytes;
    void *handle;
} segments[64];

static int segment_count;

static int create_and_map(struct segment *it) {
    struct {
        int where, id, flags;
    } access = {location.where, location.id, 3};

    return CU(cuMemCreate, 10020, &it->handle, it->bytes, &location, 0ul)
        ?: CU(cuMemMap, 10020, it->address, it->bytes, 0ul, it->handle, 0ul)
        ?: CU(cuMemSetAccess, 10020, it->address, it->bytes, &access, 1ul);
}

static int vllm_allocate(u64 bytes) {
    struct segment *it = &segments[segment_count];
    u64 unit;
    MUST(CU(cuMemGetAllocationGranularity, 10020, &unit, &location, 0));
    it->bytes = (bytes + unit - 1) / unit * unit;
    return CU(cuMemAddressReserve, 10020, &it->address, it->bytes, 0ul, 0ul, 0ul) ?: create_and_map(it) ?: !++segment_count;
}

static int vllm_sleep(void) {
    for (struct segment *it = segments; it < segments + segment_count; it->handle = NULL, it++)
        MUST(CU(cuMemUnmap, 10020, it->address, it->bytes) ?: CU(cuMemRelease, 10020, it->handle));
    return 0;
}

// It skips the segments that are already mapped, so that a failed wake can be tried again.
static int vllm_wake(void) {
    int status = 0;
    for (struct segment *it = segments; !status && it < segments + segment_count; it++)
        if (!it->handle) status = create_and_map(it);
    return status;
}

// Tests whether it can allocate host memory on a NUMA node. It then exports a buffer and imports it again, as NCCL
// does between peers.
static int nccl_start(int node, u64 bytes) {
    struct properties on_host = {1, FILE_DESCRIPTOR, HOST_NUMA, node};
    struct allocation own = {.bytes = bytes}, peers = {.bytes = bytes};
    int has_virtual_memory, descriptor;
    void *handle;
    u64 unit;
    MUST(CU(cuDeviceGetAttribute, 2000, &has_virtual_memory, 102, location.id) ?: !has_virtual_memory);
    MUST(CU(cuMemGetAllocationGranularity, 10020, &unit, &on_host, 0));
    return CU(cuMemCreate, 10020, &handle, unit, &on_host, 0ul) ?: CU(cuMemRelease, 10020, handle)
        ?: allocate_block(&own) ?: map(&own)
        ?: CU(cuMemRetainAllocationHandle, 11000, &handle, own.address)
        ?: CU(cuMemExportToShareableHandle, 10020, &descriptor, handle, FILE_DESCRIPTOR, 0ul)
        ?: CU(cuMemRelease, 10020, handle)
        ?: CU(cuMemImportFromShareableHandle, 10020, &peers.handle, (u64)descriptor, FILE_DESCRIPTOR)
        ?: close(descriptor) ?: map(&peers);
}
