"""Turn a lowered function into an object file that needs nothing but the C library's maths."""

import re
import tempfile
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm.tirx.build import codegen_build

from opforge.plugin import Target
from ops.backends.cpu.objects import FLOAT16_HELPERS, MATHS, finish_with_clang, is_finished_by_tvm
from ops.backends.cpu.stock.lowering import RELEASE, refusal
from ops.library.stock import StockFunction

LAUNCH = "__TVMBackendParallelLaunch"
RAISE = "TVMFFIErrorSetRaisedFromCStrParts"
STACK_ALIGNMENT = 16
CALLABLE = {"memcpy", "memmove", "memset", *MATHS}
# TVM's helpers pass a float16 as an integer, and RISC-V's callers as a float.
IN_FLOAT_REGISTERS = """
define internal half @__truncsfhf2(float %x) {
  %bits = call i16 @truncsfhf2(float %x)
  %y = bitcast i16 %bits to half
  ret half %y
}
define internal float @__extendhfsf2(half %x) {
  %bits = bitcast half %x to i16
  %y = call float @extendhfsf2(i16 %bits)
  ret float %y
}
"""


def object_code(function: StockFunction, module: Any, llvm: Any, target: Target) -> bytes:
    text = _without_releases(_on_our_pool(codegen_build(module, llvm).inspect_source("ll")))
    # A failed assertion also returns an error, which is all that a caller gets.
    text = re.sub(rf"(?m)^declare void @{RAISE}\((.*)\).*", rf"define internal void @{RAISE}(\1) {{ ret void }}", text)
    _require_no_runtime(function, text)
    if target.vector_bytes > STACK_ALIGNMENT:
        # Otherwise a spilled vector straddles cache lines or not, as the caller's stack happens to lie.
        text = re.sub(r'(?m)^(attributes #\d+ = {.*)( "target-cpu")', r'\1 "stackrealign"\2', text)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stock.o")
        if is_finished_by_tvm(target):
            listing = path.with_suffix(".ll")
            listing.write_text(_with_own_helpers(text).replace("\ndefine dllexport ", "\ndefine hidden "))
            tvm_ffi.load_module(listing).write_to_file(str(path))
        else:
            finish_with_clang(text, target, path)
        return path.read_bytes()


def _on_our_pool(text: str) -> str:
    """TVM calls through one global pointer. Each context has a pool of its own, which starts with such a pointer."""

    def rewritten(entry: re.Match[str]) -> str:
        body, pool = entry[0], entry["pool"]
        for register in re.findall(rf"(%[\w.]+) = load ptr, ptr @{LAUNCH},", body):
            body = re.sub(rf"(call i32 {re.escape(register)}\(.*), i32 \d+\)", rf"\1, ptr {pool})", body)
        return body.replace(f"ptr @{LAUNCH},", f"ptr {pool},")

    text = re.sub(r"(?ms)^define dllexport [^%]*(?P<pool>%[\w.]+).*?^}", rewritten, text)
    return re.sub(r"(?m)^@__(TVM|tvm_ffi)\w+ = .*\n", "", text)


def _without_releases(text: str) -> str:
    """There is nothing to free, so each succeeds."""
    text = re.sub(rf"(?m)= (tail )?call i32 @{re.escape(RELEASE)}\(.*", "= add i32 0, 0", text)
    return re.sub(rf"(?m)^declare i32 @{re.escape(RELEASE)}\(.*", "", text)


def _require_no_runtime(function: StockFunction, text: str) -> None:
    if re.search(r"@(__)?TVM(FFI(?!ErrorSet)|BackendParallelBarrier)", text):
        problem = "calls a packed function or a barrier, which only TVM's runtime has; write that part as loops"
        raise refusal(function, problem, "unsupported_ops")
    if "@__TVMBackend" in text:
        problem = "has a parallel loop or a large buffer in a function that it calls; move that into the entry"
        raise refusal(function, problem, "unsupported_ops")
    for name in re.findall(r'(?m)^declare .*?@"?([^"(]+)"?\(', text):
        if not name.startswith("llvm.") and name not in CALLABLE:
            problem = f'calls "{name[:100]}", and a library links only the C library\'s maths; write that part as loops'
            raise refusal(function, problem, "unsupported_ops")


def _with_own_helpers(text: str) -> str:
    """A CPU without float16 calls TVM's conversions. As global symbols they could displace a program's own."""
    without = FLOAT16_HELPERS.sub("", text)
    if not re.search(r"\bhalf\b", without):
        return without
    text = re.sub(r'(?m)^define weak (?:dso_local )?(.*) section "[^"]*"', r"define internal \1", text)
    if "i16 @__truncsfhf2" in text:
        text = re.sub(r"@__(truncsfhf2|extendhfsf2)\b", r"@\1", text) + IN_FLOAT_REGISTERS
    return (
        text
        + '@llvm.used = appending global [2 x ptr] [ptr @__truncsfhf2, ptr @__extendhfsf2], section "llvm.metadata"\n'
    )
