// A library to preload. Each SIGWINCH sets the process's wall clock back by an hour, and leaves the machine's alone.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <time.h>

static _Atomic long seconds_behind;

static void step_back(int signal) { seconds_behind += 3600; }

__attribute__((constructor)) static void listen(void) { signal(SIGWINCH, step_back); }

int clock_gettime(clockid_t clock, struct timespec *time) {
    static int (*next)(clockid_t, struct timespec *);
    if (!next) next = dlsym(RTLD_NEXT, "clock_gettime");
    int status = next(clock, time);
    if (clock == CLOCK_REALTIME) time->tv_sec -= seconds_behind;
    return status;
}
