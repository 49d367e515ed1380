/* CUDA's driver API, on the first visible GPU. A part's launches are recorded once, and then run as one graph. */

#ifdef _WIN32
#define LIBRARY "nvcuda.dll"
#else
#define LIBRARY "libcuda.so.1"
#endif

typedef unsigned long long Address;

#define FUNCTIONS(X) \
    X(int, cuInit, unsigned) \
    X(int, cuDeviceGet, int *, int) \
    X(int, cuDevicePrimaryCtxRetain, void **, int) \
    X(int, cuDevicePrimaryCtxRelease_v2, int) \
    X(int, cuCtxPushCurrent_v2, void *) \
    X(int, cuCtxPopCurrent_v2, void **) \
    X(int, cuStreamCreate, void **, unsigned) \
    X(int, cuStreamSynchronize, void *) \
    X(int, cuStreamDestroy_v2, void *) \
    X(int, cuMemAlloc_v2, Address *, size_t) \
    X(int, cuMemFree_v2, Address) \
    X(int, cuMemcpyHtoDAsync_v2, Address, const void *, size_t, void *) \
    X(int, cuMemcpyDtoHAsync_v2, void *, Address, size_t, void *) \
    X(int, cuModuleLoadData, void **, const void *) \
    X(int, cuModuleGetFunction, void **, void *, const char *) \
    X(int, cuModuleUnload, void *) \
    X(int, cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **) \
    X(int, cuStreamBeginCapture_v2, void *, int) \
    X(int, cuStreamEndCapture, void *, void **) \
    X(int, cuGraphInstantiateWithFlags, void **, void *, unsigned long long) \
    X(int, cuGraphLaunch, void *, void *) \
    X(int, cuGraphDestroy, void *) \
    X(int, cuGraphExecDestroy, void *)

enum { CU_STREAM_NON_BLOCKING = 1, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1 };

typedef struct {
    FUNCTIONS(DECLARE)
    int id;
    void *context, *stream, *module;
    Address blocks[BLOCK_COUNT];
    void *kernels[LAUNCH_COUNT], *graphs[PART_COUNT];
} Device;

/* The primary context is the one that CUDA's runtime uses, so the rest of the program shares it. */
static int open_device(Device *device) {
    void *library = open_library(LIBRARY);
    if (!library) return explain("there is no driver", LIBRARY);
    FUNCTIONS(FIND)
    return CALL(cuInit, 0) && CALL(cuDeviceGet, &device->id, 0) && CALL(cuDevicePrimaryCtxRetain, &device->context, device->id);
}

static int pop_context(Device *device) {
    void *ours;
    return CALL(cuCtxPopCurrent_v2, &ours);
}

/* Any thread may call, and it keeps the context that it had. */
static int enter(Device *device) {
    if (!CALL(cuCtxPushCurrent_v2, device->context)) return 0;
    if (device->stream || CALL(cuStreamCreate, &device->stream, CU_STREAM_NON_BLOCKING)) return 1;
    pop_context(device);
    return 0;
}

static int leave(Device *device) {
    int ok = CALL(cuStreamSynchronize, device->stream);
    return pop_context(device) && ok;
}

static int allocate(Device *device, int block) { return CALL(cuMemAlloc_v2, &device->blocks[block], block_bytes[block]); }

static int launch(Device *device, uint32_t number) {
    const Launch *each = &launches[number];
    void *arguments[MAX_ARGUMENTS];
    for (uint32_t at = 0; at < each->argument_count; at++)
        arguments[at] = at < each->block_count ? (void *)&device->blocks[each->arguments[at]] : (void *)&each->arguments[at];
    return CALL(cuLaunchKernel, device->kernels[number], each->groups, 1, 1, each->items, 1, 1, 0, device->stream, arguments, NULL);
}

static int record(Device *device, const Part *part) {
    if (!CALL(cuStreamBeginCapture_v2, device->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)) return 0;
    int ok = 1;
    for (uint32_t n = part->first_launch; ok && n < part->end_launch; n++) ok = launch(device, n);
    void *graph = NULL;
    ok = CALL(cuStreamEndCapture, device->stream, &graph) && ok;
    ok = ok && CALL(cuGraphInstantiateWithFlags, &device->graphs[part - parts], graph, 0);
    if (graph) device->cuGraphDestroy(graph);
    return ok;
}

static int load_kernels(Device *device, const void *binary) {
    int ok = CALL(cuModuleLoadData, &device->module, binary);
    for (int n = 0; ok && n < LAUNCH_COUNT; n++) ok = CALL(cuModuleGetFunction, &device->kernels[n], device->module, launches[n].kernel);
    for (int n = 0; ok && n < PART_COUNT; n++) ok = record(device, &parts[n]);
    return ok;
}

static int upload(Device *device, int block, const void *from, size_t bytes) {
    return CALL(cuMemcpyHtoDAsync_v2, device->blocks[block], from, bytes, device->stream);
}

static int download(Device *device, int block, void *to, size_t bytes) {
    return CALL(cuMemcpyDtoHAsync_v2, to, device->blocks[block], bytes, device->stream);
}

static int launch_part(Device *device, const Part *part) { return CALL(cuGraphLaunch, device->graphs[part - parts], device->stream); }

static void close_device(Device *device) {
    if (!device->context) return;
    if (CALL(cuCtxPushCurrent_v2, device->context)) {
        for (int n = 0; n < PART_COUNT && device->graphs[n]; n++) device->cuGraphExecDestroy(device->graphs[n]);
        if (device->module) device->cuModuleUnload(device->module);
        for (int n = 0; n < BLOCK_COUNT && device->blocks[n]; n++) device->cuMemFree_v2(device->blocks[n]);
        if (device->stream) device->cuStreamDestroy_v2(device->stream);
        pop_context(device);
    }
    device->cuDevicePrimaryCtxRelease_v2(device->id);
}
