// Supplies the functions that Rust's standard library and GCC's unwinder use, but that glibc 2.17 does not export.
// They have hidden visibility, so they replace nothing outside the library.
#include <elf.h>
#include <stddef.h>
#include <sys/syscall.h>

long syscall(long number, ...);
extern const Elf64_Ehdr __ehdr_start __attribute__((visibility("hidden")));

#pragma GCC visibility push(hidden)

int stat64(const char *path, void *result) { return syscall(SYS_stat, path, result); }
int lstat64(const char *path, void *result) { return syscall(SYS_lstat, path, result); }
int fstat64(int file, void *result) { return syscall(SYS_fstat, (long)file, result); }

struct found_object { unsigned long long flags; const void *start, *end, *link_map, *unwind_table; };

// Tells the unwinder where an address's unwind table is. A panic is caught before it leaves the library, so this
// knows only the library's own addresses.
int _dl_find_object(const char *address, struct found_object *found) {
    const char *base = (const char *)&__ehdr_start;
    const Elf64_Phdr *segments = (const Elf64_Phdr *)(base + __ehdr_start.e_phoff);
    const char *end = base, *unwind_table = NULL;
    for (const Elf64_Phdr *segment = segments; segment < segments + __ehdr_start.e_phnum; segment++) {
        if (segment->p_type == PT_LOAD) end = base + segment->p_vaddr + segment->p_memsz;
        if (segment->p_type == PT_GNU_EH_FRAME) unwind_table = base + segment->p_vaddr;
    }
    *found = (struct found_object){.start = base, .end = end, .unwind_table = unwind_table};
    return base <= address && address < end ? 0 : -1;
}
