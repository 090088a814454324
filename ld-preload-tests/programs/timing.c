// Measures a driver's timing by the method that was used on a real card. Each line of output is a name and a figure.
//
// Usage: timing WHAT, where WHAT is one of these:
//   card   the nanoseconds of card time that launches and events add to a kernel
//   host   the nanoseconds that each call takes on the host
//   depth  how many launches can be queued behind a running kernel
//   stamp  whether a timed and an untimed event on an idle stream are still pending just after they are recorded
#include "driver.h"

enum { DISABLE_TIMING = 2, NOT_READY = 600, KERNEL_NS = 20000 };

static void *kernel, *stream, *start, *end, *timed, *untimed;

static u64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void launch(u64 nanoseconds) {
    void *parameters[] = {&nanoseconds};
    MUST(CU(cuLaunchKernel, 4000, kernel, 1, 1, 1, 32, 1, 1, 0, stream, parameters, NULL));
}

static void record(void *event) { MUST(CU(cuEventRecord, 2000, event, stream)); }

static int query(void *event) { return CU(cuEventQuery, 2000, event); }

static void finish(void) { MUST(CU(cuStreamSynchronize, 2000, stream)); }

// Queues `count` kernels between the events `start` and `end`. It records `between`, if given, before each kernel.
static void queue_kernels(int count, void *between) {
    record(start);
    for (int index = 0; index < count; index++) {
        if (between) record(between);
        launch(KERNEL_NS);
    }
    record(end);
}

// Waits for those kernels, and returns the nanoseconds that each took beyond its own length.
static u64 excess(int count) {
    float milliseconds;
    finish();
    MUST(CU(cuEventElapsedTime, 2000, &milliseconds, start, end));
    return milliseconds * 1e6 / count - KERNEL_NS + 0.5;
}

// Measures kernels that are all queued before the first one starts, so that the host's speed plays no part. They wait
// behind a leading kernel, which is doubled in length until it outlasts the launching.
static u64 excess_when_queued(int count, void *between) {
    for (u64 lead = 5000000;; lead *= 2) {
        launch(lead);
        queue_kernels(count, between);
        if (query(start) == NOT_READY) return excess(count);
    }
}

// Prints the least figure of many tries, because other work on the host can only make a figure larger.
#define LEAST(name, tries, figure)              \
    ({                                          \
        u64 least = -1;                         \
        for (int try = 0; try < tries; try++) { \
            u64 next = figure;                  \
            if (next < least) least = next;     \
        }                                       \
        printf("%s %lu\n", name, least);        \
    })
#define TIME(call)         \
    ({                     \
        finish();          \
        u64 began = now(); \
        call;              \
        now() - began;     \
    })

int main(int count, char **arguments) {
    void *context, *module;
    route = "dlsym";
    MUST(CU(cuInit, 2000, 0));
    MUST(CU(cuDevicePrimaryCtxRetain, 7000, &context, 0) ?: CU(cuCtxSetCurrent, 4000, context));
    MUST(CU(cuModuleLoadData, 2000, &module, ".version 6.0\n.entry spin(.param .u64 ns) {}"));
    MUST(CU(cuModuleGetFunction, 2000, &kernel, module, "spin") ?: CU(cuStreamCreate, 2000, &stream, 0));
    MUST(CU(cuEventCreate, 2000, &start, 0) ?: CU(cuEventCreate, 2000, &end, 0));
    MUST(CU(cuEventCreate, 2000, &timed, 0) ?: CU(cuEventCreate, 2000, &untimed, DISABLE_TIMING));

    if (is(arguments[1], "card")) {
        launch(0), finish();  // The card switches to this context now, and not in a try.
        LEAST("idle", 200, (queue_kernels(1, NULL), excess(1)));
        printf("queued %lu\n", excess_when_queued(1, NULL));
        printf("plain %lu\n", excess_when_queued(200, NULL));
        printf("timed %lu\n", excess_when_queued(200, timed));
        printf("untimed %lu\n", excess_when_queued(200, untimed));
    } else if (is(arguments[1], "host")) {
        LEAST("launch", 500, TIME(launch(0)));
        LEAST("timed", 500, TIME(record(timed)));
        LEAST("untimed", 500, TIME(record(untimed)));
        LEAST("query", 500, TIME(query(timed)));
    } else if (is(arguments[1], "depth")) {
        u64 began = now(), queued = 0;
        for (launch(1000000000); now() < began + 1000000000 && queued < 5000; queued++) launch(0);
        printf("queued %lu\n", queued);
    } else {
        record(untimed), printf("untimed %d\n", query(untimed) == NOT_READY);
        record(timed), printf("timed %d\n", query(timed) == NOT_READY);
    }
}
