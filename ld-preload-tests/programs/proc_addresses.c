// Asks cuGetProcAddress for each name on its input, at every CUDA version and with every flag.
// Each line of output has the name, version, flags, result and status, and the symbol and file of the address.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int main(void) {
    int (*resolve)() = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
    char name[100];
    while (scanf("%99s", name) == 1)
        for (int version = 2000; version <= 13020; version += version % 1000 == 90 ? 910 : 10)
            for (unsigned long flags = 0; flags <= 2; flags++) {
                void *function = NULL;
                int status = -1, result = resolve(name, &function, version, flags, &status);
                Dl_info info = {.dli_sname = "-", .dli_fname = "/-"};
                if (function) dladdr(function, &info);
                printf("%s %d %lu %d %d %s %s\n", name, version, flags, result, status, info.dli_sname ?: "?",
                       strrchr(info.dli_fname, '/') + 1);
            }
}
