// A CUDA program that tests drive: one command for each line of input, one line of numbers in answer.
// The first number is the driver's status.
//
// Usage: probe ROUTE, where ROUTE says how it reaches the driver. See driver.h.
#include "driver.h"
#include "memory_kinds.h"
#include "launches.h"
#include "vllm.h"
#include "implicit_memory.h"

#include <signal.h>

// The microseconds between events around one kernel on each of `count` streams.
static u64 timed(u64 microseconds, u64 count) {
    void *start, *end;
    float milliseconds;
    MUST(CU(cuEventCreate, 2000, &start, 0));
    MUST(CU(cuEventCreate, 2000, &end, 0));
    spin_kernel();
    MUST(CU(cuEventRecord, 2000, start, NULL));
    while (count--) {
        void *stream;
        MUST(CU(cuStreamCreate, 2000, &stream, 0));
        MUST(launch("kernel", microseconds, stream));
    }
    MUST(CU(cuEventRecord, 2000, end, NULL));
    MUST(CU(cuEventSynchronize, 2000, end));
    MUST(CU(cuEventElapsedTime, 2000, &milliseconds, start, end));
    return milliseconds * 1000;
}

// Allocates until refused, in ever smaller pieces.
static int fill(u64 size, u64 smallest) {
    u64 address;
    while (size >= smallest) {
        int status = CU(cuMemAlloc_v2, 3020, &address, size);
        if (status == OUT_OF_MEMORY) size /= 2;
        else if (status) return status;
    }
    return 0;
}

// Allocates and frees until it is killed.
static int churn(u64 size) {
    for (u64 address;;)
        if (CU(cuMemAlloc_v2, 3020, &address, size) == 0) MUST(CU(cuMemFree_v2, 3020, address));
}

// All but the simulated driver's own, without which no driver would work.
static int close_files(void) {
    for (int file = 3; file < 1024; file++) {
        char link[40], path[4096] = "";
        sprintf(link, "/proc/self/fd/%d", file);
        if (readlink(link, path, sizeof path - 1) > 0 && !strstr(path, "/state-")) close(file);
    }
    return 0;
}

static int nvml(const char *what, int index, u64 *answer) {
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW), *device;
#define NVML(symbol, ...) ((Function)dlsym(library, #symbol))(__VA_ARGS__)
    MUST(NVML(nvmlInit_v2));
    MUST(NVML(nvmlDeviceGetHandleByIndex_v2, index, &device));
    if (is(what, "nvml-memory")) return NVML(nvmlDeviceGetMemoryInfo, device, answer);  // total, free, used
    if (is(what, "nvml-memory-v2")) {
        u64 memory[5] = {40 | 2 << 24};
        int status = NVML(nvmlDeviceGetMemoryInfo_v2, device, memory);
        answer[0] = memory[1], answer[1] = memory[3], answer[2] = memory[4];
        return status;
    }
    if (is(what, "nvml-utilisation")) {
        unsigned rates[2];
        int status = NVML(nvmlDeviceGetUtilizationRates, device, rates);
        answer[0] = rates[0];
        return status;
    }
    if (is(what, "nvml-details")) {
        struct { unsigned pid; u64 memory, rest[2]; } rows[8] = {0};
        struct { unsigned version, mode, count; void *rows; } list = {24 | 1 << 24, 0, 8, rows};
        int status = NVML(nvmlDeviceGetRunningProcessDetailList, device, &list);
        answer[0] = list.count, answer[1] = rows[0].pid, answer[2] = rows[0].memory;
        return status;
    }
    if (is(what, "nvml-accounting")) {
        unsigned count = 8, pids[8] = {0};
        u64 statistics[7] = {0};
        int status = NVML(nvmlDeviceGetAccountingPids, device, &count, pids)
            ?: NVML(nvmlDeviceGetAccountingStats, device, pids[0], statistics);
        answer[0] = count, answer[1] = pids[0], answer[2] = statistics[1];
        return status;
    }
    if (is(what, "nvml-samples")) {
        struct { u64 timestamp; unsigned pid, percents[6]; } rows[8] = {0};
        struct { unsigned version, count; u64 after; void *rows; } list = {24 | 1 << 24, 8, 0, rows};
        int status = NVML(nvmlDeviceGetProcessesUtilizationInfo, device, &list);
        answer[0] = list.count, answer[1] = rows[0].pid, answer[2] = rows[0].percents[0];
        return status;
    }
    struct { unsigned pid; u64 memory; unsigned instances[2]; } rows[8] = {0};
    unsigned count = 8;
    int status = NVML(nvmlDeviceGetComputeRunningProcesses_v3, device, &count, rows);
    answer[0] = count, answer[1] = rows[0].pid, answer[2] = rows[0].memory;
    return status;
}

static int create_context(const char *how, int device) {
    if (is(how, "context")) return CU(cuCtxCreate_v2, 3020, &context, 0, device);
    if (is(how, "context-v3")) return CU(cuCtxCreate_v3, 11040, &context, NULL, 0, 0, device);
    if (is(how, "context-v4")) return CU(cuCtxCreate_v4, 12050, &context, NULL, 0, device);
    return CU(cuDevicePrimaryCtxRetain, 7000, &context, device) ?: CU(cuCtxSetCurrent, 4000, context);
}

static int obey(const char *command, u64 a, u64 b, u64 c, u64 *answer) {
    if (strstr(command, "take-") || strstr(command, "allocate-")) return take(strchr(command, '-') + 1, a, answer);
    if (is(command, "init")) return CU(cuInit, 2000, 0);
    if (strstr(command, "context") && !strstr(command, "spin-")) return create_context(command, a);
    if (is(command, "destroy")) return kernel = NULL, CU(cuCtxDestroy_v2, 4000, context);
    if (is(command, "detach")) return CU(cuCtxDetach, 2000, context);
    if (is(command, "release")) return CU(cuDevicePrimaryCtxRelease_v2, 11000, (int)a);
    if (is(command, "reset")) return CU(cuDevicePrimaryCtxReset_v2, 11000, (int)a);
    if (is(command, "alloc")) return CU(cuMemAlloc_v2, 3020, answer, a);
    if (is(command, "alloc-v1")) return CU(cuMemAlloc, 2000, answer, (unsigned)a);
    if (is(command, "give") || is(command, "free-token")) return give(a);
    if (is(command, "trim")) return trim();
    if (is(command, "place")) return place.where = a, place.id = b, 0;
    if (is(command, "reserve")) return CU(cuMemAddressReserve, 10020, answer, a, 0ul, 0ul, 0ul);
    if (is(command, "enter-green")) return CU(cuCtxFromGreenCtx, 12040, &context, ((struct held *)a)->handle) ?: CU(cuCtxSetCurrent, 4000, context);
    if (is(command, "large-stack-kernel")) return take_lazily(&(struct held){0}, ptx("local", a), launch_once);
    if (is(command, "churn")) return churn(a);
    if (is(command, "driver-version")) return CU(cuDriverGetVersion, 2020, answer);
    if (is(command, "close-files")) return close_files();
    if (is(command, "exec")) return execl("/proc/self/exe", "probe", route, "answer", NULL);
    if (is(command, "bus-error")) return *(volatile char *)mmap(NULL, 1, PROT_READ, MAP_SHARED, fileno(tmpfile()), 0);
    if (is(command, "exit-on-bus-error")) return signal(SIGBUS, _exit) == SIG_ERR;
    if (is(command, "exit-main-thread")) pthread_exit(NULL);
    if (is(command, "become")) return setuid(a);
    if (is(command, "free")) return CU(cuMemFree_v2, 3020, a);
    if (is(command, "begin-capture")) return CU(cuStreamBeginCapture_v2, 10010, (void *)(*answer = (u64)new_stream()), 0);
    if (is(command, "end-capture")) return CU(cuStreamEndCapture, 10000, (void *)a, answer);
    if (is(command, "fill")) return fill(a ?: 1ul << 30, b ?: 1ul << 20);
    if (is(command, "info")) return CU(cuMemGetInfo_v2, 3020, answer + 1, answer);  // total, free
    if (is(command, "total")) return CU(cuDeviceTotalMem_v2, 3020, answer, (int)a);
    if (is(command, "capture")) return capture((void **)answer, a, b, c);
    if (is(command, "replay")) return *answer = a, replay((void **)answer);
    if (is(command, "vllm-allocate")) return vllm_allocate(a);
    if (is(command, "vllm-sleep")) return vllm_sleep();
    if (is(command, "vllm-wake")) return vllm_wake();
    if (is(command, "nccl-start")) return nccl_start(a, b);
    if (is(command, "timed")) return *answer = timed(a, b), 0;
    if (is(command, "kernel")) return spin_kernel(), 0;
    if (strstr(command, "nvml-")) return nvml(command, a, answer);
    if (is(command, "pid")) return *answer = getpid(), 0;
    if (is(command, "fork")) return fork_sleeper(a, b, answer);
    if (is(command, "new-kernels")) return new_kernels(a, b);
    if (is(command, "touch")) return touch(a);
    if (is(command, "prefetch")) return prefetch(a, b, c);
    if (is(command, "alloc-managed")) return CU(cuMemAllocManaged, 6000, answer, a, 1);
    if (is(command, "free-behind-kernel")) return free_behind_kernel(a, b);
    if (is(command, "wait")) return synchronize();
    if (is(command, "statistics")) return statistics(answer);
    if (strstr(command, "spin-")) return spin(command + strlen("spin-"), a, b, c);
    return fprintf(stderr, "no command %s\n", command), -1;
}

int main(int count, char **arguments) {
    char line[200], command[40];
    route = count > 1 ? arguments[1] : "dlsym";
    if (count > 2) puts("0 0 0 0"), fflush(stdout);  // the answer to "exec"
    while (fgets(line, sizeof line, stdin)) {
        u64 a = 0, b = 0, c = 0, answer[3] = {0};
        if (sscanf(line, "%39s %lu %lu %lu", command, &a, &b, &c) < 1) continue;
        int status = obey(command, a, b, c, answer);
        printf("%u %lu %lu %lu\n", status, answer[0], answer[1], answer[2]);
        fflush(stdout);
    }
}
