/* What the runtime knows of a model. It needs no C library, so a plan compiles in milliseconds. */

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define HIDDEN /* A DLL exports only what it lists. */
#else
#define HIDDEN __attribute__((visibility("hidden")))
#endif

typedef int Kernel(void *const *buffers, void *scratch, int64_t task, int64_t tasks);

typedef struct {
    uint32_t kernel; /* Its number. A pointer in each step would take a relocation of twice the step's size. */
    uint32_t first_slot;
    int32_t max_tasks; /* If it is negative, its complement is the number of that size. */
} Step;

/* As opforge.graph.Instruction describes them. */
typedef struct {
    enum { RUN_REGION, JUMP, JUMP_UNLESS, FAIL_FROM, COPY, COPY_ROW } action;
    uint32_t first_slot;
    int64_t operand;
    int64_t (*measure)(void *const *buffers); /* It gives a symbolic operand. */
} Instruction;

typedef void *Open(void *const *constants);
typedef void Close(void *state);

typedef struct {
    Open *open;
    Close *close;
    uint32_t first_slot;
} Driver;

enum { INPUT, OUTPUT, ARENA, LOCAL, WEIGHTS, DRIVER, SEED, DIMS, TASK };

/* One argument of a step. It takes one word, since a tiled network has thousands. */
typedef struct {
    uint64_t place : 4;
    uint64_t number : 21; /* Of an input, output or driver. With dimensions, also of a buffer in the arena. */
    int64_t offset : 39; /* In bytes, from the start of that, or else of the place. */
} Slot;

typedef struct {
    const int64_t *largest;
    int64_t real; /* Where in the arena a run leaves the real shape, or -1 if the data does not change it. */
    int64_t first_size; /* Where its sizes start among the context's, or -1 if the dimensions do not change them. */
} Shape;

/* The number of the size that counts its bytes, and the regions that it lives through. */
typedef struct {
    uint32_t size, first, last;
} ArenaBuffer;

/* What a library with dimensions has. The caller gives the first ones, and the others are the lengths of its state. */
typedef struct {
    /* What set_dims checks, and what is left for a run. */
    int (*accepts)(const int64_t *dims), (*fits)(const int64_t *dims);
    void (*compute)(const int64_t *dims, int64_t *sizes);
    const int64_t *at_start, *capacities;
    uint32_t given_count, length_count;
    uint32_t next_lengths; /* Where among the sizes those after a run start. */
    uint32_t size_count, buffer_count;
    const ArenaBuffer *buffers; /* The lowest first. */
    const int32_t *repeats; /* For each region, the number of the size that counts the runs of its one task, or -1. */
    const int32_t *input_sizes, *output_sizes; /* The number of the size of each that may be empty, or -1. */
} Sizing;

static inline int64_t floor_divide(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
static inline int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t maximum(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int64_t scaled(int64_t size, float factor) {
    float product = (float)size * factor;
    return (int64_t)product - ((float)(int64_t)product > product);
}

typedef struct {
    size_t at, bytes;
} Span;

/* One tensor of the state. It is an input and an output, after those of the caller. */
typedef struct {
    size_t buffers[2]; /* A run reads one and writes the other. They are the same if it grows in place. */
    int64_t initial; /* Its place among the weights, or -1 for zeros. */
    int64_t bytes; /* If it is negative, its complement is the number of that size. */
} Kept;

/* Of weights that are not in the library. `stamp` is the file's last bytes. */
typedef struct {
    const char *name;
    size_t bytes;
    char stamp[64];
} WeightsFile;

enum {
    NEEDS_AVX2 = 1 << 0,
    NEEDS_AVX_VNNI = 1 << 1,
    NEEDS_AVX512F = 1 << 2,
    NEEDS_AVX512_VNNI = 1 << 3,
    NEEDS_AVX512_BF16 = 1 << 4,
    NEEDS_AMX_TILE = 1 << 5,
    NEEDS_NEON = 1 << 6,
    NEEDS_ASIMDDP = 1 << 7,
    NEEDS_I8MM = 1 << 8,
    NEEDS_V = 1 << 9,
};

/* A library has one for each CPU that it has code for, the richest first, and then one with no target. */
typedef struct {
    const char *target;
    unsigned needs;
    size_t arena_bytes, scratch_bytes, local_bytes, state_bytes;
    uint32_t region_count, slot_count, driver_count, input_count, output_count, kept_count, prefetched_count, max_tasks;
    uint32_t state_dims; /* A bit for each dimension that the state's shapes have. */
    const Kept *kept;
    /* Where each parallel region's tasks and each task's steps start, and where the last ones end. */
    const uint32_t *first_tasks, *first_steps;
    Kernel *const *kernels;
    const Step *steps;
    const Instruction *instructions; /* One for each region, or NULL without branches and loops. */
    const Slot *slots;
    const Driver *drivers;
    const Shape *output_shapes;
    const Sizing *sizing; /* NULL without dimensions. */
    const unsigned char *weights;
    const WeightsFile *weights_file; /* One of the two is NULL. */
    const Span *prefetched; /* The weights that kernels fetch ahead. */
    /* Only a profile's library has this. */
    void (*time_step)(const Step *step, int has_ended);
} Plan;
