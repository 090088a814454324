// How the test programs call the CUDA driver. They need none of NVIDIA's headers.
//
// CU(symbol, version, arguments...) calls a function and evaluates to its status. `version` is the CUDA version that
// introduced the symbol. Calls are chained with GNU C's `a ?: b`, which stops at the first status that is not zero.
// MUST(call) ends the program if the status is not zero.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef int (*Function)();
typedef unsigned long u64;

enum { OUT_OF_MEMORY = 2, PER_THREAD = 2 };

// How functions are found, unless the program is built with -DLINKED:
//   dlsym                 dlsym on the library's handle
//   default               dlsym with RTLD_DEFAULT
//   resolver              cuGetProcAddress_v2
//   resolver-v1           cuGetProcAddress
//   resolver-of-resolver  the cuGetProcAddress that cuGetProcAddress_v2 returns
static const char *route;

static int is(const char *a, const char *b) { return strcmp(a, b) == 0; }

static int starts_with(const char *text, const char *prefix) { return strncmp(text, prefix, strlen(prefix)) == 0; }

// Finds a function of the driver by the chosen route.
static Function find(const char *symbol, int version, Function linked) {
    if (linked) return linked;
    void *library = dlopen("libcuda.so.1", RTLD_NOW | (is(route, "default") ? RTLD_GLOBAL : RTLD_LOCAL));
    if (is(route, "dlsym")) return dlsym(library, symbol);
    if (is(route, "default")) return dlsym(RTLD_DEFAULT, symbol);

    // cuGetProcAddress takes the name without its suffixes, and picks the variant by the version and the flags.
    char *base = strndup(symbol, strcspn(symbol, "_"));
    u64 flags = strstr(symbol, "_ptsz") ? PER_THREAD : 0;
    Function resolver = dlsym(library, is(route, "resolver-v1") ? "cuGetProcAddress" : "cuGetProcAddress_v2");
    if (is(route, "resolver-of-resolver")) resolver("cuGetProcAddress", &resolver, 12000, 0ul, NULL);
    Function found = NULL;
    resolver(base, &found, version, flags, NULL);
    return found;
}

#ifdef LINKED
#define LINK(symbol)         \
    ({                       \
        extern int symbol(); \
        symbol;              \
    })
#else
#define LINK(symbol) NULL
#endif
#define CU(symbol, version, ...)                                    \
    ({                                                              \
        static Function found_;                                     \
        if (!found_) found_ = find(#symbol, version, LINK(symbol)); \
        found_(__VA_ARGS__);                                        \
    })
#define MUST(call)                                      \
    ({                                                  \
        int status = (call);                            \
        if (status) {                                   \
            fprintf(stderr, "%s: %d\n", #call, status); \
            exit(1);                                    \
        }                                               \
    })
