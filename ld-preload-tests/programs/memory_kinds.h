// Every kind of memory, as a pair of functions: one takes about `bytes`, and one gives that back.
#define MIB (1ul << 20)
enum { ON_DEVICE = 1, FLOAT = 0x20, STACK = 0, HEAP = 2, THRESHOLD = 4, ALLOCATION_NODE = 10, UPLOAD = 2 };

struct held { const struct kind *kind; u64 bytes, address; void *handle, *executable; };
struct kind { const char *name; int (*take)(struct held *), (*give)(struct held *); };

// The start of CUmemAllocationProp, of CUmemPoolProps and of CUDA_MEM_ALLOC_NODE_PARAMS.
struct properties { int pinned, handle_types, where, id; u64 rest[11], bytes, address; };
static struct properties place = {.pinned = 1, .where = ON_DEVICE};

static int synchronize(void) { return CU(cuCtxSynchronize, 2000); }

static int take_linear(struct held *it) { return CU(cuMemAlloc_v2, 3020, &it->address, it->bytes); }
static int take_managed(struct held *it) { return CU(cuMemAllocManaged, 6000, &it->address, it->bytes, 1); }
static int take_pitched(struct held *it) {
    u64 pitch;
    return CU(cuMemAllocPitch_v2, 3020, &it->address, &pitch, 1000ul, it->bytes / 1024 ?: 1, 4);
}
static int give_linear(struct held *it) { return CU(cuMemFree_v2, 3020, it->address); }

static int take_async(struct held *it) { return CU(cuMemAllocAsync, 11020, &it->address, it->bytes, NULL); }
static int give_async(struct held *it) { return CU(cuMemFreeAsync, 11020, it->address, NULL) ?: synchronize(); }
static int take_async_ptsz(struct held *it) { return CU(cuMemAllocAsync_ptsz, 11020, &it->address, it->bytes, NULL); }
static int give_async_ptsz(struct held *it) {
    return CU(cuMemFreeAsync_ptsz, 11020, it->address, NULL) ?: CU(cuStreamSynchronize_ptsz, 7000, NULL);
}

// Two pools in turn, which keep all that is freed.
static void *pools[2];
static void *next_pool(void) {
    static int turn;
    void **pool = &pools[turn++ % 2];
    u64 everything = -1;
    if (!*pool) MUST(CU(cuMemPoolCreate, 11020, pool, &place) ?: CU(cuMemPoolSetAttribute, 11020, *pool, THRESHOLD, &everything));
    return *pool;
}
static int take_pool(struct held *it) { return CU(cuMemAllocFromPoolAsync, 11020, &it->address, it->bytes, next_pool(), NULL); }
static int take_pool_ptsz(struct held *it) {
    return CU(cuMemAllocFromPoolAsync_ptsz, 11020, &it->address, it->bytes, next_pool(), NULL);
}
static int take_orphan(struct held *it) {
    void *pool;
    MUST(CU(cuMemPoolCreate, 11020, &pool, &place));
    int status = CU(cuMemAllocFromPoolAsync, 11020, &it->address, it->bytes, pool, NULL);
    MUST(CU(cuMemPoolDestroy, 11020, pool));
    return status;
}

static int trim(void) {
    for (int index = 0; index < 2; index++)
        if (pools[index]) MUST(CU(cuMemPoolTrimTo, 11020, pools[index], 0ul));
    return CU(cuDeviceGraphMemTrim, 11040, place.id);
}

static int take_block(struct held *it) {
    it->bytes = (it->bytes + 2 * MIB - 1) / (2 * MIB) * 2 * MIB;
    return CU(cuMemCreate, 10020, &it->handle, it->bytes, &place, 0ul);
}
static int give_block(struct held *it) { return CU(cuMemRelease, 10020, it->handle); }
static int map(struct held *it) {
    return CU(cuMemAddressReserve, 10020, &it->address, it->bytes, 0ul, 0ul, 0ul)
        ?: CU(cuMemMap, 10020, it->address, it->bytes, 0ul, it->handle, 0ul);
}
static int take_mapped(struct held *it) { return take_block(it) ?: map(it) ?: give_block(it); }
static int give_mapped(struct held *it) { return CU(cuMemUnmap, 10020, it->address, it->bytes); }
static int take_retained(struct held *it) {
    return take_mapped(it) ?: CU(cuMemRetainAllocationHandle, 11000, &it->handle, it->address + 1) ?: give_mapped(it);
}
// Only the descriptor keeps it alive.
static int take_exported(struct held *it) {
    return take_block(it) ?: CU(cuMemExportToShareableHandle, 10020, &it->address, it->handle, 1, 0ul) ?: give_block(it);
}
static int give_exported(struct held *it) { return close(it->address) ?: CU(cuMemGetInfo_v2, 3020, NULL, NULL); }

// Rows of 4000 bytes, which the driver pads.
struct shape { u64 width, height, depth; unsigned format, channels, flags; };
static int take_array(struct held *it) {
    struct { u64 width, height; unsigned format, channels; } shape = {1000, it->bytes / 4096 ?: 1, FLOAT, 1};
    return CU(cuArrayCreate_v2, 3020, &it->handle, &shape);
}
static int take_array_3d(struct held *it) {
    return CU(cuArray3DCreate_v2, 3020, &it->handle, &(struct shape){1000, 64, it->bytes >> 18 ?: 1, FLOAT, 1});
}
static int give_array(struct held *it) { return CU(cuArrayDestroy, 2000, it->handle); }
static int take_mipmap(struct held *it) {
    return CU(cuMipmappedArrayCreate, 5000, &it->handle, &(struct shape){1000, it->bytes / 5600 ?: 1, 0, FLOAT, 1}, 8);
}
static int give_mipmap(struct held *it) { return CU(cuMipmappedArrayDestroy, 5000, it->handle); }

static const char *ptx(const char *space, u64 bytes) {
    static __thread char text[200];
    sprintf(text, ".version 6.0\n.%s .b8 table[%lu];\n.visible .entry spin(.param .u64 ns) {}\n", space, bytes);
    return text;
}
static int launch_once(void *function) {
    u64 nanoseconds = 1;
    return CU(cuLaunchKernel, 4000, function, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&nanoseconds}, NULL);
}
static int take_module(struct held *it) { return CU(cuModuleLoadData, 2000, &it->handle, ptx("global", it->bytes - 1024)); }
static int give_module(struct held *it) { return CU(cuModuleUnload, 2000, it->handle); }

// A library takes nothing until `use` needs its kernel.
static int give_library(struct held *it) { return CU(cuLibraryUnload, 12000, it->handle); }
static int take_lazily(struct held *it, const char *text, int (*use)(void *)) {
    void *function;
    int status = CU(cuLibraryLoadData, 12000, &it->handle, text, NULL, NULL, 0, NULL, NULL, 0);
    if (status) return status;
    MUST(CU(cuLibraryGetKernel, 12000, &function, it->handle, "spin"));
    if ((status = use(function))) MUST(give_library(it));
    return status;
}
static int get_function(void *function) { return CU(cuKernelGetFunction, 12000, &function, function); }
static int get_attribute(void *function) { return CU(cuFuncGetAttribute, 2020, &(int){0}, 0, function); }
static int take_library(struct held *it) { return take_lazily(it, ptx("global", it->bytes - 1024), get_function); }
static int take_queried(struct held *it) { return take_lazily(it, ptx("global", it->bytes - 1024), get_attribute); }
static int take_launched(struct held *it) { return take_lazily(it, ptx("global", it->bytes - 1024), launch_once); }

static int move_limit(int limit, long by) {
    u64 value;
    MUST(CU(cuCtxGetLimit, 3010, &value, limit));
    return CU(cuCtxSetLimit, 3010, limit, value + by);
}
enum { THREADS_ON_CARD = 108 * 2048 };
static int take_stack(struct held *it) { return move_limit(STACK, it->bytes / THREADS_ON_CARD); }
static int give_stack(struct held *it) { return move_limit(STACK, -(it->bytes / THREADS_ON_CARD)); }
static int take_heap(struct held *it) { return move_limit(HEAP, it->bytes); }
static int give_heap(struct held *it) { return move_limit(HEAP, -it->bytes); }

static int launch_graph(struct held *it, u64 flags) {
    int status = CU(cuGraphInstantiateWithParams, 12000, &it->executable, it->handle, (u64[4]){flags});
    if (!status && (status = CU(cuGraphLaunch, 10000, it->executable, NULL)))
        MUST(CU(cuGraphExecDestroy, 10000, it->executable));
    MUST(CU(cuGraphDestroy, 10000, it->handle));
    return status;
}
static int add_node(struct held *it, int is_generic) {
    struct { int type, reserved[3]; struct properties allocation; u64 rest[15]; } node = {ALLOCATION_NODE, {0}, place};
    void *added;
    node.allocation.bytes = it->bytes;
    MUST(CU(cuGraphCreate, 10000, &it->handle, 0));
    int status = is_generic ? CU(cuGraphAddNode_v2, 12030, &added, it->handle, NULL, NULL, 0ul, &node)
                            : CU(cuGraphAddMemAllocNode, 11040, &added, it->handle, NULL, 0ul, &node.allocation);
    it->address = node.allocation.address;
    return status;
}
static int take_graph(struct held *it) { return add_node(it, 0) ?: launch_graph(it, 0); }
static int take_uploaded(struct held *it) { return add_node(it, 1) ?: launch_graph(it, UPLOAD); }
// Three buffers of the size, of which only the last is kept, and no two are ever needed together.
static int take_captured(struct held *it) {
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
static int give_graph(struct held *it) { return give_async(it) ?: CU(cuGraphExecDestroy, 10000, it->executable); }

static int take_context(struct held *it) {
    return CU(cuCtxCreate_v2, 3020, &it->handle, 0, place.id) ?: CU(cuCtxPopCurrent_v2, 4000, NULL);
}
static int take_gl_context(struct held *it) {
    return CU(cuGLCtxCreate_v2, 3020, &it->handle, 0, place.id) ?: CU(cuCtxPopCurrent_v2, 4000, NULL);
}
static int give_context(struct held *it) { return CU(cuCtxDestroy_v2, 4000, it->handle); }
static int take_green(struct held *it) { return CU(cuGreenCtxCreate, 12040, &it->handle, NULL, place.id, 1); }
static int give_green(struct held *it) { return CU(cuGreenCtxDestroy, 12040, it->handle); }

// Another process's memory, of which the simulator passes on only the size.
static int take_ipc(struct held *it) {
    struct { u64 words[8]; } handle = {{it->bytes}};
    return CU(cuIpcOpenMemHandle_v2, 11000, &it->address, handle, 1);
}
static int give_ipc(struct held *it) { return CU(cuIpcCloseMemHandle, 4010, it->address); }
static int take_imported(struct held *it) {
    FILE *file = tmpfile();
    MUST(ftruncate(fileno(file), it->bytes = it->bytes / (2 * MIB) * 2 * MIB ?: 2 * MIB));
    return CU(cuMemImportFromShareableHandle, 10020, &it->handle, (u64)fileno(file), 1) ?: fclose(file) ?: map(it) ?: give_block(it);
}

static const struct kind kinds[] = {
    {"linear", take_linear, give_linear},
    {"linear-freed-async", take_linear, give_async},
    {"pitched", take_pitched, give_linear},
    {"managed", take_managed, give_linear},
    {"async", take_async, give_async},
    {"async-per-thread", take_async_ptsz, give_async_ptsz},
    {"pool", take_pool, give_async},
    {"pool-per-thread", take_pool_ptsz, give_linear},
    {"destroyed-pool", take_orphan, give_async},
    {"block", take_block, give_block},
    {"mapped", take_mapped, give_mapped},
    {"retained", take_retained, give_block},
    {"exported", take_exported, give_exported},
    {"array", take_array, give_array},
    {"array-3d", take_array_3d, give_array},
    {"mipmap", take_mipmap, give_mipmap},
    {"module", take_module, give_module},
    {"library", take_library, give_library},
    {"queried", take_queried, give_library},
    {"launched", take_launched, give_library},
    {"stack", take_stack, give_stack},
    {"heap", take_heap, give_heap},
    {"graph", take_graph, give_graph},
    {"uploaded", take_uploaded, give_graph},
    {"captured", take_captured, give_graph},
    {"context", take_context, give_context},
    {"gl-context", take_gl_context, give_context},
    {"green", take_green, give_green},
    {"ipc", take_ipc, give_ipc},
    {"imported", take_imported, give_mapped},
};

// Answers with a token for `give`.
static int take(const char *name, u64 bytes, u64 *token) {
    const struct kind *kind = kinds;
    while (!is(kind->name, name))
        if (++kind == kinds + sizeof kinds / sizeof *kinds) return fprintf(stderr, "no kind %s\n", name), -1;
    struct held *it = calloc(1, sizeof *it);
    *it = (struct held){kind, bytes};
    *token = (u64)it;
    return kind->take(it);
}

static int give(u64 token) { return ((struct held *)token)->kind->give((struct held *)token); }
