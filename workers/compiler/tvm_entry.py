"""The packed functions that make a shared library a module for `tvm_ffi`."""

import shutil
from pathlib import Path

import tvm_ffi.libinfo

from opforge.dtypes import DType
from opforge.graph import SEED, Program
from opforge.loader import ERRORS
from opforge.manifest import Manifest
from workers.compiler.rendering import template
from workers.compiler.zig import TEMPLATES, Zig

PORTS = "tvm_ports.h"
PORTS_TEMPLATE = template(PORTS)
SOURCES = ("tvm_entry.c", "tvm_contexts.h", "tvm_ffi_calls.h", "system.h", "cgroups.h")
TYPE_CODES = {"int": "kDLInt", "uint": "kDLUInt", "float": "kDLFloat", "bfloat": "kDLBfloat", "bool": "kDLBool"}


def write_ports(manifest: Manifest, program: Program, work: Path) -> None:
    ports, dims = manifest.inputs + manifest.outputs, manifest.dims or []
    is_random = any(SEED in step.buffers for step in program.all_steps)
    text = PORTS_TEMPLATE.render(
        dict(manifest),
        dims=dims,
        positions={each.name: number for number, each in enumerate(dims)},
        types={port.dtype: _dlpack_type(port.dtype) for port in ports},
        max_rank=max(len(port.shape or ()) for port in ports),
        uses_device=bool(program.drivers),
        # A second context would fork the state, repeat the random numbers, or hold the weights on the device twice.
        has_one_context=bool(manifest.state or is_random or program.drivers),
        errors=ERRORS,
    )
    (work / PORTS).write_text(text)


def _dlpack_type(dtype: str) -> str:
    return f"{TYPE_CODES[dtype.rstrip('0123456789')]}, {8 * DType(dtype).itemsize}, 1"


def compile_entry(zig: Zig) -> list[str]:
    """Its objects. There are none unless `write_ports` has written to this folder."""
    if not (zig.folder / PORTS).exists():
        return []
    for source in SOURCES:
        shutil.copyfile(TEMPLATES / source, zig.folder / source)
    headers = (tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path())
    zig.cc(*(f"-I{folder}" for folder in headers), "-c", "tvm_entry.c", "-o", "tvm_entry.o")
    return ["tvm_entry.o"]
