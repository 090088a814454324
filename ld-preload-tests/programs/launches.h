// Every way in which a program can keep a card busy. It is part of probe.c.

// The current context, and the kernel that is launched.
static void *context, *kernel;

// Loads the kernel "spin" if none is loaded. On a simulated card it runs for the nanoseconds in its parameter.
static void *spin_kernel(void) {
    void *module;
    if (kernel) return kernel;
    MUST(CU(cuModuleLoadData, 2000, &module, ptx("global", 1)));
    MUST(CU(cuModuleGetFunction, 2000, &kernel, module, "spin"));
    return kernel;
}

// Launches the kernel once, by the call that `how` names. Any other name means cuLaunchKernel.
static int launch(const char *how, u64 microseconds, void *stream) {
    u64 nanoseconds = microseconds * 1000;
    void *parameters[] = {&nanoseconds};
    spin_kernel();

    struct {
        unsigned grid[3], block[3], shared;
        void *stream, *attributes;
        unsigned count;
    } config = {{1, 1, 1}, {32, 1, 1}, 0, stream, NULL, 0};

    if (is(how, "ex")) return CU(cuLaunchKernelEx, 11060, &config, kernel, parameters, NULL);
    if (is(how, "large-grid"))
        return CU(cuLaunchKernel, 4000, kernel, 65536, 4, 1, 1024, 1, 1, 0, stream, parameters, NULL);
    if (is(how, "per-thread"))
        return CU(cuLaunchKernel_ptsz, 7000, kernel, 1, 1, 1, 32, 1, 1, 0, NULL, parameters, NULL);

    struct {
        void *function;
        unsigned grid[3], block[3], shared;
        void *stream, **parameters;
    } on_card = {kernel, {1, 1, 1}, {32, 1, 1}, 0, stream, parameters};

    if (is(how, "multi-device")) return CU(cuLaunchCooperativeKernelMultiDevice, 9000, &on_card, 1, 0);
    if (is(how, "cooperative"))
        return CU(cuLaunchCooperativeKernel, 9000, kernel, 1, 1, 1, 32, 1, 1, 0, stream, parameters);
    return CU(cuLaunchKernel, 4000, kernel, 1, 1, 1, 32, 1, 1, 0, stream, parameters, NULL);
}

static void *new_stream(void) {
    void *stream;
    MUST(CU(cuStreamCreate, 2000, &stream, 1));
    return stream;
}

// Captures `count` kernels into a graph. With `invalidate`, it also makes a call that is forbidden during a capture.
static int capture(void **graph, u64 microseconds, u64 count, u64 invalidate) {
    void *stream = new_stream();
    u64 address;
    spin_kernel();
    MUST(CU(cuStreamBeginCapture_v2, 10010, stream, 0));
    while (count--) launch("kernel", microseconds, stream), usleep(100);
    if (invalidate) CU(cuMemAlloc_v2, 3020, &address, 1ul);
    return CU(cuStreamEndCapture, 10000, stream, graph);
}

// Launches a graph that allocates and frees memory. If `*executable` is NULL, it first creates the graph.
static int replay(void **executable) {
    static void *stream;
    if (!*executable) {
        void *graph;
        u64 address;
        MUST(CU(cuStreamBeginCapture_v2, 10010, stream = new_stream(), 0));
        MUST(CU(cuMemAllocAsync, 11020, &address, 8 * MIB, stream) ?: CU(cuMemFreeAsync, 11020, address, stream));
        MUST(CU(cuStreamEndCapture, 10000, stream, &graph));
        MUST(CU(cuGraphInstantiateWithFlags, 11040, executable, graph, 0ul));
    }
    return CU(cuGraphLaunch, 10000, *executable, stream);
}

static u64 microseconds_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

// What one launching thread does. It waits for the card after every `launches_per_wait` launches, or never if that is
// 0. With a `period`, it acts as a server: each batch is a request, which starts that many microseconds after the last.
//
// `how` is one of the names in launch(), or one of these:
//   graph                      launches a graph of 20 kernels
//   two-streams, four-streams  launches on that many streams in rotation
//   varying                    gives each kernel a random length, with `microseconds` as the mean
//   no-context                 launches from a thread that has no current context
//   meet, nccl                 launches a collective with that name, which waits on the card for another process's
struct work {
    char how[32];
    u64 microseconds, launches_per_wait, period;
    void *context;
};

// These count from the last call of statistics().
static _Atomic u64 launches, slow_launches, requests;
static u64 latencies[1 << 14];

static int ascending(const void *a, const void *b) { return *(u64 *)a - *(u64 *)b; }

// Answers with the number of launches, the number whose call took over a millisecond, and the 99th percentile of the
// requests' latencies in microseconds. It then resets the counts.
static int statistics(u64 *answer) {
    u64 count = requests < 1 << 14 ? requests : 1 << 14;
    qsort(latencies, count, sizeof *latencies, ascending);
    answer[0] = launches, answer[1] = slow_launches, answer[2] = count ? latencies[(count - 1) * 99 / 100] : 0;
    return launches = slow_launches = requests = 0;
}

static void *launch_forever(void *argument) {
    struct work *work = argument;
    void *graph, *executable = NULL;
    unsigned seed = 1;
    MUST(CU(cuCtxSetCurrent, 4000, work->context));
    void *streams[] = {new_stream(), new_stream(), new_stream(), new_stream()};
    u64 stream_count = is(work->how, "two-streams")    ? 2
                       : is(work->how, "four-streams") ? 4
                                                       : 1,
        due = microseconds_now();
    if (is(work->how, "graph")) {
        MUST(capture(&graph, work->microseconds, 20, 0));
        MUST(CU(cuGraphInstantiateWithFlags, 11040, &executable, graph, 0ul));
    }
    if (is(work->how, "no-context")) MUST(CU(cuCtxSetCurrent, 4000, NULL));
    for (u64 count = 1;; count++, launches++) {
        u64 length = is(work->how, "varying") ? 1 + rand_r(&seed) % (2 * work->microseconds) : work->microseconds;
        u64 began = microseconds_now();
        void *stream = streams[count % stream_count];
        MUST(executable ? CU(cuGraphLaunch, 10000, executable, stream) : launch(work->how, length, stream));
        slow_launches += microseconds_now() > began + 1000;
        if (!work->launches_per_wait || count % work->launches_per_wait) continue;
        MUST(CU(cuCtxSynchronize, 2000));
        if (!work->period) continue;
        u64 now = microseconds_now();
        latencies[requests++ % (1 << 14)] = now - due;
        if ((due += work->period) > now) usleep(due - now);
        due = microseconds_now();
    }
}

// Starts a thread that launches kernels until the process ends. See `struct work`.
static int spin(const char *how, u64 microseconds, u64 launches_per_wait, u64 period) {
    struct work *work = malloc(sizeof *work);
    pthread_t thread;
    *work = (struct work){"", microseconds, launches_per_wait, period, context};
    snprintf(work->how, sizeof work->how, "%s", how);
    if (is(how, "meet") || is(how, "nccl")) {
        void *module;
        MUST(CU(cuModuleLoadData, 2000, &module,
                ".version 6.0\n.entry meet(.param .u64 ns) {}\n.entry nccl(.param .u64 ns) {}"));
        MUST(CU(cuModuleGetFunction, 2000, &kernel, module, how));
    }
    spin_kernel();
    return pthread_create(&thread, NULL, launch_forever, work);
}
