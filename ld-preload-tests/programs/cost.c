// Measures what one kind of call costs, for the benchmark. It prints one figure, in the probe's format.
//
// Usage: cost WHAT COUNT EXTRA, where COUNT is the number of repetitions and WHAT is one of these:
//   allocate  nanoseconds for an allocation and its free, while EXTRA other allocations are live
//   launch    nanoseconds of CPU time for an empty launch, on each of EXTRA threads
//   runtime   nanoseconds for a launch as the CUDA runtime makes it, after EXTRA KiB of other memory has been used
//   start     the median nanoseconds to start a program that does not use CUDA
//   memory    the private bytes of such a program
//   init      nanoseconds for cuInit, which is called when a line of input arrives
#include "driver.h"

#include <spawn.h>
#include <sys/wait.h>

static u64 count, extra;

enum { KERNELS = 64 };

static void *context, *kernel, *kernels[KERNELS];

static double clock_of(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void allocate(void *stream) {
    u64 address;
    MUST(CU(cuMemAlloc_v2, 3020, &address, 4096ul));
    MUST(CU(cuMemFree_v2, 3020, address));
}

static void launch(void *stream) {
    u64 nanoseconds = 0;
    MUST(CU(cuLaunchKernel, 4000, kernel, 1, 1, 1, 32, 1, 1, 0, stream, (void *[]){&nanoseconds}, NULL));
}

// The runtime asks for the context and the function at every launch, and a model has many kernels and grids.
static void launch_as_the_runtime(void *stream) {
    static u64 launches;
    u64 nanoseconds = 0, blocks = 1 + launches % 5;
    void *current, *function, *library_kernel = kernels[launches++ % KERNELS];
    MUST(CU(cuCtxGetCurrent, 4000, &current));
    MUST(CU(cuKernelGetFunction, 12000, &function, library_kernel));
    MUST(CU(cuLaunchKernel, 4000, function, blocks, 1, 1, 32, 1, 1, 0, stream, (void *[]){&nanoseconds}, NULL));
}

// The benchmark has valgrind count the instructions inside this function.
__attribute__((noinline)) void measured(void (*step)(void *), void *stream) {
    for (u64 done = 0; done < count; done++) step(stream);
}

static void *nanoseconds_each(void *step) {
    void *stream;
    MUST(CU(cuCtxSetCurrent, 4000, context));
    MUST(CU(cuStreamCreate, 2000, &stream, 1));
    for (int warming = 0; warming < 1000; warming++) ((void (*)(void *))step)(stream);
    double began = clock_of(CLOCK_THREAD_CPUTIME_ID);
    measured(step, stream);
    return (void *)(u64)((clock_of(CLOCK_THREAD_CPUTIME_ID) - began) / count);
}

static u64 on_threads(void *step, u64 threads) {
    pthread_t others[threads];
    for (u64 index = 1; index < threads; index++) pthread_create(&others[index], NULL, nanoseconds_each, step);
    u64 sum = (u64)nanoseconds_each(step);
    for (u64 index = 1, each; index < threads; index++) pthread_join(others[index], (void **)&each), sum += each;
    return sum / threads;
}

static int ascending(const void *a, const void *b) { return *(double *)a - *(double *)b; }

static u64 start(char *self) {
    double times[count];
    for (u64 index = 0; index < count; index++) {
        pid_t child;
        double began = clock_of(CLOCK_MONOTONIC);
        MUST(posix_spawn(&child, self, NULL, NULL, (char *[]){self, NULL}, environ));
        waitpid(child, NULL, 0);
        times[index] = clock_of(CLOCK_MONOTONIC) - began;
    }
    qsort(times, count, sizeof *times, ascending);
    return times[count / 2];
}

// Between two launches a framework runs much code of its own, which pushes the limiter out of the caches.
// The mean leaves out the slowest thousandth of the launches, during which the thread had lost its processor.
static u64 runtime(void) {
    char text[KERNELS * 60] = ".version 6.0\n", name[16], *other = calloc(extra + 1, 1024);
    void *library, *stream;
    for (int index = 0; index < KERNELS; index++)
        sprintf(text + strlen(text), ".entry spin%d(.param .u64 ns) {}\n", index);
    MUST(CU(cuLibraryLoadData, 12000, &library, text, NULL, NULL, 0, NULL, NULL, 0));
    for (int index = 0; index < KERNELS; index++)
        MUST((sprintf(name, "spin%d", index), CU(cuLibraryGetKernel, 12000, &kernels[index], library, name)));
    MUST(CU(cuStreamCreate, 2000, &stream, 1));
    for (int warming = 0; warming < 20000; warming++) launch_as_the_runtime(stream), warming % 100 || usleep(200);
    if (!extra) return (u64)nanoseconds_each(launch_as_the_runtime);

    double *times = malloc(count * sizeof *times), sum = 0;
    for (u64 done = 0; done < count; done++) {
        for (u64 at = 0; at < extra << 10; at += 64) ((volatile char *)other)[at]++;
        double began = clock_of(CLOCK_MONOTONIC);
        launch_as_the_runtime(stream);
        times[done] = clock_of(CLOCK_MONOTONIC) - began;
    }
    qsort(times, count, sizeof *times, ascending);
    for (u64 index = 0; index < count - count / 1000; index++) sum += times[index];
    return sum / (count - count / 1000);
}

static u64 private_bytes(void) {
    char line[200];
    u64 sum = 0, kib;
    for (FILE *file = fopen("/proc/self/smaps_rollup", "r"); fgets(line, sizeof line, file);)
        if (sscanf(line, "Private_%*s %lu", &kib) == 1) sum += kib << 10;
    return sum;
}

static u64 init(void) {
    MUST(CU(cuDriverGetVersion, 2020, &(int){0}));
    puts("0 0 0 0"), fflush(stdout), getchar();
    double began = clock_of(CLOCK_MONOTONIC);
    MUST(CU(cuInit, 2000, 0));
    return clock_of(CLOCK_MONOTONIC) - began;
}

static u64 figure(char *self, const char *what) {
    if (is(what, "start")) return start(self);
    if (is(what, "memory")) return private_bytes();
    if (is(what, "init")) return init();
    void *module;
    MUST(CU(cuInit, 2000, 0));
    MUST(CU(cuDevicePrimaryCtxRetain, 7000, &context, 0));
    MUST(CU(cuCtxSetCurrent, 4000, context));
    MUST(CU(cuModuleLoadData, 2000, &module, ".version 6.0\n.visible .entry spin(.param .u64 ns) {}\n"));
    MUST(CU(cuModuleGetFunction, 2000, &kernel, module, "spin"));
    if (is(what, "runtime")) return runtime();
    if (is(what, "launch")) return on_threads(launch, extra);
    for (u64 live = 0, address; live < extra; live++) MUST(CU(cuMemAlloc_v2, 3020, &address, 4096ul));
    return on_threads(allocate, 1);
}

int main(int words, char **arguments) {
    // With no arguments, this is the program whose start is timed.
    if (words < 4) return 0;
    route = "dlsym", count = atol(arguments[2]), extra = atol(arguments[3]);
    printf("0 %lu 0 0\n", figure(arguments[0], arguments[1]));
}
