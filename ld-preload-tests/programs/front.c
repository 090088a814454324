// A driver that lets the program act inside an allocation or a free. It is linked with a copy of the simulated driver,
// which does the work and has all the other functions.
#define _GNU_SOURCE
#include <dlfcn.h>

void on_driver_call(void);

static int pass_on(const char *name, unsigned long first, unsigned long second) {
    on_driver_call();
    int (*function)() = dlsym(dlopen("libbehind.so", RTLD_NOW), name);
    return function(first, second);
}

int cuInit(unsigned long flags) { return pass_on("cuInit", flags, 0); }
int cuMemAlloc_v2(unsigned long address, unsigned long bytes) { return pass_on("cuMemAlloc_v2", address, bytes); }
int cuMemFree_v2(unsigned long address) { return pass_on("cuMemFree_v2", address, 0); }
