/* Memory and threads, as each system gives them. */

enum { ALIGNMENT = 64 };

static void work(void *worker);

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#define NOUSER
#include <windows.h>

enum { MAX_THREADS = 256 };
typedef HANDLE Thread;
typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE wake;
} Monitor;

/* Not from the C library, so that the static library suits a program with any of them. */
static void *allocate(size_t bytes) { return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
static void deallocate(void *block) { VirtualFree(block, 0, MEM_RELEASE); }

static int available_cores(void) {
    DWORD_PTR ours, all;
    return GetProcessAffinityMask(GetCurrentProcess(), &ours, &all) && ours ? __builtin_popcountll(ours) : 1;
}

/* Windows has no fork. */
static int this_process(void) { return 0; }

static DWORD WINAPI thread_main(void *worker) { return work(worker), 0; }
static int start_thread(Thread *thread, void *worker) { return !!(*thread = CreateThread(NULL, 0, thread_main, worker, 0, NULL)); }
static void join_thread(Thread thread) { WaitForSingleObject(thread, INFINITE), CloseHandle(thread); }
static void yield_thread(void) { SwitchToThread(); }

static void open_monitor(Monitor *monitor) { *monitor = (Monitor){SRWLOCK_INIT, CONDITION_VARIABLE_INIT}; }
static void close_monitor(Monitor *monitor) {}
static void enter(Monitor *monitor) { AcquireSRWLockExclusive(&monitor->lock); }
static void leave(Monitor *monitor) { ReleaseSRWLockExclusive(&monitor->lock); }
static void sleep_in(Monitor *monitor) { SleepConditionVariableSRW(&monitor->wake, &monitor->lock, INFINITE, 0); }
static void wake_all(Monitor *monitor) { WakeAllConditionVariable(&monitor->wake); }

#else
#include <stdlib.h>

static void *allocate(size_t bytes) { return aligned_alloc(ALIGNMENT, bytes); }
static void deallocate(void *block) { free(block); }

#if defined(__wasm__)
/* Threads would need shared memory, which a browser gives only to isolated pages. */
enum { MAX_THREADS = 1 };
typedef char Thread, Monitor;

static int available_cores(void) { return 1; }
static int this_process(void) { return 0; }
static int start_thread(Thread *thread, void *worker) { return 0; }
static void join_thread(Thread thread) {}
static void yield_thread(void) {}

static void open_monitor(Monitor *monitor) {}
static void close_monitor(Monitor *monitor) {}
static void enter(Monitor *monitor) {}
static void leave(Monitor *monitor) {}
static void sleep_in(Monitor *monitor) {}
static void wake_all(Monitor *monitor) {}

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

enum { MAX_THREADS = 256 };
typedef pthread_t Thread;
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t wake;
} Monitor;

#if defined(__APPLE__)
#include <sys/sysctl.h>

/* Threads get equal shares, so an efficiency core would hold up every step. */
static int available_cores(void) {
    int cores;
    size_t size = sizeof cores;
    int failed = sysctlbyname("hw.perflevel0.logicalcpu", &cores, &size, NULL, 0) &&
                 sysctlbyname("hw.logicalcpu", &cores, &size, NULL, 0);
    return failed ? 1 : cores;
}
#else
#include "cgroups.h"

static int available_cores(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? within_cgroups(CPU_COUNT(&cores)) : 1;
}
#endif

/* This tells of a fork. A handler from pthread_atfork would outlive a library that is unloaded. */
static int this_process(void) { return getpid(); }

static void *thread_main(void *worker) { return work(worker), NULL; }

static int start_thread(Thread *thread, void *worker) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous); /* The program's signals stay with its own threads. */
    int error = pthread_create(thread, NULL, thread_main, worker);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return !error;
}

static void join_thread(Thread thread) { pthread_join(thread, NULL); }
static void yield_thread(void) { sched_yield(); }

static void open_monitor(Monitor *monitor) { pthread_mutex_init(&monitor->lock, NULL), pthread_cond_init(&monitor->wake, NULL); }
static void close_monitor(Monitor *monitor) { pthread_cond_destroy(&monitor->wake), pthread_mutex_destroy(&monitor->lock); }
static void enter(Monitor *monitor) { pthread_mutex_lock(&monitor->lock); }
static void leave(Monitor *monitor) { pthread_mutex_unlock(&monitor->lock); }
static void sleep_in(Monitor *monitor) { pthread_cond_wait(&monitor->wake, &monitor->lock); }
static void wake_all(Monitor *monitor) { pthread_cond_broadcast(&monitor->wake); }
#endif
#endif
