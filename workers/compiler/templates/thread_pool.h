/* A context's threads, which share the tasks of one step at a time. */

/* Some hundred microseconds: longer than the gaps between steps, and short enough not to hog a core after a run. */
enum { SPINS_BEFORE_SLEEP = 1 << 14, SPINS_BEFORE_YIELD = 1 << 10 };

static void run_task(Context *context, int task, char *scratch);

static void relax(unsigned spins) {
    if (spins % SPINS_BEFORE_YIELD == 0) yield_thread();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#elif defined(__arm__)
    __asm__ volatile("yield");
#endif
}

static int take_task(Context *context, char *scratch) {
    int task = atomic_load(&context->waiting);
    while (task > 0) {
        if (atomic_compare_exchange_weak(&context->waiting, &task, task - 1)) {
            run_task(context, task, scratch);
            atomic_fetch_add(&context->finished, 1);
            return 1;
        }
    }
    return 0;
}

static void work(void *argument) {
    Worker *worker = argument;
    Context *context = worker->context;
    for (unsigned spins = 0; !atomic_load(&context->stopping);) {
        if (take_task(context, worker->scratch)) {
            spins = 0;
        } else if (++spins < SPINS_BEFORE_SLEEP) {
            relax(spins);
        } else {
            enter(&context->monitor);
            atomic_fetch_add(&context->sleepers, 1);
            if (!atomic_load(&context->waiting) && !atomic_load(&context->stopping)) sleep_in(&context->monitor);
            atomic_fetch_sub(&context->sleepers, 1);
            leave(&context->monitor);
            spins = 0;
        }
    }
}

static void wake_workers(Context *context) {
    enter(&context->monitor);
    wake_all(&context->monitor);
    leave(&context->monitor);
}

static void run_tasks(Context *context, const Step *step, int tasks) {
    char *scratch = context->workers[0].scratch;
    context->step = step;
    context->tasks = tasks;
    if (tasks == 1) {
        run_task(context, 0, scratch);
        return;
    }
    atomic_store(&context->finished, 1);
    atomic_store(&context->waiting, tasks - 1);
    if (atomic_load(&context->sleepers)) wake_workers(context);
    run_task(context, 0, scratch);
    while (take_task(context, scratch)) {}
    for (unsigned spins = 1; atomic_load(&context->finished) < tasks; spins++) relax(spins);
}

static int launch(LoopBody *body, void *closure, Pool *pool) {
    Context *context = pool->context;
    context->loop = body;
    context->closure = closure;
    run_tasks(context, context->step, context->threads);
    context->loop = NULL;
    return atomic_load(&context->status);
}

/* With fewer threads than asked for the results are the same, so a thread that cannot start is no error. */
static void start_workers(Context *context, int threads) {
    const Plan *plan = context->plan;
    /* After a fork, these are as the parent's threads left them, perhaps in the middle of a run. */
    context->waiting = context->sleepers = 0;
    open_monitor(&context->monitor);
    context->process = this_process();
    int index = 0;
    for (; index < threads; index++) {
        Worker *worker = &context->workers[index];
        worker->context = context;
        worker->scratch = context->arena + plan->arena_bytes + index * (plan->scratch_bytes + plan->local_bytes);
        if (index > 0 && !start_thread(&worker->thread, worker)) break;
    }
    /* Only now, so that a fork in the meantime leaves its child the whole count. */
    context->threads = index;
    context->loop = NULL;
    *(Pool *)(context->workers[0].scratch + POOL_OFFSET) = (Pool){launch, context, index, plan->scratch_bytes + plan->local_bytes};
}

/* A child has only the thread that forked. */
static int has_workers(const Context *context) { return context->process == this_process(); }
