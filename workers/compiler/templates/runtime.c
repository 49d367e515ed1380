/* The C ABI of a bundle: it makes a context, and loops over the steps of a plan.
 * It is compiled once for each target, to assembly, in which each bundle's name then replaces BUNDLE_NAME. */

#define _GNU_SOURCE
#include <stdatomic.h>

#include "plan.h"
#include "system.h"

#include "cpu_check.h"

extern HIDDEN const Plan BUNDLE_NAME_plans[];

/* As in the bundle's header. */
enum { OK = 0, ERROR_OUT_OF_RANGE = 1, ERROR_NULL_POINTER = 2, ERROR_PAST_LIMIT = 4, ERROR_BAD_DIMS = 5 };
enum { ERROR_WEIGHTS_MISSING = 6, ERROR_WEIGHTS_MISMATCH = 7, ERROR_CANNOT_RUN = 8, ERROR_STATE_FULL = 9 };

#include "state.h"
#include "weights_file.h"

#include "context.h"
#include "thread_pool.h"

enum { SMALLEST_PAGE_BYTES = 4096 };

/* In integers, since a shifted address may lie outside its buffer until the kernel adds its own offset. */
static void *shifted(const void *start, const Slot *slot) { return (void *)((uintptr_t)start + (uintptr_t)slot->offset); }

static void place_buffer(Context *context, size_t slot, const void *start) {
    context->buffers[slot] = shifted(start, &context->plan->slots[slot]);
}

/* `buffers` are the step's. */
static void place_locals(const Plan *plan, const Step *step, char *scratch, int64_t *task, void **buffers) {
    for (uint32_t index = 0; plan->local_bytes && index < step[1].first_slot - step->first_slot; index++) {
        const Slot *slot = &plan->slots[step->first_slot + index];
        if (slot->place == TASK) buffers[index] = task;
        if (slot->place == LOCAL) buffers[index] = shifted(scratch + plan->scratch_bytes, slot);
    }
}

static void call(Context *context, const Step *step, void *const *buffers, char *scratch, int task, int tasks) {
    const Plan *plan = context->plan;
    int *status = (int *)scratch;
    *status = 0;
    if (plan->time_step) plan->time_step(step, 0);
    plan->kernels[step->kernel](buffers, scratch, task, tasks);
    if (plan->time_step) plan->time_step(step, 1);
    if (*status) atomic_store(&context->status, *status);
}

/* Where the steps of a region's task start and end. */
static const uint32_t *steps_of_task(const Context *context, int64_t number) {
    return context->plan->first_steps + context->first_task + (context->is_repeated ? 0 : number);
}

static void run_task(Context *context, int task, char *scratch) {
    const Plan *plan = context->plan;
    if (context->loop) {
        LoopGroup group = {NULL, context->tasks};
        if (context->loop(task, &group, context->closure)) atomic_store(&context->status, ERROR_OUT_OF_RANGE);
        return;
    }
    if (context->step) {
        call(context, context->step, context->buffers + context->step->first_slot, scratch, task, context->tasks);
        return;
    }
    for (int64_t number = task * context->batch; number < (task + 1) * context->batch; number++) {
        const uint32_t *ends = steps_of_task(context, number);
        for (const Step *step = plan->steps + ends[0]; step < plan->steps + ends[1]; step++) {
            void **buffers = context->buffers + step->first_slot;
            if (context->is_repeated) {
                /* Other threads run the same step, so each has a copy, after its local buffers. */
                uint32_t count = step[1].first_slot - step->first_slot;
                void **own = (void **)(scratch + plan->scratch_bytes + plan->local_bytes) - count;
                for (uint32_t index = 0; index < count; index++) own[index] = buffers[index];
                buffers = own;
            }
            place_locals(plan, step, scratch, &number, buffers);
            call(context, step, buffers, scratch, 0, 1);
        }
    }
}

/* Each thread takes as many whole tasks. Those left over run in turn, with each step shared among the threads. */
static void run_region(Context *context, size_t region) {
    const Plan *plan = context->plan;
    int32_t repeats = plan->sizing ? plan->sizing->repeats[region] : -1;
    context->first_task = plan->first_tasks[region];
    context->is_repeated = repeats >= 0;
    uint32_t count = repeats >= 0 ? context->sizes[repeats] : plan->first_tasks[region + 1] - context->first_task;
    uint32_t threads = context->threads;
    context->batch = count > 1 ? count / threads : 0;
    if (context->batch) run_tasks(context, NULL, threads);
    char *scratch = context->workers[0].scratch;
    for (int64_t number = context->batch * threads; number < count; number++) {
        const uint32_t *ends = steps_of_task(context, number);
        for (const Step *step = plan->steps + ends[0]; step < plan->steps + ends[1]; step++) {
            place_locals(plan, step, scratch, &number, context->buffers + step->first_slot);
            int64_t worthwhile = step->max_tasks < 0 ? context->sizes[~step->max_tasks] : step->max_tasks;
            run_tasks(context, step, minimum(threads, worthwhile));
        }
    }
}

/* It gives the number of regions to skip. */
static ptrdiff_t follow(Context *context, const Instruction *instruction) {
    void *const *buffers = context->buffers + instruction->first_slot;
    int64_t operand = instruction->measure ? instruction->measure(buffers) : instruction->operand;
    switch (instruction->action) {
    case JUMP:
        return operand;
    case JUMP_UNLESS:
        return *(const uint8_t *)buffers[0] ? 0 : operand;
    case FAIL_FROM:
        if (*(const int64_t *)buffers[0] >= operand) atomic_store(&context->status, ERROR_PAST_LIMIT);
        return 0;
    default:;
        int64_t row = instruction->action == COPY_ROW ? *(const int64_t *)buffers[2] : 0;
        __builtin_memcpy((char *)buffers[1] + row * operand, buffers[0], operand);
        return 0;
    }
}

static int open_drivers(Context *context) {
    const Plan *plan = context->plan;
    for (uint32_t index = 0; index < plan->driver_count; index++) {
        const Driver *driver = &plan->drivers[index];
        if (!(context->states[index] = driver->open(context->buffers + driver->first_slot))) return 0;
    }
    for (size_t index = 0; index < plan->slot_count; index++)
        if (plan->slots[index].place == DRIVER) context->buffers[index] = context->states[plan->slots[index].number];
    return 1;
}

/* A prefetch maps no page, and on an unmapped one it walks the page tables each time: a first run would take several times as long. */
static void map_prefetched_weights(const Plan *plan, const volatile unsigned char *weights) {
    for (const Span *span = plan->prefetched; span < plan->prefetched + plan->prefetched_count; span++)
        for (size_t at = 0; at < span->bytes; at += SMALLEST_PAGE_BYTES) (void)weights[span->at + at];
}

static void release(Context *context) {
    const Plan *plan = context->plan;
    for (uint32_t index = 0; index < plan->driver_count && context->states[index]; index++)
        plan->drivers[index].close(context->states[index]);
    if (context->mapped_weights) unmap_weights(plan->weights_file, context->mapped_weights);
    deallocate(context);
}

/* The richest that this CPU runs. OPFORGE_VARIANT may name the one to start from. */
static const Plan *choose_plan(void) {
    const Plan *plan = BUNDLE_NAME_plans;
#ifdef __linux__
    const char *asked = getenv("OPFORGE_VARIANT");
    for (const Plan *each = plan; asked && each->target; each++)
        if (!__builtin_strcmp(each->target, asked)) plan = each;
#endif
    while (plan->target && !cpu_has(plan->needs)) plan++;
    return plan->target ? plan : NULL;
}

static char *in_arena(const Context *context, size_t at) {
    return context->arena + (context->plan->sizing ? (size_t)context->offsets[at] : at);
}

/* The buffers keep the order that they have at their largest, and each drops onto those that are alive with it. */
static void lay_out_arena(Context *context) {
    const Plan *plan = context->plan;
    const Sizing *sizing = plan->sizing;
    if (sizing) __builtin_memset(context->heights, 0, (plan->region_count + 1) * sizeof(int64_t));
    for (uint32_t index = 0; sizing && index < sizing->buffer_count; index++) {
        const ArenaBuffer *buffer = &sizing->buffers[index];
        int64_t offset = 0;
        for (uint32_t at = buffer->first; at <= buffer->last; at++) offset = maximum(offset, context->heights[at]);
        context->offsets[index] = offset;
        offset += (context->sizes[buffer->size] + ALIGNMENT - 1) & -(int64_t)ALIGNMENT;
        for (uint32_t at = buffer->first; at <= buffer->last; at++) context->heights[at] = offset;
    }
    for (size_t index = 0; index < plan->slot_count; index++)
        if (plan->slots[index].place == ARENA) place_buffer(context, index, in_arena(context, plan->slots[index].number));
}

static void resize(Context *context) {
    if (context->plan->sizing) context->plan->sizing->compute(context->dims, context->sizes);
    lay_out_arena(context);
}

int BUNDLE_NAME_set_dims(void *handle, const int64_t *dims) {
    Context *context = handle;
    if (!context) return ERROR_NULL_POINTER;
    const Sizing *sizing = context->plan->sizing;
    if (sizing) {
        if (!dims && sizing->given_count) return ERROR_NULL_POINTER;
        if (!sizing->accepts(dims)) return ERROR_BAD_DIMS;
        for (uint32_t index = 0; index < sizing->given_count; index++) context->dims[index] = dims[index];
        resize(context);
    }
    context->has_results = 0;
    return OK;
}

void BUNDLE_NAME_reset(void *handle) {
    Context *context = handle;
    if (!context || !context->plan->kept_count) return;
    const Sizing *sizing = context->plan->sizing;
    for (uint32_t index = 0; sizing && index < sizing->length_count; index++) context->dims[sizing->given_count + index] = 0;
    context->state.has_run = context->has_results = 0;
    resize(context);
}

static Context *new_context(const Plan *plan, int threads, const unsigned char *weights) {
    if (threads <= 0) threads = plan->max_tasks > 1 ? available_cores() : 1;
    if ((uint32_t)threads > plan->max_tasks) threads = plan->max_tasks;
    if (threads > MAX_THREADS) threads = MAX_THREADS;

    size_t pointers = plan->slot_count + plan->driver_count;
    const Sizing *sizing = plan->sizing;
    size_t numbers = sizing ? sizing->size_count + sizing->buffer_count + plan->region_count + 1 : 0;
    size_t tables = (sizeof(Context) + pointers * sizeof(void *) + ALIGNMENT - 1) & -ALIGNMENT;
    size_t head = (tables + numbers * sizeof(int64_t) + ALIGNMENT - 1) & -ALIGNMENT;
    uint64_t bytes = (uint64_t)head + plan->state_bytes + plan->arena_bytes + (uint64_t)threads * (plan->scratch_bytes + plan->local_bytes);
    Context *context = bytes <= PTRDIFF_MAX ? allocate(bytes) : NULL;
    if (!context) return NULL;
    __builtin_memset(context, 0, head);
    context->plan = plan;
    context->state.memory = (char *)context + head;
    context->state.weights = weights;
    context->arena = context->state.memory + plan->state_bytes;
    context->states = context->buffers + plan->slot_count;
    if (sizing) {
        context->sizes = (int64_t *)((char *)context + tables);
        context->offsets = context->sizes + sizing->size_count;
        context->heights = context->offsets + sizing->buffer_count;
        __builtin_memcpy(context->dims, sizing->at_start, (sizing->given_count + sizing->length_count) * sizeof(int64_t));
    }
    resize(context);
    for (size_t index = 0; index < plan->slot_count; index++) {
        if (plan->slots[index].place == DIMS) place_buffer(context, index, context->sizes);
        if (plan->slots[index].place == WEIGHTS) place_buffer(context, index, weights);
        if (plan->slots[index].place == SEED) place_buffer(context, index, context->seed);
    }
    if (!open_drivers(context)) {
        release(context);
        return NULL;
    }
    map_prefetched_weights(plan, weights);
    start_workers(context, threads);
    return context;
}

static void *reported(Context *context, int status, int *error) {
    if (error) *error = status == OK && !context ? ERROR_CANNOT_RUN : status;
    return context;
}

void *BUNDLE_NAME_create_from_file(int threads, const char *path, int *error) {
    const Plan *plan = choose_plan();
    if (!plan) return reported(NULL, ERROR_CANNOT_RUN, error);
    if (!plan->weights_file) return reported(new_context(plan, threads, plan->weights), OK, error);
    const unsigned char *weights = NULL;
    int status = map_weights(plan->weights_file, path, &weights);
    if (status != OK) return reported(NULL, status, error);
    Context *context = new_context(plan, threads, weights);
    if (context)
        context->mapped_weights = weights;
    else
        unmap_weights(plan->weights_file, weights);
    return reported(context, OK, error);
}

void *BUNDLE_NAME_create_from_memory(int threads, const void *weights, size_t bytes, int *error) {
    const Plan *plan = choose_plan();
    if (!plan) return reported(NULL, ERROR_CANNOT_RUN, error);
    if (!plan->weights_file) return reported(new_context(plan, threads, plan->weights), OK, error);
    if (!weights) return reported(NULL, ERROR_WEIGHTS_MISSING, error);
    if ((uintptr_t)weights % ALIGNMENT || !are_own_weights(plan->weights_file, weights, bytes))
        return reported(NULL, ERROR_WEIGHTS_MISMATCH, error);
    return reported(new_context(plan, threads, weights), OK, error);
}

void *BUNDLE_NAME_create(int threads) { return BUNDLE_NAME_create_from_file(threads, NULL, NULL); }

/* A kernel may read a value that it discards, even of an empty tensor. So the arena stands in for such a buffer. */
static int is_empty(const Context *context, const Slot *port) {
    const Sizing *sizing = context->plan->sizing;
    int32_t size = sizing ? (port->place == INPUT ? sizing->input_sizes : sizing->output_sizes)[port->number] : -1;
    return size >= 0 && !context->sizes[size];
}

static int place_ports(Context *context, const void *const *inputs, void *const *outputs) {
    const Plan *plan = context->plan;
    for (size_t index = 0; index < plan->slot_count; index++) {
        const Slot *slot = &plan->slots[index];
        if (slot->place != INPUT && slot->place != OUTPUT) continue;
        int is_output = slot->place == OUTPUT;
        size_t count = is_output ? plan->output_count : plan->input_count;
        void *const *given = is_output ? outputs : (void *const *)inputs;
        void *start = slot->number >= count     ? kept_buffer(plan, &context->state, slot->number - count, is_output)
                      : is_empty(context, slot) ? context->arena
                      : given                   ? given[slot->number]
                                                : NULL;
        if (!start) return ERROR_NULL_POINTER;
        place_buffer(context, index, start);
    }
    return OK;
}

int BUNDLE_NAME_run(void *handle, const void *const *inputs, void *const *outputs) {
    Context *context = handle;
    if (!context) return ERROR_NULL_POINTER;
    const Plan *plan = context->plan;
    const Sizing *sizing = plan->sizing;
    context->has_results = 0;
    /* The last run has changed the lengths. */
    if (sizing && sizing->length_count) resize(context);
    int status = begin_with_state(plan, &context->state, context->dims, context->sizes);
    if (status == OK && sizing && !sizing->fits(context->dims)) status = ERROR_BAD_DIMS;
    if (status == OK) status = place_ports(context, inputs, outputs);
    if (status != OK) return status;
    if (context->threads > 1 && !has_workers(context)) start_workers(context, context->threads);
    atomic_store_explicit(&context->status, 0, memory_order_relaxed);
    for (size_t index = 0; index < plan->region_count && status == OK; index++) {
        if (plan->instructions && plan->instructions[index].action != RUN_REGION)
            index += follow(context, &plan->instructions[index]);
        else
            run_region(context, index);
        status = atomic_load(&context->status);
    }
    context->has_results = status == OK;
    if (status == OK) keep_state(plan, &context->state, context->dims, context->sizes);
    context->seed[1]++;
    return status;
}

void BUNDLE_NAME_set_seed(void *handle, uint64_t seed) {
    Context *context = handle;
    if (!context) return;
    context->seed[0] = seed;
    context->seed[1] = 0;
}

const int64_t *BUNDLE_NAME_output_shape(void *handle, int index) {
    const Context *context = handle;
    const Plan *plan = context ? context->plan : BUNDLE_NAME_plans;
    if ((uint32_t)index >= plan->output_count) return NULL;
    const Shape *shape = &plan->output_shapes[index];
    if (context && context->has_results && shape->real >= 0) return (const int64_t *)in_arena(context, shape->real);
    return context && shape->first_size >= 0 ? context->sizes + shape->first_size : shape->largest;
}

void BUNDLE_NAME_destroy(void *handle) {
    Context *context = handle;
    if (!context) return;
    if (has_workers(context)) {
        atomic_store(&context->stopping, 1);
        wake_workers(context);
        for (int index = 1; index < context->threads; index++) join_thread(context->workers[index].thread);
        close_monitor(&context->monitor);
    }
    release(context);
}
