"""DLPack tensors as other frameworks give them, made by rewriting NumPy's."""

import ctypes

# Where dlpack.h puts them in a DLTensor, on a 64-bit CPU.
FIELDS = {
    "data": (ctypes.c_uint64, 0),
    "device": (ctypes.c_int32, 8),
    "code": (ctypes.c_uint8, 20),
    "strides": (ctypes.c_uint64, 32),
    "byte_offset": (ctypes.c_uint64, 40),
}
CUDA, BFLOAT = 2, 4
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor:
    """It has nothing but the protocol."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldTensor:
    """Of the protocol before 1.0, with these fields changed."""

    def __init__(self, array, **fields):
        self._array, self._fields = array, fields

    def __dlpack__(self, stream=None):
        capsule = self._array.__dlpack__()
        for name, value in self._fields.items():
            kind, offset = FIELDS[name]
            kind.from_address(_pointer_in(capsule, b"dltensor") + offset).value = value
        return capsule

    def __dlpack_device__(self):
        return self._fields.get("device", 1), 0


def at_an_offset(array):
    return OldTensor(array, data=array.ctypes.data - 4096, byte_offset=4096, strides=0)
