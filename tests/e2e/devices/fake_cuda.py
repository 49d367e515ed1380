"""Run a CUDA bundle's host code and its kernels' text on the CPU, with `fake_cuda.c` as the driver."""

import ctypes
import multiprocessing
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from opforge.loader import Bundle

AS_C = """
#include <stdbool.h>
#include <tgmath.h>
#define __global__ static
#define __device__ static
#define __shared__ static
#define __align__ _Alignas
#define __launch_bounds__(threads)
#define min(a, b) ((a) < (b) ? (a) : (b))
#define __uint_as_float(bits) ((union { unsigned from; float to; }){bits}.to)
typedef struct { _Alignas(16) float x; float y, z, w; } float4;
extern struct { unsigned x; } blockIdx, threadIdx;
void __syncthreads(void);
typedef struct { void (*call)(void **); unsigned threads, pointers, arguments; } Function;
"""


def _library(source, path, *options):
    subprocess.run(
        ["cc", "-O1", "-shared", "-fPIC", "-x", "c", "-", "-o", path, *options], input=source.encode(), check=True
    )


def build_driver(folder):
    _library(Path(__file__).with_suffix(".c").read_text(), folder / "libcuda.so.1", "-Wl,-soname,libcuda.so.1", "-ldl")


def compile_for_the_cpu(folder, source, architecture):
    """In place of NVRTC. Each kernel's name goes to a record of its signature."""
    text = AS_C + source.replace('extern "C" ', "")
    for threads, name, listed in re.findall(r"KERNEL\((\d+)\) (k\d+)\((.*)\)", source):
        kinds = ["void *" if "*" in each else "int" for each in listed.split(", ")]
        arguments = ", ".join(f"*({kind} *)given[{n}]" for n, kind in enumerate(kinds))
        text = text.replace(f" {name}(", f" {name}_body(")
        text += f"static void {name}_call(void **given) {{ {name}_body({arguments}); }}\n"
        text += f"Function {name} = {{{name}_call, {threads}, {kinds.count('void *')}, {len(kinds)}}};\n"
    path = Path(tempfile.mkdtemp(dir=folder), "kernels.so")
    # A GPU faults on a misaligned vector, too.
    traps = ("-fsanitize=alignment,bounds,signed-integer-overflow", "-fsanitize-undefined-trap-on-error")
    _library(text, path, *traps, "-lm", "-L", folder, "-l:libcuda.so.1")
    return bytes(path) + b"\0", ""


def apart(function, *arguments):
    """In a process of its own, where the stand-in hides no real driver, and a broken rule ends only the test."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _counters(folder):
    driver = ctypes.CDLL(str(folder / "libcuda.so.1"))
    names = ("held", "uploaded", "downloaded", "graph_launches", "calls_to_failure")
    return {name: ctypes.c_long.in_dll(driver, name) for name in names}


def second_run(folder, bundle_folder, inputs):
    """Its outputs, and how each counter changed by it. `held` is what the closed bundle left."""
    counters = _counters(folder)
    with Bundle(bundle_folder) as bundle:
        bundle(*(array // 2 for array in inputs))
        before = {name: each.value for name, each in counters.items()}
        outputs = bundle(*inputs)
        changes = {name: each.value - before[name] for name, each in counters.items()}
    return outputs, changes | {"held": counters["held"].value}


def failures(folder, bundle_folder, inputs):
    """The error, and what is left held, when the first call of the driver fails, and the second, and so on."""
    counters, found = _counters(folder), []
    while True:
        counters["calls_to_failure"].value = len(found) + 1
        try:
            with Bundle(bundle_folder) as bundle:
                bundle(*inputs)
                counters["calls_to_failure"].value = 0
            return found
        except RuntimeError as error:
            found.append((str(error), counters["held"].value))
