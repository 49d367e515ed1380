/* OpenCL 1.2, through the system's loader. Its handles are pointers, and its flags 64 bits wide. */

#if defined(_WIN32)
#define LIBRARIES "OpenCL.dll"
#elif defined(__APPLE__)
#define LIBRARIES "/System/Library/Frameworks/OpenCL.framework/OpenCL"
#else
#define LIBRARIES "libOpenCL.so.1", "libOpenCL.so"
#endif

#define FUNCTIONS(X) \
    X(int32_t, clGetPlatformIDs, uint32_t, void **, uint32_t *) \
    X(int32_t, clGetDeviceIDs, void *, uint64_t, uint32_t, void **, uint32_t *) \
    X(int32_t, clGetDeviceInfo, void *, uint32_t, size_t, void *, size_t *) \
    X(void *, clCreateContext, const intptr_t *, uint32_t, void *const *, void *, void *, int32_t *) \
    X(void *, clCreateCommandQueue, void *, void *, uint64_t, int32_t *) \
    X(void *, clCreateBuffer, void *, uint64_t, size_t, void *, int32_t *) \
    X(void *, clCreateProgramWithSource, void *, uint32_t, const char **, const size_t *, int32_t *) \
    X(int32_t, clBuildProgram, void *, uint32_t, void *const *, const char *, void *, void *) \
    X(int32_t, clGetProgramBuildInfo, void *, void *, uint32_t, size_t, void *, size_t *) \
    X(void *, clCreateKernel, void *, const char *, int32_t *) \
    X(int32_t, clGetKernelWorkGroupInfo, void *, void *, uint32_t, size_t, void *, size_t *) \
    X(int32_t, clSetKernelArg, void *, uint32_t, size_t, const void *) \
    X(int32_t, clEnqueueWriteBuffer, void *, void *, uint32_t, size_t, size_t, const void *, uint32_t, void *, void *) \
    X(int32_t, clEnqueueReadBuffer, void *, void *, uint32_t, size_t, size_t, void *, uint32_t, void *, void *) \
    X(int32_t, clEnqueueNDRangeKernel, void *, void *, uint32_t, size_t *, size_t *, size_t *, uint32_t, void *, void *) \
    X(int32_t, clFinish, void *) \
    X(int32_t, clReleaseKernel, void *) \
    X(int32_t, clReleaseProgram, void *) \
    X(int32_t, clReleaseMemObject, void *) \
    X(int32_t, clReleaseCommandQueue, void *) \
    X(int32_t, clReleaseContext, void *)

enum { CL_DEVICE_TYPE_CPU = 2, CL_DEVICE_TYPE_GPU = 4, CL_DEVICE_TYPE_ACCELERATOR = 8 };
enum { CL_DEVICE_TYPE = 0x1000, CL_DEVICE_SINGLE_FP_CONFIG = 0x101B, CL_DEVICE_DOUBLE_FP_CONFIG = 0x1032 };
enum { CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 128, CL_MEM_READ_WRITE = 1, CL_PROGRAM_BUILD_LOG = 0x1183 };
enum { CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004, CL_DEVICE_MAX_WORK_ITEM_SIZES = 0x1005, CL_KERNEL_WORK_GROUP_SIZE = 0x11B0 };
enum { MAX_CHOICES = 16, MAX_DIMENSIONS = 16 };

typedef struct {
    FUNCTIONS(DECLARE)
    void *id, *context, *queue, *program;
    void *blocks[BLOCK_COUNT];
    /* One for each launch, so that its arguments are set once. */
    void *kernels[LAUNCH_COUNT];
    size_t max_items; /* Of a work-group, as the program was built. */
    int32_t error;
} Device;

#define CREATE(handle, function, ...) \
    ((handle) = device->function(__VA_ARGS__, &device->error), succeeded(#function " failed", device->error))

static uint64_t flags_of(Device *device, uint32_t property) {
    uint64_t flags = 0;
    device->clGetDeviceInfo(device->id, property, sizeof flags, &flags, NULL);
    return flags;
}

static int choose_device(Device *device) {
    static const uint64_t kinds[] = {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ACCELERATOR, CL_DEVICE_TYPE_CPU};
    void *platforms[MAX_CHOICES], *ids[MAX_CHOICES];
    uint32_t platform_count, count;
    if (!CALL(clGetPlatformIDs, MAX_CHOICES, platforms, &platform_count)) return 0;
    for (size_t kind = 0; kind < sizeof kinds / sizeof *kinds; kind++)
        for (uint32_t platform = 0; platform < platform_count && platform < MAX_CHOICES; platform++) {
            if (device->clGetDeviceIDs(platforms[platform], kinds[kind], MAX_CHOICES, ids, &count)) continue;
            for (uint32_t n = 0; n < count && n < MAX_CHOICES; n++) {
                device->id = ids[n];
                if (!NEEDS_FLOAT64 || flags_of(device, CL_DEVICE_DOUBLE_FP_CONFIG)) return 1;
            }
        }
    return explain("OpenCL", NEEDS_FLOAT64 ? "no device has float64" : "there is no device");
}

static int open_device(Device *device) {
    static const char *const names[] = {LIBRARIES};
    void *library = NULL;
    for (size_t n = 0; !library && n < sizeof names / sizeof *names; n++) library = open_library(names[n]);
    if (!library) return explain("there is no driver", names[0]);
    FUNCTIONS(FIND)
    return choose_device(device) && CREATE(device->context, clCreateContext, NULL, 1, &device->id, NULL, NULL) &&
           CREATE(device->queue, clCreateCommandQueue, device->context, device->id, 0);
}

static int enter(Device *device) { return 1; }

static int leave(Device *device) { return CALL(clFinish, device->queue); }

static int allocate(Device *device, int block) {
    return CREATE(device->blocks[block], clCreateBuffer, device->context, CL_MEM_READ_WRITE, block_bytes[block], NULL);
}

static int build_program(Device *device, const char *source) {
    int is_exact = flags_of(device, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
    const char *options = is_exact ? "-w -cl-fp32-correctly-rounded-divide-sqrt -D ROUNDS_DIVISION" : "-w";
    char size[] = "#define MAX_ITEMS    \n", *digit = size + sizeof size - 2;
    for (size_t rest = device->max_items; rest; rest /= 10) *--digit = '0' + rest % 10;
    /* A CPU's compiler is slow on unrolled loops, and gains little by them. */
    const char *texts[] = {flags_of(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU ? "#define UNROLL\n" : "\n", size, source};
    if (!CREATE(device->program, clCreateProgramWithSource, device->context, 3, texts, NULL)) return 0;
    if (CALL(clBuildProgram, device->program, 1, &device->id, options, NULL, NULL)) return 1;
    size_t bytes = 0;
    device->clGetProgramBuildInfo(device->program, device->id, CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes);
    char *log = calloc(bytes + 1, 1);
    if (log && CALL(clGetProgramBuildInfo, device->program, device->id, CL_PROGRAM_BUILD_LOG, bytes, log, NULL))
        explain("its compiler says", log);
    free(log);
    return 0;
}

static int build_kernels(Device *device, const char *source) {
    int ok = build_program(device, source);
    for (int n = 0; ok && n < LAUNCH_COUNT; n++) {
        const Launch *launch = &launches[n];
        ok = CREATE(device->kernels[n], clCreateKernel, device->program, launch->kernel);
        for (uint32_t at = 0; ok && at < launch->argument_count; at++) {
            const int32_t *value = &launch->arguments[at];
            ok = at < launch->block_count ? CALL(clSetKernelArg, device->kernels[n], at, sizeof(void *), &device->blocks[*value])
                                          : CALL(clSetKernelArg, device->kernels[n], at, sizeof *value, value);
        }
    }
    return ok;
}

static void release_kernels(Device *device) {
    for (int n = 0; n < LAUNCH_COUNT && device->kernels[n]; n++) device->clReleaseKernel(device->kernels[n]), device->kernels[n] = NULL;
    if (device->program) device->clReleaseProgram(device->program), device->program = NULL;
}

static size_t items_of(const Device *device, const Launch *launch) {
    return launch->items < device->max_items ? launch->items : device->max_items;
}

/* A kernel that takes many registers may allow a smaller work-group than its device does. */
static int kernels_fit(Device *device) {
    for (int n = 0; n < LAUNCH_COUNT; n++) {
        size_t most = 0;
        device->clGetKernelWorkGroupInfo(device->kernels[n], device->id, CL_KERNEL_WORK_GROUP_SIZE, sizeof most, &most, NULL);
        if (most < items_of(device, &launches[n])) return 0;
    }
    return 1;
}

/* OpenCL promises work-groups of only one work-item. Every size gives the same results. */
static int load_kernels(Device *device, const void *source) {
    size_t most, sides[MAX_DIMENSIONS];
    if (!CALL(clGetDeviceInfo, device->id, CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof most, &most, NULL)) return 0;
    if (!CALL(clGetDeviceInfo, device->id, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof sides, sides, NULL)) return 0;
    for (device->max_items = MAX_GROUP_SIZE; device->max_items; device->max_items /= 2) {
        if (device->max_items > most || device->max_items > sides[0]) continue;
        if (!build_kernels(device, source)) return 0;
        if (kernels_fit(device)) return 1;
        release_kernels(device);
    }
    return explain("OpenCL", "a kernel fits no work-group");
}

static int upload(Device *device, int block, const void *from, size_t bytes) {
    return CALL(clEnqueueWriteBuffer, device->queue, device->blocks[block], 0, 0, bytes, from, 0, NULL, NULL);
}

static int download(Device *device, int block, void *to, size_t bytes) {
    return CALL(clEnqueueReadBuffer, device->queue, device->blocks[block], 0, 0, bytes, to, 0, NULL, NULL);
}

static int launch_part(Device *device, const Part *part) {
    for (uint32_t n = part->first_launch; n < part->end_launch; n++) {
        size_t items = items_of(device, &launches[n]), all_items = items * launches[n].groups;
        if (!CALL(clEnqueueNDRangeKernel, device->queue, device->kernels[n], 1, NULL, &all_items, &items, 0, NULL, NULL)) return 0;
    }
    return 1;
}

static void close_device(Device *device) {
    release_kernels(device);
    for (int n = 0; n < BLOCK_COUNT && device->blocks[n]; n++) device->clReleaseMemObject(device->blocks[n]);
    if (device->queue) device->clReleaseCommandQueue(device->queue);
    if (device->context) device->clReleaseContext(device->context);
}
