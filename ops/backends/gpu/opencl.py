"""OpenCL. A bundle holds its kernels' source, which the driver compiles."""

from functools import partial

from opforge.plugin import Accelerator, Target, accelerator_target
from ops.backends.gpu.kernels import kernels_of
from ops.backends.gpu.lowering import MAX_BUFFERS
from ops.backends.gpu.machine import DRIVERS, ask_driver
from ops.backends.gpu.programs import build
from ops.registry import registry


def _why_no_device() -> str | None:
    return None if ask_driver("opencl") else "the worker has no OpenCL device that a build can open"


def _why_not_beside(cpu: Target) -> str | None:
    return "WebAssembly cannot open a driver" if cpu.system == "wasi" else None


def _as_c_string(source: str, target: Target) -> bytes:
    return source.encode() + b"\0"


TARGET = accelerator_target(
    "opencl",
    "opencl",
    "A device with OpenCL 1.2 or later, beside a CPU",
    why_no_device=_why_no_device,
    # A device need not have them in float32.
    flushes_denormals=True,
    caveat="tested on PoCL, which is a driver for CPUs, and on no GPU",
)
registry.add(
    Accelerator(
        "opencl",
        (TARGET,),
        partial(build, ".cl", _as_c_string),
        _why_not_beside,
        access=DRIVERS,
        max_buffers=MAX_BUFFERS,
        takes_modules=True,
    )
)
registry.add(*kernels_of("opencl"))
