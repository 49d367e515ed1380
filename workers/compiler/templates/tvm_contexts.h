/* A TVM module has no instances, so the library keeps the contexts, and lends one to each call. */

typedef struct Lease {
    struct Lease *next;
    void *context;
    int is_taken;
    unsigned generation; /* That of the thread count which its context has. */
    /* Room for a call, which would be too much for some stacks. */
    void *buffers[INPUT_COUNT + OUTPUT_COUNT + 1];
    TVMFFIAny shapes[OUTPUT_COUNT + 1];
} Lease;

static struct {
    atomic_int process; /* One more than the process that opened the monitor; negative while it does. */
    Monitor monitor;
    Lease *first;
    int threads;
    unsigned generation; /* It counts the calls of set_threads. */
} pool;

/* A forked child has none of the threads that held the monitor or a lease. */
static void enter_pool(void) {
    int own = this_process() + 1;
    for (int seen; (seen = atomic_load(&pool.process)) != own; yield_thread()) {
        if (seen == -own || !atomic_compare_exchange_strong(&pool.process, &seen, -own)) continue;
        open_monitor(&pool.monitor);
        for (Lease *each = pool.first; each; each = each->next) each->is_taken = 0;
        atomic_store(&pool.process, own);
        break;
    }
    enter(&pool.monitor);
}

/* The variables that TVM's own pool reads. */
static int threads_in_environment(void) {
    const char *count = getenv("TVM_NUM_THREADS");
    if (!count) count = getenv("OMP_NUM_THREADS");
    return count ? atoi(count) : 0;
}

#if defined(_WIN32)
/* Windows cannot wait for threads while it unloads a library. */
static void keep_loaded(void) {
    HMODULE module;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN, (const WCHAR *)&pool, &module);
}
#elif USES_DEVICE
/* A destructor would also run as the program ends, when the device's driver may have gone. */
static void keep_loaded(void) {
    Dl_info found;
    if (dladdr(&pool, &found)) dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}
#else
static void keep_loaded(void) {}

/* The threads must stop before their code is unmapped. Only as the program ends can a lease be taken. */
__attribute__((destructor)) static void close_pool(void) {
    enter_pool();
    for (Lease **link = &pool.first, *each; (each = *link);) {
        if (each->is_taken) {
            link = &each->next;
            continue;
        }
        *link = each->next;
        LIBRARY(destroy)(each->context);
        deallocate(each);
    }
    leave(&pool.monitor);
}
#endif

/* It gives a status. With the monitor held, so a fork sees the lease either with a whole context or with none. */
static int renew(Lease *lease) {
    void *old = lease->context;
    int status = 0;
    lease->context = NULL;
    LIBRARY(destroy)(old);
    lease->context = LIBRARY(create_from_file)(pool.generation ? pool.threads : threads_in_environment(), NULL, &status);
    lease->generation = pool.generation;
    if (lease->context) keep_loaded();
    return status;
}

/* NULL if the call has to wait, or memory ran out. */
static Lease *free_lease(void) {
    Lease **link = &pool.first;
    while (*link && (*link)->is_taken) link = &(*link)->next;
    if (*link || (HAS_ONE_CONTEXT && pool.first)) return *link;
    Lease *added = allocate((sizeof(Lease) + ALIGNMENT - 1) & -ALIGNMENT);
    if (added) __builtin_memset(added, 0, sizeof *added);
    __atomic_store_n(link, added, __ATOMIC_RELEASE);
    return added;
}

static int any_is_taken(void) {
    Lease *each = pool.first;
    while (each && !each->is_taken) each = each->next;
    return each != NULL;
}

/* NULL once it has raised an error. Where a further context cannot be made, the call waits for one of the others. */
static Lease *take_lease(void) {
    Lease *lease;
    int status;
    enter_pool();
    for (;; sleep_in(&pool.monitor)) {
        lease = free_lease();
        status = !lease ? CANNOT_CREATE : lease->context && lease->generation == pool.generation ? 0 : renew(lease);
        if (!status || !any_is_taken()) break;
    }
    if (!status) lease->is_taken = 1;
    leave(&pool.monitor);
    if (status == WEIGHTS_MISSING || status == WEIGHTS_MISMATCH) {
        const char *problem = status == WEIGHTS_MISSING ? "cannot be read" : "is cut short, or is another build's";
        raise_error("RuntimeError", "the weights file %s beside the library %s; use the one that came with it", WEIGHTS_FILE, problem);
    } else if (status) {
        raise_error("RuntimeError", "this machine cannot run %s code, or memory ran out", TARGET);
    }
    return status ? NULL : lease;
}

static void return_lease(Lease *lease) {
    enter(&pool.monitor);
    lease->is_taken = 0;
    wake_all(&pool.monitor);
    leave(&pool.monitor);
}

static void use_threads(int threads) {
    enter_pool();
    pool.threads = threads;
    pool.generation++;
    leave(&pool.monitor);
}
