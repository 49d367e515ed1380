"""Ask a driver what it has. As a script, in a process of its own: drivers start threads, and do not survive a fork."""

import sys
from ctypes import CDLL, byref, c_int, c_uint64, c_void_p

MAX_CHOICES, CL_DEVICE_TYPE_ALL = 16, 0xFFFFFFFF
COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76


def opencl(driver: CDLL) -> int:
    """The number of devices that give a context. A driver may list one that it cannot open."""
    platforms, total = (c_void_p * MAX_CHOICES)(), 0
    driver.clCreateContext.restype = c_void_p
    driver.clGetPlatformIDs(MAX_CHOICES, platforms, None)
    for platform in filter(None, platforms):
        devices = (c_void_p * MAX_CHOICES)()
        driver.clGetDeviceIDs(c_void_p(platform), c_uint64(CL_DEVICE_TYPE_ALL), MAX_CHOICES, devices, None)
        for device in map(c_void_p, filter(None, devices)):
            total += bool(driver.clCreateContext(None, 1, byref(device), None, None, None))
    return total


def cuda(driver: CDLL) -> int:
    """The first GPU's compute capability, as in 86, or 0."""
    gpu, major, minor = c_int(), c_int(), c_int()
    if not (
        driver.cuInit(0) or driver.cuDeviceGet(byref(gpu), 0) or driver.cuDevicePrimaryCtxRetain(byref(c_void_p()), gpu)
    ):
        driver.cuDeviceGetAttribute(byref(major), COMPUTE_CAPABILITY_MAJOR, gpu)
        driver.cuDeviceGetAttribute(byref(minor), COMPUTE_CAPABILITY_MINOR, gpu)
    return major.value * 10 + minor.value


if __name__ == "__main__":
    ask, library = {"opencl": (opencl, "libOpenCL.so.1"), "cuda": (cuda, "libcuda.so.1")}[sys.argv[1]]
    print(ask(CDLL(library)))
