// Asks dlsym for cuInit in every way, from the program and from a plugin, and prints each result.
//
// Usage: lookups PLUGIN local|global, where the second word is the scope in which the plugin is loaded.
// Built with -DPLUGIN, this file is the plugin. Built with -DDRIVER, it is an unrelated
// library that also defines cuInit.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef DRIVER
int cuInit(unsigned flags) { return 42; }
#else
static void show(const char *who, const char *how, void *handle) {
    int (*found)(unsigned) = dlsym(handle, "cuInit");
    int has_error = dlerror() != NULL;
    printf("%s, %s: error %d, answer %d\n", who, how, has_error, found ? found(0) : -1);
    fflush(stdout);
}

static void show_all(const char *who) {
    show(who, "default", RTLD_DEFAULT);
    show(who, "next", RTLD_NEXT);
    show(who, "program", dlopen(NULL, RTLD_NOW));
}

#ifdef PLUGIN
void plugin(void) { show_all("plugin"); }
#else
int main(int count, char **arguments) {
    free(malloc(1));  // A preloaded allocator starts up here, and may call dlsym itself.
    show_all("at first");
    void *library = dlopen(arguments[1], RTLD_NOW | (strcmp(arguments[2], "global") ? RTLD_LOCAL : RTLD_GLOBAL));
    if (!library) return puts(dlerror()), 1;
    ((void (*)(void))dlsym(library, "plugin"))();
    show_all("program");
    show("program", "plugin", library);
}
#endif
#endif
