// A program that does not use CUDA. It prints everything that a preloaded library could have disturbed.
//
// Built with -DLAYER=n, it is a library to preload instead. Its function `layers` finds the next library's with
// RTLD_NEXT, so the digits of the result show which libraries were reached, and in which order.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>

#ifdef LAYER
int layers(void) {
    int (*next)(void) = dlsym(RTLD_NEXT, "layers");
    return LAYER + (next && next != layers ? 10 * next() : 0);
}
#else
static int entries(const char *path) {
    int count = 0;
    DIR *dir = opendir(path);
    while (readdir(dir)) count++;
    closedir(dir);
    return count;
}

int main(void) {
    int (*layers)(void) = dlsym(RTLD_DEFAULT, "layers");
    printf("layers %d\n", layers ? layers() : 0);
    printf("error from the last layer %d\n", dlerror() != NULL);
    printf("cuInit by default %d\n", dlsym(RTLD_DEFAULT, "cuInit") != NULL);
    printf("error after a miss %d\n", dlerror() != NULL);
    printf("cuInit in the program %d\n", dlsym(dlopen(NULL, RTLD_NOW), "cuInit") != NULL);
    printf("threads %d, files %d\n", entries("/proc/self/task"), entries("/proc/self/fd"));
}
#endif
