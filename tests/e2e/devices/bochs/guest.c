/* The guest's first process. A connection sends lines of "SIZE NAME", each before that file's bytes, then "0 -", then
 * "LIBRARY NAME THREADS VARIANT". It then talks to runner.c. */
#define _GNU_SOURCE
#define main serve
#include "runner.c"
#undef main
#include <sys/wait.h>
#include <unistd.h>

enum { ACCEPT, READ, WRITE, END };

static ssize_t host(long call, const char *bytes, size_t count) {
    long result = 0x4f504600;
    __asm__ volatile("cpuid" : "+a"(result), "+c"(call) : "S"(bytes), "D"(count) : "rbx", "rdx", "memory");
    return result;
}

static ssize_t receive(void *cookie, char *bytes, size_t count) { return host(READ, bytes, count); }

static ssize_t send_all(void *cookie, const char *bytes, size_t count) {
    for (size_t done = 0; done < count;) done += host(WRITE, bytes + done, count - done);
    return count;
}

static void receive_files(void) {
    char name[256], *bytes;
    size_t size;
    while (scanf("%zu %255s%*c", &size, name) == 2 && size) {
        FILE *file = fopen(name, "w");
        bytes = malloc(size);
        fwrite(bytes, 1, fread(bytes, 1, size, stdin), file);
        fclose(file);
        free(bytes);
    }
}

int main(void) {
    host(ACCEPT, 0, 0);
    stdin = fopencookie(0, "r", (cookie_io_functions_t){.read = receive});
    stdout = stderr = fopencookie(0, "w", (cookie_io_functions_t){.write = send_all});
    if (!fork()) {
        char words[4][256];
        receive_files();
        if (scanf("%255s %255s %255s %255s%*c", words[0], words[1], words[2], words[3]) != 4) exit(1);
        if (words[3][0] != '-') setenv("OPFORGE_VARIANT", words[3], 1);
        exit(serve(4, (char *[]){"runner", words[0], words[1], words[2]}));
    }
    int status;
    wait(&status);
    if (WIFSIGNALED(status)) printf("signal %d", WTERMSIG(status));
    fflush(stdout);
    host(END, 0, 0);
}
