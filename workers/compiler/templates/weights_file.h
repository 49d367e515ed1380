/* Find and map the weights of a library that keeps them in a file. Each context has a mapping, and they share its pages. */

/* The file ends with a hash of the rest, so this tells another build's or a part of one, and reads only one page. */
static int are_own_weights(const WeightsFile *file, const unsigned char *weights, uint64_t bytes) {
    if (bytes != file->bytes) return 0;
    for (size_t at = 0; at < sizeof file->stamp; at++)
        if (weights[file->bytes - sizeof file->stamp + at] != (unsigned char)file->stamp[at]) return 0;
    return 1;
}

#if defined(__wasm__)
/* The module imports nothing, so it has no files. */
static int map_weights(const WeightsFile *file, const char *path, const unsigned char **weights) { return ERROR_WEIGHTS_MISSING; }
static void unmap_weights(const WeightsFile *file, const unsigned char *weights) {}

#elif defined(_WIN32)
enum { LONGEST_PATH = 32768, LONGEST_NAME = 256 };

static void unmap_weights(const WeightsFile *file, const unsigned char *weights) { UnmapViewOfFile(weights); }

static int map_file(const WeightsFile *file, const WCHAR *path, const unsigned char **weights) {
    HANDLE handle = CreateFileW(path, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, 0, NULL);
    if (handle == INVALID_HANDLE_VALUE) return ERROR_WEIGHTS_MISSING;
    LARGE_INTEGER size;
    int fits = GetFileSizeEx(handle, &size) && (uint64_t)size.QuadPart == file->bytes;
    HANDLE mapping = fits ? CreateFileMappingW(handle, NULL, PAGE_READONLY, 0, 0, NULL) : NULL;
    const unsigned char *start = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0) : NULL;
    if (mapping) CloseHandle(mapping);
    CloseHandle(handle);
    if (!start) return fits ? ERROR_CANNOT_RUN : ERROR_WEIGHTS_MISMATCH;
    if (!are_own_weights(file, start, file->bytes)) return unmap_weights(file, start), ERROR_WEIGHTS_MISMATCH;
    *weights = start;
    return OK;
}

/* Writes the path of the DLL or the program that has `address`, and gives the length of its folder, or 0. */
static DWORD own_folder(const void *address, WCHAR *path) {
    HMODULE module;
    DWORD flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    DWORD length = GetModuleHandleExW(flags, address, &module) ? GetModuleFileNameW(module, path, LONGEST_PATH) : 0;
    while (length && path[length - 1] != L'\\') length--;
    return length;
}

static int map_weights(const WeightsFile *file, const char *path, const unsigned char **weights) {
    WCHAR *wide = allocate((LONGEST_PATH + LONGEST_NAME) * sizeof *wide);
    if (!wide) return ERROR_CANNOT_RUN;
    DWORD folder = path ? 0 : own_folder(file, wide);
    int room = LONGEST_PATH + LONGEST_NAME - folder;
    int is_named = (path || folder) && MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path ? path : file->name, -1, wide + folder, room);
    int status = is_named ? map_file(file, wide, weights) : ERROR_WEIGHTS_MISSING;
    deallocate(wide);
    return status;
}

#else
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

static void unmap_weights(const WeightsFile *file, const unsigned char *weights) { munmap((void *)weights, file->bytes); }

static int map_file(const WeightsFile *file, const char *path, const unsigned char **weights) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* A pipe must not make it wait. */
    if (descriptor < 0) return ERROR_WEIGHTS_MISSING;
    int fits = lseek(descriptor, 0, SEEK_END) == (off_t)file->bytes;
    const unsigned char *start = fits ? mmap(NULL, file->bytes, PROT_READ, MAP_SHARED, descriptor, 0) : MAP_FAILED;
    close(descriptor);
    if (start == MAP_FAILED) return fits ? ERROR_CANNOT_RUN : ERROR_WEIGHTS_MISMATCH;
    if (!are_own_weights(file, start, file->bytes)) return unmap_weights(file, start), ERROR_WEIGHTS_MISMATCH;
    *weights = start;
    return OK;
}

static int map_beside(const WeightsFile *file, const char *neighbour, const unsigned char **weights) {
    const char *slash = neighbour ? strrchr(neighbour, '/') : NULL;
    char path[PATH_MAX];
    if (!slash || snprintf(path, sizeof path, "%.*s/%s", (int)(slash - neighbour), neighbour, file->name) >= PATH_MAX)
        return ERROR_WEIGHTS_MISSING;
    return map_file(file, path, weights);
}

/* Of the library or the program that has `address`: `loaded_path` is as it was opened, and may be relative to a folder that
 * is no longer the current one. `real_path` is absolute and has no links, and is to be freed. Either may be NULL. */
#if defined(__APPLE__)
#include <dlfcn.h>

static const char *loaded_path(const void *address) {
    Dl_info found;
    return dladdr(address, &found) ? found.dli_fname : NULL;
}

static char *real_path(const void *address) {
    const char *path = loaded_path(address);
    return path ? realpath(path, NULL) : NULL;
}

#else
#include <link.h>

typedef struct {
    uintptr_t address;
    const char *path;
} Search;

static int note_if_it_has(struct dl_phdr_info *object, size_t size, void *data) {
    Search *search = data;
    for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD && search->address - object->dlpi_addr - part->p_vaddr < part->p_memsz)
            return search->path = object->dlpi_name, 1;
    return 0;
}

/* Before glibc 2.34, dladdr would need libdl. */
static const char *loaded_path(const void *address) {
    Search search = {(uintptr_t)address, NULL};
    dl_iterate_phdr(note_if_it_has, &search);
    return search.path;
}

static char *real_path(const void *address) {
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return NULL;
    char *line = NULL, *path = NULL;
    unsigned long start, end;
    for (size_t room = 0; !path && getline(&line, &room, maps) > 0;)
        if (sscanf(line, "%lx-%lx", &start, &end) == 2 && (uintptr_t)address - start < end - start && strchr(line, '/'))
            path = strdup(strchr(line, '/'));
    free(line);
    fclose(maps);
    return path;
}
#endif

static int map_weights(const WeightsFile *file, const char *path, const unsigned char **weights) {
    if (path) return map_file(file, path, weights);
    int first = map_beside(file, loaded_path(file), weights);
    if (first == OK) return OK;
    char *real = real_path(file);
    int second = map_beside(file, real, weights);
    free(real);
    return second == ERROR_WEIGHTS_MISSING ? first : second;
}
#endif
