// Supplies `dlvsym` and `__register_atfork`, which musl lacks. Without them, musl's loader would refuse to start any
// program that has the library preloaded. The linker's `--wrap` sends the library's calls here, and under glibc they
// are passed on to the real functions.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <string.h>

typedef void Handler(void);
void *__real_dlvsym(void *, const char *, const char *) __attribute__((weak));
int __real___register_atfork(Handler *, Handler *, Handler *, void *) __attribute__((weak));

// Finds a function in musl by reading its symbol table. `dlsym` cannot be used, because the shim replaces it.
static void *loader_export(const char *name) {
    Dl_info loader;
    // Locate the C library by one of its strings. A function's address could be that of a stub in the program.
    dladdr(strerror(0), &loader);
    char *base = loader.dli_fbase;
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)base;
    const Elf64_Phdr *segment = (const Elf64_Phdr *)(base + header->e_phoff);
    while (segment->p_type != PT_DYNAMIC) segment++;
    const Elf64_Sym *symbol = NULL;
    const char *names = NULL;
    for (const Elf64_Dyn *entry = (const Elf64_Dyn *)(base + segment->p_vaddr); entry->d_tag; entry++) {
        if (entry->d_tag == DT_SYMTAB) symbol = (const Elf64_Sym *)(base + entry->d_un.d_ptr);
        if (entry->d_tag == DT_STRTAB) names = base + entry->d_un.d_ptr;
    }
    // Only names that musl defines are looked up, so the search ends before the table does.
    while (strcmp(names + symbol->st_name, name) != 0) symbol++;
    return base + symbol->st_value;
}

#pragma GCC visibility push(hidden)

void *__wrap_dlvsym(void *handle, const char *name, const char *version) {
    return __real_dlvsym ? __real_dlvsym(handle, name, version) : loader_export(name);
}

int __wrap___register_atfork(Handler *before, Handler *in_parent, Handler *in_child, void *library) {
    if (__real___register_atfork) return __real___register_atfork(before, in_parent, in_child, library);
    return ((int (*)(Handler *, Handler *, Handler *))loader_export("pthread_atfork"))(before, in_parent, in_child);
}
