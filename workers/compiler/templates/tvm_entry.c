/* The packed functions of a TVM module. They check their arguments, and call the bundle's C ABI. */

#define _GNU_SOURCE
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#ifndef _WIN32
#include <dlfcn.h>
#endif

#include <tvm/ffi/c_api.h>

typedef struct {
    const char *name;
    int64_t min, max, step;
} Dimension;

typedef struct {
    const char *name;
    DLDataType dtype;
    int rank;
    const int64_t *largest;
    const int *dims; /* For each axis, the number of its dimension, or -1. */
    int is_bounded;
} Port;

#include "system.h"
#include "tvm_ports.h"

/* As in the bundle's header. */
enum { WEIGHTS_MISSING = 6, WEIGHTS_MISMATCH = 7, CANNOT_CREATE = 8 };
void *LIBRARY(create_from_file)(int threads, const char *path, int *error);
int LIBRARY(set_dims)(void *context, const int64_t *dims);
int LIBRARY(run)(void *context, const void *const *inputs, void *const *outputs);
const int64_t *LIBRARY(output_shape)(void *context, int index);
void LIBRARY(reset)(void *context);
void LIBRARY(set_seed)(void *context, uint64_t seed);
void LIBRARY(destroy)(void *context);

#include "tvm_ffi_calls.h"

#include "tvm_contexts.h"

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif
#define PACKED(name) EXPORTED int __tvm_ffi_##name(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result)

enum { PORT_COUNT = INPUT_COUNT + OUTPUT_COUNT };

static const DLTensor *tensor_in(const TVMFFIAny *argument) {
    if (argument->type_index == kTVMFFITensor) return (const DLTensor *)(argument->v_obj + 1);
    return argument->type_index == kTVMFFIDLTensorPtr ? argument->v_ptr : NULL;
}

static uintptr_t start_of(const DLTensor *tensor) { return (uintptr_t)tensor->data + tensor->byte_offset; }

static uint64_t bytes_of(const DLTensor *tensor) {
    uint64_t bytes = tensor->dtype.bits / 8;
    for (int axis = 0; axis < tensor->ndim; axis++) bytes *= tensor->shape[axis];
    return bytes;
}

/* Where `dims` gives a dimension, any size will do. */
static int has_shape(const DLTensor *tensor, int rank, const int64_t *sizes, const int *dims) {
    if (tensor->ndim != rank) return 0;
    for (int axis = 0; axis < rank; axis++)
        if (tensor->shape[axis] != sizes[axis] && !(dims && dims[axis] >= 0)) return 0;
    return 1;
}

/* The stride of an axis of one element means nothing, and frameworks differ on it. */
static int is_dense(const DLTensor *tensor) {
    int64_t stride = 1;
    for (int axis = tensor->ndim - 1; tensor->strides && axis >= 0; stride *= tensor->shape[axis--])
        if (tensor->shape[axis] > 1 && tensor->strides[axis] != stride) return 0;
    return 1;
}

static int check_type(const Port *port, const TVMFFIAny *argument) {
    const DLTensor *tensor = tensor_in(argument);
    if (!tensor) return raise_error("TypeError", "%s must be a DLPack tensor, such as a NumPy array", port->name);
    DLDataType own = tensor->dtype, wanted = port->dtype;
    /* NumPy can only give a bfloat16's bits. */
    int has_code = own.code == wanted.code || (wanted.code == kDLBfloat && own.code == kDLUInt);
    if (has_code && own.bits == wanted.bits && own.lanes == 1) return 0;
    return raise_error("TypeError", "%s must be %t, not %t", port->name, &wanted, &own);
}

static int refuse_shape(const Port *port, const DLTensor *tensor, const int64_t *sizes, const int *dims) {
    return raise_error("ValueError", "%s must have the shape %z, not %z", port->name, port->rank, sizes, dims, tensor->ndim,
                       tensor->shape, (const int *)NULL);
}

static int check_memory(const Port *port, const DLTensor *tensor) {
    DLDeviceType device = tensor->device.device_type;
    if (device != kDLCPU && device != kDLCUDAHost && device != kDLROCMHost)
        return raise_error("ValueError", "%s must be in the CPU's memory, and is on a device of DLPack type %d; copy it", port->name, device);
    if (!bytes_of(tensor)) return 0;
    if (!tensor->data) return raise_error("ValueError", "%s has no memory", port->name);
    if (!is_dense(tensor))
        return raise_error("ValueError", "%s must be contiguous and row-major, and has the strides %z; copy it", port->name,
                           tensor->ndim, tensor->strides, (const int *)NULL);
    if (start_of(tensor) % (port->dtype.bits / 8))
        return raise_error("ValueError", "%s must be aligned to %d bytes; copy it", port->name, port->dtype.bits / 8);
    return 0;
}

static int check_overlaps(const TVMFFIAny *arguments) {
    for (int output = INPUT_COUNT; output < PORT_COUNT; output++) {
        const DLTensor *a = tensor_in(&arguments[output]);
        uint64_t start = start_of(a), end = start + bytes_of(a);
        for (int other = 0; start < end && other < output; other++) {
            const DLTensor *b = tensor_in(&arguments[other]);
            if (bytes_of(b) && start < start_of(b) + bytes_of(b) && start_of(b) < end)
                return raise_error("ValueError", "%s overlaps %s; give each output memory of its own", ports[output].name, ports[other].name);
        }
    }
    return 0;
}

/* Checks the inputs' dtypes and shapes, and reads the dimensions from them. */
static int read_inputs(const TVMFFIAny *arguments, int64_t *dims) {
    const Port *sources[DIM_COUNT + 1] = {0};
    for (const Port *port = ports; port < ports + INPUT_COUNT; port++) {
        if (check_type(port, &arguments[port - ports])) return -1;
        const DLTensor *tensor = tensor_in(&arguments[port - ports]);
        if (!has_shape(tensor, port->rank, port->largest, port->dims)) return refuse_shape(port, tensor, port->largest, port->dims);
        for (int axis = 0; axis < port->rank; axis++) {
            int dim = port->dims[axis];
            if (dim < 0) continue;
            if (sources[dim] && dims[dim] != tensor->shape[axis])
                return raise_error("ValueError", "%s is %l in %s, and %l in %s; make them equal", dimensions[dim].name, dims[dim],
                                   sources[dim]->name, tensor->shape[axis], port->name);
            sources[dim] = port, dims[dim] = tensor->shape[axis];
        }
    }
    return 0;
}

static int apply_sizes(Lease *lease, const int64_t *dims) {
    if (!LIBRARY(set_dims)(lease->context, dims)) return 0;
    Message sizes = {0};
    for (const Dimension *each = dimensions; each < dimensions + DIM_COUNT; each++) {
        int64_t size = dims[each - dimensions];
        const char *format = each->step > 1 ? "%s is %l; it must be from %l to %l, in multiples of %l" : "%s is %l; it must be from %l to %l";
        if (size < each->min || size > each->max || size % each->step)
            return raise_error("ValueError", format, each->name, size, each->min, each->max, each->step);
        add_text(&sizes, each > dimensions ? ", " : ""), add_text(&sizes, each->name), add_text(&sizes, " = "), add_number(&sizes, size);
    }
    return raise_error("ValueError", "the model cannot run with %s", sizes.text);
}

static int list_shapes(Lease *lease, TVMFFIAny *result) {
    int status = 0, made = 0;
    for (; made < OUTPUT_COUNT; made++) {
        TVMFFIAny sizes[MAX_RANK + 1];
        int rank = ports[INPUT_COUNT + made].rank;
        const int64_t *shape = LIBRARY(output_shape)(lease->context, made);
        for (int axis = 0; axis < rank; axis++) sizes[axis] = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = shape[axis]};
        lease->shapes[made] = (TVMFFIAny){.type_index = kTVMFFINone};
        if ((status = make_container("ffi.Shape", sizes, rank, &lease->shapes[made]))) break;
    }
    if (!status) status = make_container("ffi.Array", lease->shapes, OUTPUT_COUNT, result);
    while (made--) FFI(TVMFFIObjectDecRef)(lease->shapes[made].v_obj);
    return status;
}

static int call_library(Lease *lease, const TVMFFIAny *arguments, TVMFFIAny *result) {
    /* An empty tensor may have no address, and a kernel may read a value that it discards. */
    static _Alignas(ALIGNMENT) char nothing[ALIGNMENT];
    for (int index = 0; index < PORT_COUNT; index++) {
        const Port *port = &ports[index];
        if (index >= INPUT_COUNT && check_type(port, &arguments[index])) return -1;
        const DLTensor *tensor = tensor_in(&arguments[index]);
        if (index >= INPUT_COUNT) {
            const int64_t *shape = LIBRARY(output_shape)(lease->context, index - INPUT_COUNT);
            if (!has_shape(tensor, port->rank, shape, NULL) && !(port->is_bounded && has_shape(tensor, port->rank, port->largest, NULL)))
                return refuse_shape(port, tensor, shape, NULL);
        }
        if (check_memory(port, tensor)) return -1;
        lease->buffers[index] = bytes_of(tensor) ? (void *)start_of(tensor) : nothing;
    }
    if (check_overlaps(arguments)) return -1;
    int status = LIBRARY(run)(lease->context, (const void *const *)lease->buffers, lease->buffers + INPUT_COUNT);
    if (status) return raise_error("RuntimeError", "the run failed with code %d: %s", status, explain(status));
    return RETURNS_SHAPES ? list_shapes(lease, result) : 0;
}

static int refuse_count(const char *function, const char *what, int wanted, int count) {
    Message names = {0};
    for (int index = 0; index < wanted; index++) add_text(&names, index ? ", " : ""), add_text(&names, ports[index].name);
    return raise_error("TypeError", "%s takes %d tensors, not %d: %s (%s)", function, wanted, count, what, names.text);
}

PACKED(main) {
    if (count != PORT_COUNT) return refuse_count("main", "the inputs and then the outputs", PORT_COUNT, count);
    int64_t dims[DIM_COUNT + 1] = {0};
    Lease *lease = read_inputs(arguments, dims) ? NULL : take_lease();
    if (!lease) return -1;
    int status = apply_sizes(lease, dims) ? -1 : call_library(lease, arguments, result);
    return_lease(lease);
    return status;
}

/* It takes the inputs, or the dimensions' sizes. */
PACKED(output_shapes) {
    int64_t dims[DIM_COUNT + 1] = {0};
    int sizes = 0;
    for (; sizes < count && sizes < DIM_COUNT && arguments[sizes].type_index == kTVMFFIInt; sizes++) dims[sizes] = arguments[sizes].v_int64;
    if (count != DIM_COUNT || sizes != DIM_COUNT) {
        if (count != INPUT_COUNT) return refuse_count("output_shapes", "the inputs, or else a number for each dimension", INPUT_COUNT, count);
        if (read_inputs(arguments, dims)) return -1;
    }
    Lease *lease = take_lease();
    if (!lease) return -1;
    int status = apply_sizes(lease, dims) ? -1 : list_shapes(lease, result);
    return_lease(lease);
    return status;
}

static int check_number(const char *function, const TVMFFIAny *arguments, int count) {
    if (count != 1 || arguments->type_index != kTVMFFIInt) return raise_error("TypeError", "%s takes one whole number below 2**63", function);
    return arguments->v_int64 < 0 ? raise_error("ValueError", "%s takes no negative number", function) : 0;
}

PACKED(reset) {
    if (count) return raise_error("TypeError", "reset takes no arguments");
    Lease *lease = take_lease();
    if (!lease) return -1;
    LIBRARY(reset)(lease->context);
    return_lease(lease);
    return 0;
}

PACKED(set_seed) {
    Lease *lease = check_number("set_seed", arguments, count) ? NULL : take_lease();
    if (!lease) return -1;
    LIBRARY(set_seed)(lease->context, arguments->v_int64);
    return_lease(lease);
    return 0;
}

/* It makes a context at once, and so tells whether this machine can run the library. */
PACKED(set_threads) {
    if (check_number("set_threads", arguments, count)) return -1;
    use_threads(arguments->v_int64 < MAX_THREADS ? arguments->v_int64 : MAX_THREADS);
    Lease *lease = take_lease();
    if (!lease) return -1;
    return_lease(lease);
    return 0;
}
