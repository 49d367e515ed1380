"""ELF libraries."""

import mmap
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from opforge.errors import OpforgeError
from ops.ir.storage import ALIGNMENT
from workers.compiler.zig import Zig

# TVM adds float16 helpers that we never call. As global symbols they could displace a program's own.
DROP_HELPERS = "/DISCARD/ : { *(.text.tvm.fp16.conv) }"
# Assembling and linking the weights would take three times their size in memory, so the linker only leaves room.
WEIGHTS_MARK = "The weights of this opforge library follow.".ljust(ALIGNMENT)
MAKE_ROOM = ".rodata.weights : { *(.rodata.weights.mark) *(.rodata.weights.room) }"


def link(zig: Zig, name: str, files: Mapping[str, str], kernels: Sequence[str], entries: Sequence[str]) -> None:
    def merge(objects: Sequence[str], rule: str, merged: str) -> None:
        (zig.folder / "merge.ld").write_text(f"SECTIONS {{ {rule} }}")
        zig("ld.lld", "--relocatable", "--strip-debug", "--script=merge.ld", *objects, "-o", merged)

    merge(kernels, DROP_HELPERS, "kernels.o")
    # A 32-bit CPU leaves division and 64-bit conversions to the compiler's runtime.
    helpers = ["-fcompiler-rt"] * (zig.target.pointer_bytes == 4)
    # `defs` proves that the C library is enough.
    shared = ("-dynamic", "-lc", *helpers, "-z", "defs", "--name", name)
    # An entry calls its own library, though the program may have another of that name.
    zig.build("lib", *shared, "runtime.o", "plan.o", "kernels.o", *entries, *["-Bsymbolic"] * bool(entries))
    merge(["plan.o"], MAKE_ROOM, "model.o")
    if (embedded := zig.folder / "weights.bin").exists():
        for linked in (files["library"], "model.o"):
            _fill_in(zig.folder / linked, embedded)
    zig("ar", "rcsD", files["static_library"], "runtime.o", "model.o", "kernels.o")


def _fill_in(linked: Path, weights: Path) -> None:
    with linked.open("r+b") as file, weights.open("rb") as source:
        with mmap.mmap(file.fileno(), 0) as mapped:
            mark = mapped.find(WEIGHTS_MARK.encode())
        if mark < 0:
            raise OpforgeError("link_failed", f"the linker left no room for the weights in {linked.name}")
        file.seek(mark + len(WEIGHTS_MARK))
        shutil.copyfileobj(source, file)
