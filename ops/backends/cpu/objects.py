"""Turn TIR functions into object code with TVM's LLVM backend."""

import re
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import tvm
import ziglang
from tvm.tirx.build import codegen_build

from opforge.errors import OpforgeError
from opforge.plugin import Target

ZIG = str(Path(ziglang.__file__).parent / "zig")
CLANG_FLAGS = ("-O2", "-Xclang", "-disable-llvm-passes", "-fno-verbose-asm")
SYSTEM_FLAGS = {
    # ARMv7's own scheduler starts every load early, and runs out of registers.
    "linux": "-fPIC -mllvm -pre-RA-sched=source -mllvm -enable-misched",
    "macos": "",
    # No time stamp.
    "windows": "-mno-incremental-linker-compatible",
    "wasi": "",
}
_OF_DOUBLES = (
    "acos acosh asin asinh atan atan2 atanh cos cosh erf exp exp2 expm1 fmod log log10 log1p log2 pow sin sinh tan tanh"
)
# What kernels may call in the C library of every system.
MATHS = [name + ending for name in _OF_DOUBLES.split() for ending in ("", "f")]
FLOAT16_HELPERS = re.compile(r"^define weak .*@__(truncsfhf2|extendhfsf2)\(.*\n(.*\n)*?}\n", re.MULTILINE)
# Windows grows a stack only if each page of a frame is touched in turn. MinGW's libraries have a function for that, and
# Microsoft's have another, so each object brings its own. The frame's size is in rax, and every register is kept.
STACK_PROBE = """
    .text; ___chkstk_ms: push %rcx; push %rax; lea 24(%rsp), %rcx
    1: cmp $4096, %rax; jb 2f; sub $4096, %rcx; test %rcx, (%rcx); sub $4096, %rax; jmp 1b
    2: sub %rax, %rcx; test %rcx, (%rcx); pop %rax; pop %rcx; ret
"""


def object_code(functions: Mapping[str, Any], target: Target, form: Literal["o", "s"] = "o") -> bytes:
    """An object file, or its assembly."""
    # The loops are vectorised and unrolled already. Higher levels take half as long again, for code no faster.
    llvm = tvm.target.Target({"kind": "llvm", "opt-level": 1, **target.llvm})
    named = {name: each.with_attr({"global_symbol": name, "target": llvm}) for name, each in functions.items()}
    module = codegen_build(tvm.IRModule(named), llvm)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"kernels.{form}")
        if is_finished_by_tvm(target):
            module.write_to_file(str(path))
        else:
            finish_with_clang(module.inspect_source("ll"), target, path)
        return path.read_bytes()


def is_finished_by_tvm(target: Target) -> bool:
    return target.system == "linux" and target.pointer_bytes == 8


def finish_with_clang(ir: str, target: Target, path: Path) -> None:
    """TVM exports every function and adds helpers and debug data, which only ELF's linker can undo. Its settings also
    keep ARMv7 from using its multiply-accumulate."""
    unexported = "dso_local" if target.system == "windows" else "hidden"
    ir = FLOAT16_HELPERS.sub("", ir).replace("\ndefine dllexport ", f"\ndefine {unexported} ")
    ir = ir.replace('!"Debug Info Version", i32 3', '!"Debug Info Version", i32 0')
    if target.system == "windows":
        ir += "".join(f'module asm "{line}"\n' for line in STACK_PROBE.strip().splitlines())
    command = [ZIG, "clang", f"--target={target.llvm['mtriple']}", *CLANG_FLAGS, *SYSTEM_FLAGS[target.system].split()]
    command += ["-c" if path.suffix == ".o" else "-S", "-x", "ir", "-", "-o", path.name]
    done = subprocess.run(command, cwd=path.parent, input=ir, capture_output=True, text=True, check=False)
    if done.returncode:
        raise OpforgeError("link_failed", f"clang ended with {done.returncode}: {done.stderr[-2000:]}")
