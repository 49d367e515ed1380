/* Errors and results for tvm_ffi. Its functions are looked up when they are needed, so the library also loads without it. */

#ifdef _WIN32
static void *find_in_ffi(const char *name) {
    HMODULE module;
    int is_loaded = GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT, L"tvm_ffi.dll", &module);
    return is_loaded ? (void *)GetProcAddress(module, name) : NULL;
}
#else
static void *find_in_ffi(const char *name) {
    void *found = dlsym(RTLD_DEFAULT, name);
#ifdef __linux__
    /* A plugin of the program may have loaded it for itself alone. */
    void *library = found ? NULL : dlopen("libtvm_ffi.so", RTLD_LAZY | RTLD_NOLOAD);
    if (library) found = dlsym(library, name), dlclose(library);
#endif
    return found;
}
#endif

#define FFI(function) ((__typeof__(&function))find_in_ffi(#function))

/* Windows has no snprintf without the start-up code of a C library. */
typedef struct {
    char text[1024];
    size_t length;
} Message;

static void add_character(Message *message, char character) {
    if (message->length + 1 < sizeof message->text) message->text[message->length++] = character;
}

static void add_text(Message *message, const char *text) {
    while (*text) add_character(message, *text++);
}

static void add_digits(Message *message, uint64_t number) {
    if (number >= 10) add_digits(message, number / 10);
    add_character(message, '0' + number % 10);
}

static void add_number(Message *message, int64_t number) {
    if (number < 0) add_character(message, '-');
    add_digits(message, number < 0 ? -(uint64_t)number : (uint64_t)number);
}

static void add_dtype(Message *message, DLDataType dtype) {
    static const char *const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
    if (dtype.code == kDLBool) return add_text(message, "bool");
    add_text(message, dtype.code <= kDLComplex ? kinds[dtype.code] : "float");
    add_number(message, dtype.bits);
    if (dtype.lanes != 1) add_character(message, 'x'), add_number(message, dtype.lanes);
}

/* Where `dims` gives a dimension, its name stands for the size. */
static void add_shape(Message *message, int rank, const int64_t *sizes, const int *dims) {
    add_character(message, '[');
    for (int axis = 0; axis < rank; axis++) {
        add_text(message, axis ? ", " : "");
        dims && dims[axis] >= 0 ? add_text(message, dimensions[dims[axis]].name) : add_number(message, sizes[axis]);
    }
    add_character(message, ']');
}

/* It gives what a packed function returns for an error. %s is text, %d an int, %l an int64_t and %t a DLDataType *.
 * %z is a shape, as three arguments of add_shape. */
static int raise_error(const char *kind, const char *format, ...) {
    Message message = {0};
    va_list values;
    va_start(values, format);
    for (; *format; format++) {
        char form = *format == '%' ? *++format : 0;
        if (!form) add_character(&message, *format);
        if (form == 's') add_text(&message, va_arg(values, const char *));
        if (form == 'd') add_number(&message, va_arg(values, int));
        if (form == 'l') add_number(&message, va_arg(values, int64_t));
        if (form == 't') add_dtype(&message, *va_arg(values, const DLDataType *));
        if (form == 'z') {
            int rank = va_arg(values, int);
            const int64_t *sizes = va_arg(values, const int64_t *);
            add_shape(&message, rank, sizes, va_arg(values, const int *));
        }
    }
    va_end(values);
    __auto_type set_raised = FFI(TVMFFIErrorSetRaisedFromCStr);
    if (set_raised) set_raised(kind, message.text);
    return -1;
}

/* `maker` is "ffi.Shape" or "ffi.Array". */
static int make_container(const char *maker, TVMFFIAny *items, int count, TVMFFIAny *result) {
    __auto_type get_global = FFI(TVMFFIFunctionGetGlobal);
    TVMFFIObjectHandle function = NULL;
    if (!get_global || get_global(&(TVMFFIByteArray){maker, __builtin_strlen(maker)}, &function) || !function)
        return raise_error("RuntimeError", "this tvm_ffi has no function %s; upgrade it", maker);
    int status = FFI(TVMFFIFunctionCall)(function, items, count, result);
    FFI(TVMFFIObjectDecRef)(function);
    return status;
}
