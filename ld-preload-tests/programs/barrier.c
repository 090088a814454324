// Imitates how NCCL starts: a library that was loaded with dlopen calls the driver from a new thread, inside
// pthread_once, and then waits for its peers. A shim that deadlocks there would stop all four processes.
//
// Usage: barrier CARD FILE HELPER. The processes meet by appending to FILE. HELPER is this file built as a library.
#include "driver.h"

static int card;

// Creates and releases a block in the host's memory, and prints the status of each call.
static void use_driver(void) {
    struct {
        int pinned, handle_types, where, node;
        u64 rest[2];
    } on_host = {1, 0, 3, card};

    void *context, *block = NULL;
    printf("%d", CU(cuInit, 2000, 0));
    printf(" %d", CU(cuDevicePrimaryCtxRetain, 7000, &context, card));
    printf(" %d", CU(cuMemCreate, 10020, &block, 2ul << 30, &on_host, 0ul));
    printf(" %d\n", CU(cuMemRelease, 10020, block));
}

static void *work(void *path) {
    static pthread_once_t control = PTHREAD_ONCE_INIT;
    pthread_once(&control, use_driver);
    FILE *arrivals = fopen(path, "a");
    fputc('.', arrivals);
    while (fflush(arrivals), fseek(arrivals, 0, SEEK_END), ftell(arrivals) < 4) usleep(1000);
    return NULL;
}

int helper(char **arguments) {
    pthread_t thread;
    route = "resolver", card = atoi(arguments[1]);
    alarm(60);
    return pthread_create(&thread, NULL, work, arguments[2]) ?: pthread_join(thread, NULL);
}

int main(int count, char **arguments) {
    return ((Function)dlsym(dlopen(arguments[3], RTLD_NOW | RTLD_LOCAL), "helper"))(arguments);
}
