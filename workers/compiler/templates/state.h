/* What a context keeps from run to run. A run that fails changes none of it. */

enum { MAX_DIMS = 32 };

typedef struct {
    char *memory;
    const unsigned char *weights;
    int has_run, side;
    int64_t dims[MAX_DIMS]; /* Those of the last run. */
} State;

static char *kept_buffer(const Plan *plan, const State *state, size_t number, int is_output) {
    return state->memory + plan->kept[number].buffers[state->side ^ is_output];
}

/* Only the first run after a reset knows the sizes, so that one fills in the initial values. */
static int begin_with_state(const Plan *plan, State *state, const int64_t *dims, const int64_t *sizes) {
    const Sizing *sizing = plan->sizing;
    for (uint32_t index = 0; sizing && state->has_run && index < sizing->given_count; index++)
        if (plan->state_dims >> index & 1 && dims[index] != state->dims[index]) return ERROR_BAD_DIMS;
    for (uint32_t index = 0; sizing && index < sizing->length_count; index++)
        if (sizes[sizing->next_lengths + index] > sizing->capacities[index]) return ERROR_STATE_FULL;
    for (uint32_t index = 0; !state->has_run && index < plan->kept_count; index++) {
        const Kept *kept = &plan->kept[index];
        size_t bytes = kept->bytes < 0 ? sizes[~kept->bytes] : kept->bytes;
        if (kept->initial < 0)
            __builtin_memset(kept_buffer(plan, state, index, 0), 0, bytes);
        else
            __builtin_memcpy(kept_buffer(plan, state, index, 0), state->weights + kept->initial, bytes);
    }
    return OK;
}

static void keep_state(const Plan *plan, State *state, int64_t *dims, const int64_t *sizes) {
    const Sizing *sizing = plan->sizing;
    for (uint32_t index = 0; sizing && index < sizing->given_count; index++) state->dims[index] = dims[index];
    for (uint32_t index = 0; sizing && index < sizing->length_count; index++)
        dims[sizing->given_count + index] = sizes[sizing->next_lengths + index];
    state->has_run = 1;
    state->side ^= 1;
}
