// Loads copies of the driver's libraries, as a program does that searches for one which works.
//
// Usage: copies STEP..., where each step is a word and the path or name of a library:
//   try PATH        loads it, and prints the status of cuInit
//   close -         unloads the library that was loaded last
//   use PATH        loads it, and prints the status of cuInit, the card's MiB, and the status of taking 2 GiB
//   resolve PATH    does the same through cuGetProcAddress
//   isolate PATH    does the same in a namespace of its own
//   deep PATH       does the same after loading it with RTLD_DEEPBIND
//   nvml PATH       loads that NVML, and prints the status of nvmlInit and the card's MiB
// Built with -DSTATUS=n, this file is a driver whose initialisation gives that status, and which can do nothing else.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#ifdef STATUS
int cuInit(void) { return STATUS; }
int cuMemAlloc_v2(void) { return 3; }
int cuMemGetInfo_v2(void) { return 3; }
int nvmlInit_v2(void) { return STATUS; }
int nvmlDeviceGetMemoryInfo(void) { return 1; }
#else
typedef int (*Function)();

static void *library;
static const char *step;

static int is(const char *word) { return strcmp(step, word) == 0; }

static Function find(const char *symbol) {
    Function found = dlsym(library, is("resolve") ? "cuGetProcAddress_v2" : symbol);
    if (is("resolve")) found(strndup(symbol, strcspn(symbol, "_")), &found, 3020, 0ul, NULL);
    return found;
}

static void use_cuda(void) {
    // Many programs look up all that they need before they call anything.
    Function init = find("cuInit"), ask = find("cuMemGetInfo_v2"), allocate = find("cuMemAlloc_v2");
    unsigned long free, total, address;
    int status = init(0);
    printf("%d", status);
    if (status || is("try")) return;
    void *context;
    find("cuCtxCreate_v2")(&context, 0, 0), ask(&free, &total);
    printf(" %lu %d", total >> 20, allocate(&address, 2ul << 30));
}

static void use_nvml(void) {
    Function ask = find("nvmlDeviceGetMemoryInfo");
    unsigned long memory[3] = {0};
    void *device;
    int status = find("nvmlInit_v2")() ?: find("nvmlDeviceGetHandleByIndex_v2")(0, &device) ?: ask(device, memory);
    printf("%d %lu", status, memory[0] >> 20);
}

int main(int count, char **arguments) {
    for (char **next = arguments + 1; (step = next[0]); next += 2) {
        if (is("close")) {
            dlclose(library);
            continue;
        }
        int flags = is("deep") ? RTLD_LAZY | RTLD_DEEPBIND : RTLD_NOW;
        library = is("isolate") ? dlmopen(LM_ID_NEWLM, next[1], flags) : dlopen(next[1], flags);
        if (!library) return puts(dlerror()), 1;
        is("nvml") ? use_nvml() : use_cuda();
        printf(";");
    }
}
#endif
