// Memory that the driver takes or keeps with no allocation to show for it.

// Loads and launches `count` kernels that have not run before, and waits for each. Each has a library of its own,
// which takes a page, or else they all share one.
static int new_kernels(u64 count, u64 are_apart) {
    char *text = malloc(count * 32 + 32), *end = stpcpy(text, ".version 6.0\n"), name[32];
    void *library = NULL, *function;
    for (u64 index = 0; index < count; index++) end += sprintf(end, ".entry k%lu() {}\n", index);
    for (u64 index = 0; index < count; index++) {
        sprintf(name, "k%lu", index);
        if (are_apart || !library) MUST(CU(cuLibraryLoadData, 12000, &library, text, NULL, NULL, 0, NULL, NULL, 0));
        MUST(CU(cuLibraryGetKernel, 12000, &function, library, name));
        int status = get_function(function) ?: launch_once(function) ?: synchronize();
        if (status) return status;
    }
    return 0;
}

// Has a kernel use `bytes` of malloc's memory.
static int touch(u64 bytes) {
    static void *module, *function;
    void *memory = malloc(bytes);
    if (!module) MUST(CU(cuModuleLoadData, 2000, &module, ".version 6.0\n.entry touch(.param .u64 p, .param .u64 n) {}"));
    if (!function) MUST(CU(cuModuleGetFunction, 2000, &function, module, "touch"));
    return CU(cuLaunchKernel, 4000, function, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&memory, &bytes}, NULL);
}

// With no address, the memory is malloc's.
static int prefetch(u64 bytes, u64 version, u64 address) {
    struct { int where, id; } to = {place.where, place.id};
    address = address ?: (u64)malloc(bytes);
    return version == 2 ? CU(cuMemPrefetchAsync_v2, 12020, address, bytes, to, 0, NULL)
                        : CU(cuMemPrefetchAsync, 8000, address, bytes, place.id, NULL);
}

// The child sleeps. One that is tidy first closes every file, as some data loaders do with the driver's.
static int fork_sleeper(u64 seconds, u64 is_tidy, u64 *child) {
    int ends[2];
    MUST(pipe(ends));
    if ((*child = fork()) == 0) {
        for (int file = 3; is_tidy && file < 1024; file++)
            if (file != ends[1]) close(file);
        close(ends[1]);
        _exit(sleep(seconds));
    }
    return close(ends[1]) ?: read(ends[0], &(char){0}, 1) ?: close(ends[0]);
}

// Frees a stream-ordered allocation behind a kernel, and does not wait. With no length, the kernel waits for a peer's.
static int free_behind_kernel(u64 bytes, u64 microseconds) {
    void *module, *stream = new_stream();
    u64 address;
    MUST(CU(cuModuleLoadData, 2000, &module, ".version 6.0\n.entry meet(.param .u64 ns) {}\n.entry spin(.param .u64 ns) {}"));
    MUST(CU(cuModuleGetFunction, 2000, &kernel, module, microseconds ? "spin" : "meet"));
    return CU(cuMemAllocAsync, 11020, &address, bytes, stream) ?: launch("kernel", microseconds, stream)
        ?: CU(cuMemFreeAsync, 11020, address, stream);
}
