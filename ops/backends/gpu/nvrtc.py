"""NVIDIA's run-time compiler, from its wheel. It needs no GPU and no driver."""

from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution

from opforge.errors import OpforgeError

WHEEL = "nvidia-cuda-nvrtc-cu12"
# A product is rounded before it is added, as on the CPU, except where a kernel calls `fma`.
OPTIONS = ("--fmad=false", "--disable-warnings")


@cache
def _library() -> CDLL | None:
    try:
        return CDLL(str(distribution(WHEEL).locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))
    except PackageNotFoundError:
        return None


def architectures() -> list[int]:
    """As in 86 for sm_86. There are none without the wheel."""
    if (nvrtc := _library()) is None:
        return []
    nvrtc.nvrtcGetNumSupportedArchs(byref(count := c_int()))
    nvrtc.nvrtcGetSupportedArchs(numbers := (c_int * count.value)())
    return list(numbers)


def compile_cuda(source: str, architecture: int, *more_options: str) -> tuple[bytes, str]:
    """The GPU's machine code, and the compiler's log."""
    nvrtc, program = _library(), c_void_p()
    assert nvrtc is not None

    def fetch(what: str) -> bytes:
        nvrtc[f"nvrtcGet{what}Size"](program, byref(size := c_size_t()))
        nvrtc[f"nvrtcGet{what}"](program, content := create_string_buffer(size.value))
        return content.raw

    options = [each.encode() for each in (f"--gpu-architecture=sm_{architecture}", *OPTIONS, *more_options)]
    error = nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"kernels.cu", 0, None, None)
    try:
        error = error or nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options))
        log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
        if error:
            raise OpforgeError("internal_error", f"NVRTC failed with error {error}: {log[:2000]}")
        return fetch("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
