"""A WebAssembly module that imports nothing, so that any engine runs it."""

from collections.abc import Mapping, Sequence

from opforge.loader import ENTRY_POINTS
from workers.compiler.zig import ZIG, Zig

STACK_BYTES = 2**20
# The maths that Zig's part of the C library leaves to musl's.
MUSL_MATHS = """
    acosh asinf asinh asinhf atan2 atan2f atanh atanhf erf erff expm1 expm1f pow powf sinh sinhf
    exp_data exp2f_data pow_data powf_data __expo2 __expo2f __math_divzero __math_divzerof __math_invalid
    __math_invalidf __math_oflow __math_oflowf __math_uflow __math_uflowf __math_xflow __math_xflowf
"""
MUSL_HEADERS = ("src/include", "src/internal", "src/math", "arch/wasm32", "arch/generic")


def link(zig: Zig, name: str, files: Mapping[str, str], kernels: Sequence[str], entries: Sequence[str]) -> None:
    assert not entries
    objects = ("runtime.o", "plan.o", *kernels)
    exports = [f"--export={symbol}" for symbol in ("malloc", "free", *(f"{name}_{entry}" for entry in ENTRY_POINTS))]
    layout = ("--no-entry", "--strip-all", "--stack-first", "-z", f"stack-size={STACK_BYTES}")
    zig("wasm-ld", *layout, *exports, *objects, zig.once("libsmall.a", _small_c_library), "-o", files["library"])
    zig("ar", "rcsD", files["static_library"], *objects)


def _small_c_library(zig: Zig) -> None:
    """Memory and maths, which take a fifth as long to build as all of WASI's C library."""
    sources = ZIG.parent / "lib"
    # WASI's files stand in for musl's own.
    trees = (sources / "libc/wasi/libc-top-half/musl", sources / "libc/musl")
    maths = [
        next(file for tree in trees if (file := tree / f"src/math/{name}.c").exists()) for name in MUSL_MATHS.split()
    ]
    headers = [f"-I{tree / folder}" for folder in MUSL_HEADERS for tree in trees if (tree / folder).exists()]
    (zig.folder / "errno.c").write_text("_Thread_local int errno;\n")
    c_files = ("-cflags", "-fno-builtin", "-w", "--", "errno.c", *map(str, maths))
    zig.build("lib", "-lc", "-fcompiler-rt", "--name", "small", *headers, *c_files, sources / "c.zig")
