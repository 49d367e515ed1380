/* What one context holds. */

typedef struct Context Context;

/* The body of a parallel loop, as stock TVM generates it. */
typedef struct {
    void *barrier;
    int32_t tasks;
} LoopGroup;
typedef int LoopBody(int task, LoopGroup *group, void *closure);

/* For a step that starts its own tasks. It lies in the first line of the calling thread's scratch space. */
typedef struct Pool {
    _Alignas(8) int (*launch)(LoopBody *body, void *closure, struct Pool *pool);
    _Alignas(8) Context *context;
    _Alignas(8) int64_t threads, scratch_stride;
} Pool;
enum { POOL_OFFSET = 8 };

typedef struct {
    Context *context;
    Thread thread;
    char *scratch;
} Worker;

struct Context {
    /* The tasks of the current step that nobody has taken. Whoever is awake takes one, so a late thread delays nothing. */
    _Alignas(ALIGNMENT) atomic_int waiting;
    atomic_int stopping;
    /* The tasks are parts of this step or, without one, batches of `batch` of a region's tasks, from `first_task`. */
    const Step *step;
    uint32_t first_task, batch;
    int tasks, is_repeated;
    /* While a step runs a loop of its own, the tasks are that loop's. */
    LoopBody *loop;
    void *closure;
    _Alignas(ALIGNMENT) atomic_int finished;
    atomic_int status, sleepers;
    _Alignas(ALIGNMENT) Monitor monitor;
    int threads, has_results;
    int process; /* The one that has the workers. */
    uint64_t seed[2]; /* And the runs since it was set. */
    const Plan *plan;
    const unsigned char *mapped_weights; /* Those that it has to unmap. */
    char *arena;
    /* With dimensions: the sizes that follow, each arena buffer's offset, and how far each region fills the arena. */
    int64_t *sizes, *offsets, *heights;
    int64_t dims[MAX_DIMS];
    State state;
    void **states; /* One for each driver. */
    Worker workers[MAX_THREADS];
    void *buffers[]; /* One for each slot. */
};
