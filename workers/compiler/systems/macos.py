"""Mach-O libraries. Zig signs the shared one, as Apple's CPUs run no code without a signature."""

from collections.abc import Mapping, Sequence

from workers.compiler.zig import Zig


def link(zig: Zig, name: str, files: Mapping[str, str], kernels: Sequence[str], entries: Sequence[str]) -> None:
    objects = ("runtime.o", "plan.o", *kernels)
    shared = ("-dynamic", "-lc", "-install_name", f"@rpath/{files['library']}", "--name", name)
    zig.build("lib", *shared, *objects, *entries)
    zig("ar", "--format=darwin", "rcsD", files["static_library"], *objects)
