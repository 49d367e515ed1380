/* Runs a bundle for the worker, under an emulator: runner LIBRARY NAME THREADS. Every number is an int64.
 *
 * It writes 0 once it has a context. It reads the counts of inputs and outputs, the size of a block that holds them,
 * each one's offset, and each output's rank. Then, for each block that it reads, it writes the status of a run with
 * the seed 0, the block, and the outputs' shapes.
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
    void (*set_seed)(void *, uint64_t) = function(library, arguments[2], "_set_seed");
    void (*destroy)(void *) = function(library, arguments[2], "_destroy");
    void *context = create(atoi(arguments[3]));
    if (!context) fail("its CPU lacks the target's instructions, or memory ran out");
    write_number(0);
    fflush(stdout);

    size_t inputs = read_number(), outputs = read_number(), bytes = read_number();
    char *block = malloc(bytes + 64);
    void **buffers = malloc((inputs + outputs) * sizeof *buffers);
    size_t *ranks = malloc(outputs * sizeof *ranks);
    if (!block || !buffers || !ranks) fail("memory ran out");
    block += -(uintptr_t)block % 64;
    for (size_t index = 0; index < inputs + outputs; index++) buffers[index] = block + read_number();
    for (size_t index = 0; index < outputs; index++) ranks[index] = read_number();

    while (fread(block, bytes, 1, stdin)) {
        set_seed(context, 0);
        write_number(run(context, buffers, buffers + inputs));
        fwrite(block, bytes, 1, stdout);
        for (size_t index = 0; index < outputs; index++) fwrite(output_shape(context, index), sizeof(int64_t), ranks[index], stdout);
        fflush(stdout);
    }
    destroy(context);
    return 0;
}
