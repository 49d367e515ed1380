"""CUDA. A bundle holds machine code for one generation of GPUs, and needs only their driver."""

import re
from functools import partial

from opforge.plugin import Accelerator, Target, accelerator_target
from ops.backends.gpu import nvrtc
from ops.backends.gpu.kernels import kernels_of
from ops.backends.gpu.lowering import MAX_BUFFERS
from ops.backends.gpu.machine import DRIVERS, ask_driver
from ops.backends.gpu.programs import build
from ops.registry import registry

# One for each generation, so that the abilities of a worker show its GPU. The others are found by name.
LISTED = (75, 80, 90, 100, 120)


def _why_no_compiler(architecture: int) -> str | None:
    known = nvrtc.architectures()
    if not known:
        return "the worker lacks NVRTC; install opforge there with its extra, as in pip install '.[cuda]'"
    listed = ", ".join(f"cuda-sm{each}" for each in known)
    return None if architecture in known else f"NVRTC does not know sm{architecture}; use one of {listed}"


def _why_no_device(architecture: int) -> str | None:
    """Code runs on the GPUs of its major version, from its minor one up."""
    found = ask_driver("cuda")
    if not found:
        return "the worker has no NVIDIA GPU that a build can open"
    runs = found // 10 == architecture // 10 and found >= architecture
    return None if runs else f"the worker's GPU is an sm{found}, which does not run sm{architecture} code"


def own_target() -> str | None:
    """The target of this machine's GPU."""
    return f"cuda-sm{found}" if (found := ask_driver("cuda")) else None


def _why_not_beside(cpu: Target) -> str | None:
    has_driver = cpu.system in ("linux", "windows") and cpu.machine in ("x86_64", "aarch64")
    return None if has_driver else "NVIDIA has no driver for it"


def _target(architecture: int) -> Target:
    return accelerator_target(
        f"cuda-sm{architecture}",
        "cuda",
        f"An NVIDIA GPU of compute capability {architecture / 10}, beside a CPU",
        why_no_compiler=partial(_why_no_compiler, architecture),
        why_no_device=partial(_why_no_device, architecture),
        caveat="untested: it is built in CI, but has never run on a GPU",
    )


def _named(name: str) -> Target | None:
    found = re.fullmatch(r"cuda-sm([1-9][0-9]{1,2})", name)
    return _target(int(found[1])) if found else None


def _machine_code(source: str, target: Target) -> bytes:
    return nvrtc.compile_cuda(source, int(target.name.rpartition("sm")[2]))[0]


TARGETS = tuple(map(_target, LISTED))
registry.add(
    Accelerator(
        "cuda",
        TARGETS,
        partial(build, ".cu", _machine_code),
        _why_not_beside,
        _named,
        DRIVERS,
        max_buffers=MAX_BUFFERS,
        takes_modules=True,
    )
)
registry.add(*kernels_of("cuda"))
