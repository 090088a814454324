// Every way in which a program can take a card's memory. It is part of probe.c.
//
// Each kind is a pair of functions, listed in `kinds` at the end. One allocates about `bytes`, and one frees that.
#define MIB (1ul << 20)

// The values of the driver's constants.
enum { ON_DEVICE = 1, FLOAT = 0x20, STACK = 0, HEAP = 2, THRESHOLD = 4, ALLOCATION_NODE = 10, UPLOAD = 2 };

// What one allocation needs in order to be freed. Each kind uses only some of the fields.
struct allocation {
    const struct kind *kind;
    u64 bytes, address;
    void *handle, *executable;
};

struct kind {
    const char *name;
    int (*allocate)(struct allocation *), (*free)(struct allocation *);
};

// CUmemAllocationProp, CUmemPoolProps and CUDA_MEM_ALLOC_NODE_PARAMS all start with these fields.
struct properties {
    int pinned, handle_types, where, id;
    u64 rest[11], bytes, address;
};
// Where blocks, pools and graph nodes allocate. The command "place" changes it.
static struct properties location = {.pinned = 1, .where = ON_DEVICE};

static int synchronize(void) { return CU(cuCtxSynchronize, 2000); }

static int allocate_linear(struct allocation *it) { return CU(cuMemAlloc_v2, 3020, &it->address, it->bytes); }

static int allocate_managed(struct allocation *it) { return CU(cuMemAllocManaged, 6000, &it->address, it->bytes, 1); }

static int allocate_pitched(struct allocation *it) {
    u64 pitch;
    return CU(cuMemAllocPitch_v2, 3020, &it->address, &pitch, 1000ul, it->bytes / 1024 ?: 1, 4);
}

static int free_linear(struct allocation *it) { return CU(cuMemFree_v2, 3020, it->address); }

static int allocate_async(struct allocation *it) { return CU(cuMemAllocAsync, 11020, &it->address, it->bytes, NULL); }

static int free_async(struct allocation *it) { return CU(cuMemFreeAsync, 11020, it->address, NULL) ?: synchronize(); }

static int allocate_async_ptsz(struct allocation *it) {
    return CU(cuMemAllocAsync_ptsz, 11020, &it->address, it->bytes, NULL);
}

static int free_async_ptsz(struct allocation *it) {
    return CU(cuMemFreeAsync_ptsz, 11020, it->address, NULL) ?: CU(cuStreamSynchronize_ptsz, 7000, NULL);
}

// Allocations alternate between two pools, which keep all the memory that is freed.
static void *pools[2];

static void *next_pool(void) {
    static int uses;
    void **pool = &pools[uses++ % 2];
    u64 everything = -1;
    if (!*pool)
        MUST(CU(cuMemPoolCreate, 11020, pool, &location)
                 ?: CU(cuMemPoolSetAttribute, 11020, *pool, THRESHOLD, &everything));
    return *pool;
}

static int allocate_pool(struct allocation *it) {
    return CU(cuMemAllocFromPoolAsync, 11020, &it->address, it->bytes, next_pool(), NULL);
}

static int allocate_pool_ptsz(struct allocation *it) {
    return CU(cuMemAllocFromPoolAsync_ptsz, 11020, &it->address, it->bytes, next_pool(), NULL);
}

// An allocation keeps its memory after its pool is destroyed.
static int allocate_in_destroyed_pool(struct allocation *it) {
    void *pool;
    MUST(CU(cuMemPoolCreate, 11020, &pool, &location));
    int status = CU(cuMemAllocFromPoolAsync, 11020, &it->address, it->bytes, pool, NULL);
    MUST(CU(cuMemPoolDestroy, 11020, pool));
    return status;
}

// Returns the unused memory of the pools and of the graphs to the card.
static int trim(void) {
    for (int index = 0; index < 2; index++)
        if (pools[index]) MUST(CU(cuMemPoolTrimTo, 11020, pools[index], 0ul));
    return CU(cuDeviceGraphMemTrim, 11040, location.id);
}

// A block is physical memory from cuMemCreate. It lives as long as a handle, a mapping or a descriptor refers to it.
static int allocate_block(struct allocation *it) {
    it->bytes = (it->bytes + 2 * MIB - 1) / (2 * MIB) * 2 * MIB;
    return CU(cuMemCreate, 10020, &it->handle, it->bytes, &location, 0ul);
}

static int free_block(struct allocation *it) { return CU(cuMemRelease, 10020, it->handle); }

static int map(struct allocation *it) {
    return CU(cuMemAddressReserve, 10020, &it->address, it->bytes, 0ul, 0ul, 0ul)
               ?: CU(cuMemMap, 10020, it->address, it->bytes, 0ul, it->handle, 0ul);
}

static int allocate_mapped(struct allocation *it) { return allocate_block(it) ?: map(it) ?: free_block(it); }

static int free_mapped(struct allocation *it) { return CU(cuMemUnmap, 10020, it->address, it->bytes); }

static int allocate_retained(struct allocation *it) {
    return allocate_mapped(it) ?: CU(cuMemRetainAllocationHandle, 11000, &it->handle, it->address + 1) ?: free_mapped(it);
}

// Only the exported descriptor, which is stored in `address`, keeps this block alive.
static int allocate_exported(struct allocation *it) {
    return allocate_block(it) ?: CU(cuMemExportToShareableHandle, 10020, &it->address, it->handle, 1, 0ul) ?: free_block(it);
}

// The shim cannot see the descriptor being closed. The question about free memory makes it count again.
static int free_exported(struct allocation *it) { return close(it->address) ?: CU(cuMemGetInfo_v2, 3020, NULL, NULL); }

// These arrays have rows of 4000 bytes, which the driver pads.
struct shape {
    u64 width, height, depth;
    unsigned format, channels, flags;
};

static int allocate_array(struct allocation *it) {
    struct {
        u64 width, height;
        unsigned format, channels;
    } shape = {1000, it->bytes / 4096 ?: 1, FLOAT, 1};

    return CU(cuArrayCreate_v2, 3020, &it->handle, &shape);
}

static int allocate_array_3d(struct allocation *it) {
    return CU(cuArray3DCreate_v2, 3020, &it->handle, &(struct shape){1000, 64, it->bytes >> 18 ?: 1, FLOAT, 1});
}

static int free_array(struct allocation *it) { return CU(cuArrayDestroy, 2000, it->handle); }

static int allocate_mipmap(struct allocation *it) {
    return CU(cuMipmappedArrayCreate, 5000, &it->handle, &(struct shape){1000, it->bytes / 5600 ?: 1, 0, FLOAT, 1}, 8);
}

static int free_mipmap(struct allocation *it) { return CU(cuMipmappedArrayDestroy, 5000, it->handle); }

// Returns the PTX of a module with the kernel "spin" and an array of `bytes`. `space` is "global" or "local".
static const char *ptx(const char *space, u64 bytes) {
    static __thread char text[200];
    sprintf(text, ".version 6.0\n.%s .b8 table[%lu];\n.visible .entry spin(.param .u64 ns) {}\n", space, bytes);
    return text;
}

static int launch_once(void *function) {
    u64 nanoseconds = 1;
    return CU(cuLaunchKernel, 4000, function, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&nanoseconds}, NULL);
}

static int allocate_module(struct allocation *it) {
    return CU(cuModuleLoadData, 2000, &it->handle, ptx("global", it->bytes - 1024));
}

static int free_module(struct allocation *it) { return CU(cuModuleUnload, 2000, it->handle); }

static int free_library(struct allocation *it) { return CU(cuLibraryUnload, 12000, it->handle); }

// The driver loads a library lazily, so the library takes no memory until `use` needs its kernel.
static int load_library_and_use(struct allocation *it, const char *text, int (*use)(void *)) {
    void *function;
    int status = CU(cuLibraryLoadData, 12000, &it->handle, text, NULL, NULL, 0, NULL, NULL, 0);
    if (status) return status;
    MUST(CU(cuLibraryGetKernel, 12000, &function, it->handle, "spin"));
    if ((status = use(function))) MUST(free_library(it));
    return status;
}

static int get_function(void *function) { return CU(cuKernelGetFunction, 12000, &function, function); }

static int get_attribute(void *function) { return CU(cuFuncGetAttribute, 2020, &(int){0}, 0, function); }

static int allocate_library(struct allocation *it) {
    return load_library_and_use(it, ptx("global", it->bytes - 1024), get_function);
}

static int allocate_queried(struct allocation *it) {
    return load_library_and_use(it, ptx("global", it->bytes - 1024), get_attribute);
}

static int allocate_launched(struct allocation *it) {
    return load_library_and_use(it, ptx("global", it->bytes - 1024), launch_once);
}

// The stack and the heap grow when a context's limit is raised. The stack's limit is for each thread on the card.
static int change_limit(int limit, long by) {
    u64 value;
    MUST(CU(cuCtxGetLimit, 3010, &value, limit));
    return CU(cuCtxSetLimit, 3010, limit, value + by);
}

enum { THREADS_ON_CARD = 108 * 2048 };

static int allocate_stack(struct allocation *it) { return change_limit(STACK, it->bytes / THREADS_ON_CARD); }

static int free_stack(struct allocation *it) { return change_limit(STACK, -(it->bytes / THREADS_ON_CARD)); }

static int allocate_heap(struct allocation *it) { return change_limit(HEAP, it->bytes); }

static int free_heap(struct allocation *it) { return change_limit(HEAP, -it->bytes); }

// A graph's allocation nodes take their memory when the graph is uploaded or launched.
static int launch_graph(struct allocation *it, u64 flags) {
    int status = CU(cuGraphInstantiateWithParams, 12000, &it->executable, it->handle, (u64[4]){flags});
    if (!status && (status = CU(cuGraphLaunch, 10000, it->executable, NULL)))
        MUST(CU(cuGraphExecDestroy, 10000, it->executable));
    MUST(CU(cuGraphDestroy, 10000, it->handle));
    return status;
}

static int add_node(struct allocation *it, int is_generic) {
    struct {
        int type, reserved[3];
        struct properties allocation;
        u64 rest[15];
    } node = {ALLOCATION_NODE, {0}, location};

    void *added;
    node.allocation.bytes = it->bytes;
    MUST(CU(cuGraphCreate, 10000, &it->handle, 0));
    int status = is_generic ? CU(cuGraphAddNode_v2, 12030, &added, it->handle, NULL, NULL, 0ul, &node)
                            : CU(cuGraphAddMemAllocNode, 11040, &added, it->handle, NULL, 0ul, &node.allocation);
    it->address = node.allocation.address;
    return status;
}

static int allocate_graph(struct allocation *it) { return add_node(it, 0) ?: launch_graph(it, 0); }

static int allocate_uploaded(struct allocation *it) { return add_node(it, 1) ?: launch_graph(it, UPLOAD); }

// Captures three allocations and frees the first two. No two are live together, so the graph needs the memory of one.
static int allocate_captured(struct allocation *it) {
    void *stream;
    MUST(CU(cuStreamCreate, 2000, &stream, 1));
    MUST(CU(cuStreamBeginCapture_v2, 10010, stream, 0));
    for (int left = 2; left >= 0; left--) {
        MUST(CU(cuMemAllocAsync, 11020, &it->address, it->bytes, stream));
        if (left) MUST(CU(cuMemFreeAsync, 11020, it->address, stream));
    }
    MUST(CU(cuStreamEndCapture, 10000, stream, &it->handle));
    return launch_graph(it, 0);
}

static int free_graph(struct allocation *it) { return free_async(it) ?: CU(cuGraphExecDestroy, 10000, it->executable); }

static int allocate_context(struct allocation *it) {
    return CU(cuCtxCreate_v2, 3020, &it->handle, 0, location.id) ?: CU(cuCtxPopCurrent_v2, 4000, NULL);
}

static int allocate_gl_context(struct allocation *it) {
    return CU(cuGLCtxCreate_v2, 3020, &it->handle, 0, location.id) ?: CU(cuCtxPopCurrent_v2, 4000, NULL);
}

static int free_context(struct allocation *it) { return CU(cuCtxDestroy_v2, 4000, it->handle); }

static int allocate_green(struct allocation *it) {
    return CU(cuGreenCtxCreate, 12040, &it->handle, NULL, location.id, 1);
}

static int free_green(struct allocation *it) { return CU(cuGreenCtxDestroy, 12040, it->handle); }

// These import another process's memory. The simulator reads only the size from the handle or the file.
static int allocate_ipc(struct allocation *it) {
    struct {
        u64 words[8];
    } handle = {{it->bytes}};

    return CU(cuIpcOpenMemHandle_v2, 11000, &it->address, handle, 1);
}

static int free_ipc(struct allocation *it) { return CU(cuIpcCloseMemHandle, 4010, it->address); }

static int allocate_imported(struct allocation *it) {
    FILE *file = tmpfile();
    MUST(ftruncate(fileno(file), it->bytes = it->bytes / (2 * MIB) * 2 * MIB ?: 2 * MIB));
    return CU(cuMemImportFromShareableHandle, 10020, &it->handle, (u64)fileno(file), 1) ?: fclose(file) ?: map(it) ?: free_block(it);
}

static const struct kind kinds[] = {
    {"linear", allocate_linear, free_linear},
    {"linear-freed-async", allocate_linear, free_async},
    {"pitched", allocate_pitched, free_linear},
    {"managed", allocate_managed, free_linear},
    {"async", allocate_async, free_async},
    {"async-per-thread", allocate_async_ptsz, free_async_ptsz},
    {"pool", allocate_pool, free_async},
    {"pool-per-thread", allocate_pool_ptsz, free_linear},
    {"destroyed-pool", allocate_in_destroyed_pool, free_async},
    {"block", allocate_block, free_block},
    {"mapped", allocate_mapped, free_mapped},
    {"retained", allocate_retained, free_block},
    {"exported", allocate_exported, free_exported},
    {"array", allocate_array, free_array},
    {"array-3d", allocate_array_3d, free_array},
    {"mipmap", allocate_mipmap, free_mipmap},
    {"module", allocate_module, free_module},
    {"library", allocate_library, free_library},
    {"queried", allocate_queried, free_library},
    {"launched", allocate_launched, free_library},
    {"stack", allocate_stack, free_stack},
    {"heap", allocate_heap, free_heap},
    {"graph", allocate_graph, free_graph},
    {"uploaded", allocate_uploaded, free_graph},
    {"captured", allocate_captured, free_graph},
    {"context", allocate_context, free_context},
    {"gl-context", allocate_gl_context, free_context},
    {"green", allocate_green, free_green},
    {"ipc", allocate_ipc, free_ipc},
    {"imported", allocate_imported, free_mapped},
};

// Allocates the kind with this name, and answers with a token for `free_token`.
static int allocate_kind(const char *name, u64 bytes, u64 *token) {
    const struct kind *kind = kinds;
    while (!is(kind->name, name))
        if (++kind == kinds + sizeof kinds / sizeof *kinds) return fprintf(stderr, "unknown kind: %s\n", name), -1;
    struct allocation *it = calloc(1, sizeof *it);
    *it = (struct allocation){kind, bytes};
    *token = (u64)it;
    return kind->allocate(it);
}

static int free_token(u64 token) {
    struct allocation *it = (struct allocation *)token;
    return it->kind->free(it);
}
