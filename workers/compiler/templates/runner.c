/* Runs a bundle for the worker, under an emulator: runner LIBRARY NAME THREADS. Every number is an int64.
 *
 * It writes 0 once it has a context. It reads the counts of inputs, outputs and dimensions, and each output's rank.
 * Then each order is a -1 for a reset; a 0 and the dimensions to set; or the size of a block, each buffer's offset in
 * it, and the block, which it writes back after a run with the seed 0. It answers the last two with the status and the outputs' shapes.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static void fail(const char *why) {
    fputs(why, stderr);
    exit(1);
}

static int64_t read_number(void) {
    int64_t number;
    if (!fread(&number, sizeof number, 1, stdin)) exit(1);
    return number;
}

static void write_number(int64_t number) { fwrite(&number, sizeof number, 1, stdout); }

static void *function(void *library, const char *name, const char *suffix) {
    char symbol[256], *end = symbol;
    while (*name) *end++ = *name++;
    while ((*end++ = *suffix++)) {}
    void *found = dlsym(library, symbol);
    if (!found) fail(dlerror());
    return found;
}

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    if (!library) fail(dlerror());
    void *(*create)(int) = function(library, arguments[2], "_create");
    int (*run)(void *, void *const *, void *const *) = function(library, arguments[2], "_run");
    const int64_t *(*output_shape)(void *, int) = function(library, arguments[2], "_output_shape");
    int (*set_dims)(void *, const int64_t *) = function(library, arguments[2], "_set_dims");
    void (*set_seed)(void *, uint64_t) = function(library, arguments[2], "_set_seed");
    void (*reset)(void *) = function(library, arguments[2], "_reset");
    void (*destroy)(void *) = function(library, arguments[2], "_destroy");
    void *context = create(atoi(arguments[3]));
    if (!context) fail("its CPU lacks the target's instructions, memory ran out, or its weights did not load");
    write_number(0);
    fflush(stdout);

    size_t inputs = read_number(), outputs = read_number(), dim_count = read_number();
    void **buffers = malloc((inputs + outputs) * sizeof *buffers);
    size_t *ranks = malloc(outputs * sizeof *ranks);
    int64_t *dims = malloc((dim_count + 1) * sizeof *dims), bytes;
    if (!buffers || !ranks || !dims) fail("memory ran out");
    for (size_t index = 0; index < outputs; index++) ranks[index] = read_number();
    while (fread(&bytes, sizeof bytes, 1, stdin)) {
        if (bytes < 0) {
            reset(context);
            continue;
        }
        if (bytes) {
            char *room = malloc(bytes + 64), *block = room + -(uintptr_t)room % 64;
            if (!room) fail("memory ran out");
            for (size_t index = 0; index < inputs + outputs; index++) buffers[index] = block + read_number();
            if (!fread(block, bytes, 1, stdin)) exit(1);
            set_seed(context, 0);
            int status = run(context, buffers, buffers + inputs);
            fwrite(block, bytes, 1, stdout);
            write_number(status);
            free(room);
        } else {
            for (size_t index = 0; index < dim_count; index++) dims[index] = read_number();
            write_number(set_dims(context, dims));
        }
        for (size_t index = 0; index < outputs; index++) fwrite(output_shape(context, index), sizeof(int64_t), ranks[index], stdout);
        fflush(stdout);
    }
    destroy(context);
    return 0;
}
