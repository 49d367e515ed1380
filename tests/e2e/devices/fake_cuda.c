/* A stand-in for libcuda that holds its caller to the driver's rules, and runs kernels that were compiled for the CPU.
 *
 * Its "machine code" is the path of their library. The threads of a block are fibers, which take turns from barrier
 * to barrier, in an order that flips each time. An allocation ends at a page that faults.
 */

#include <assert.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { PAGE = 1 << 16, STACK = 1 << 16, MAX_THREADS = 1024, MAX_ARGUMENTS = 200, MAX_ALLOCATIONS = 1000 };
typedef struct { void (*call)(void **); unsigned threads, pointers, arguments; } Function;
typedef struct Launch { const Function *function; unsigned blocks; long long values[MAX_ARGUMENTS]; struct Launch *next; } Launch;
typedef struct { Launch *first, **end; } Graph;

/* For tests: what is not yet released, what was copied and launched, and which call from now is to fail. */
long held, uploaded, downloaded, graph_launches, calls_to_failure;
struct { unsigned x; } blockIdx, threadIdx;

static int is_started, is_busy, context;
static __thread int depth;
static Graph *capture;
static struct { char *start; size_t bytes; } allocations[MAX_ALLOCATIONS];
static ucontext_t scheduler, fibers[MAX_THREADS];
static const Launch *running;
static unsigned finished;

#define MAY_FAIL if (--calls_to_failure == 0) return 2
#define IN_CONTEXT assert(is_started && depth == 1)

void __syncthreads(void) { swapcontext(&fibers[threadIdx.x], &scheduler); }

static void thread(void) {
    void *arguments[MAX_ARGUMENTS];
    for (int n = 0; n < MAX_ARGUMENTS; n++) arguments[n] = (void *)&running->values[n];
    running->function->call(arguments);
    finished++;
}

static void run_block(unsigned threads) {
    static char stacks[MAX_THREADS][STACK];
    static int flipped;
    for (unsigned n = 0; n < threads; n++) {
        getcontext(&fibers[n]);
        fibers[n].uc_stack = (stack_t){.ss_sp = stacks[n], .ss_size = STACK};
        fibers[n].uc_link = &scheduler;
        makecontext(&fibers[n], thread, 0);
    }
    for (finished = 0; !finished; flipped = !flipped)
        for (unsigned n = 0; n < threads; n++) swapcontext(&scheduler, &fibers[threadIdx.x = flipped ? threads - 1 - n : n]);
    assert(finished == threads && "some threads missed a barrier");
}

static char *allocated(unsigned long long address, size_t bytes) {
    for (int n = 0; n < MAX_ALLOCATIONS; n++)
        if (address && allocations[n].start == (char *)address && bytes <= allocations[n].bytes) return (char *)address;
    abort();
}

int cuInit(unsigned flags) { MAY_FAIL; is_started = !flags; return 0; }
int cuDeviceGet(int *device, int ordinal) { MAY_FAIL; assert(is_started); *device = 7; return ordinal; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 75 ? 8 : which == 76 ? 6 : -1; return 0; }
int cuDevicePrimaryCtxRetain(void **ours, int device) { MAY_FAIL; assert(device == 7); *ours = &context; held++; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { assert(device == 7 && !depth); held--; return 0; }
int cuCtxPushCurrent_v2(void *ours) { MAY_FAIL; assert(ours == &context && !depth++); return 0; }
int cuCtxPopCurrent_v2(void **ours) { assert(depth-- == 1 && !is_busy && !capture); *ours = &context; return 0; }
int cuStreamCreate(void **stream, unsigned flags) { MAY_FAIL; IN_CONTEXT; *stream = malloc(1); held++; return 0; }
int cuStreamSynchronize(void *stream) { IN_CONTEXT; assert(stream && !capture); is_busy = 0; MAY_FAIL; return 0; }
int cuStreamDestroy_v2(void *stream) { IN_CONTEXT; free(stream); held--; return 0; }

int cuMemAlloc_v2(unsigned long long *address, size_t bytes) {
    MAY_FAIL; IN_CONTEXT; assert(bytes && !capture);
    size_t room = (bytes + PAGE - 1) / PAGE * PAGE, slot = 0;
    char *pages = mmap(0, room + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + PAGE, room, PROT_READ | PROT_WRITE);
    memset(pages + PAGE, 0xFF, room);
    while (allocations[slot].start) slot++;
    allocations[slot].start = pages + PAGE + (room - bytes) / 16 * 16;
    allocations[slot].bytes = bytes;
    *address = (unsigned long long)allocations[slot].start;
    held++;
    return 0;
}

int cuMemFree_v2(unsigned long long address) {
    IN_CONTEXT;
    char *start = allocated(address, 0);
    for (int n = 0; n < MAX_ALLOCATIONS; n++)
        if (allocations[n].start == start) allocations[n].start = NULL;
    held--;
    return 0;
}

int cuMemcpyHtoDAsync_v2(unsigned long long to, const void *from, size_t bytes, void *stream) {
    MAY_FAIL; IN_CONTEXT; assert(stream && !capture);
    memcpy(allocated(to, bytes), from, bytes);
    uploaded += bytes, is_busy = 1;
    return 0;
}

int cuMemcpyDtoHAsync_v2(void *to, unsigned long long from, size_t bytes, void *stream) {
    MAY_FAIL; IN_CONTEXT; assert(stream && !capture);
    memcpy(to, allocated(from, bytes), bytes);
    downloaded += bytes, is_busy = 1;
    return 0;
}

int cuModuleLoadData(void **module, const void *path) { MAY_FAIL; IN_CONTEXT; assert((*module = dlopen(path, RTLD_NOW))); held++; return 0; }
int cuModuleUnload(void *module) { IN_CONTEXT; held--; return 0; }
int cuModuleGetFunction(void **function, void *module, const char *name) { MAY_FAIL; IN_CONTEXT; assert(!capture); return !(*function = dlsym(module, name)); }

int cuLaunchKernel(const Function *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned shared_bytes, void *stream, void **arguments, void **extra) {
    MAY_FAIL; IN_CONTEXT;
    assert(capture && stream && x > 0 && x < 1u << 31 && threads == function->threads && threads <= MAX_THREADS);
    assert(y * z * threads_y * threads_z == 1 && !shared_bytes && !extra);
    Launch *launch = *capture->end = calloc(1, sizeof *launch);
    *launch = (Launch){function, x};
    for (unsigned n = 0; n < function->arguments; n++) memcpy(&launch->values[n], arguments[n], n < function->pointers ? 8 : 4);
    for (unsigned n = 0; n < function->pointers; n++) allocated(launch->values[n], 0);
    capture->end = &launch->next;
    return 0;
}

int cuStreamBeginCapture_v2(void *stream, int mode) {
    MAY_FAIL; IN_CONTEXT; assert(stream && !capture);
    capture = calloc(1, sizeof *capture);
    capture->end = &capture->first;
    return 0;
}

int cuStreamEndCapture(void *stream, Graph **graph) {
    Graph *made = capture;
    IN_CONTEXT; assert(made); capture = NULL; MAY_FAIL;
    *graph = made, held++;
    return 0;
}

int cuGraphInstantiateWithFlags(Graph **ready, Graph *graph, unsigned long long flags) { MAY_FAIL; IN_CONTEXT; *ready = graph; held++; return 0; }
int cuGraphDestroy(Graph *graph) { held--; return 0; }
int cuGraphExecDestroy(Graph *ready) { IN_CONTEXT; held--; return 0; }

int cuGraphLaunch(Graph *ready, void *stream) {
    MAY_FAIL; IN_CONTEXT; assert(stream && !capture);
    for (running = ready->first; running; running = running->next)
        for (blockIdx.x = running->blocks; blockIdx.x--;) run_block(running->function->threads);
    graph_launches++, is_busy = 1;
    return 0;
}
