"""Make the shared and the static library of a program."""

import shutil
from pathlib import Path

from opforge.plugin import Target
from workers.compiler.systems import SYSTEMS
from workers.compiler.tvm_entry import compile_entry
from workers.compiler.zig import TEMPLATES, Zig

RUNTIME_SOURCES = (
    "runtime.c",
    "cgroups.h",
    "context.h",
    "cpu_check.h",
    "plan.h",
    "state.h",
    "system.h",
    "thread_pool.h",
    "weights_file.h",
)


def link(name: str, target: Target, work: Path, bundle: Path, zig_cache: Path) -> None:
    """Link the object code and the sources in `work`."""
    zig, system = Zig(target, work, zig_cache), SYSTEMS[target.system]
    for source in sorted(work.glob("driver*.c")):
        zig.cc("-fvisibility=hidden", "-c", source.name, "-o", f"code_{source.stem}.o")
    (work / "runtime.s").write_text(zig.once("runtime.s", _compile_runtime).read_text().replace("BUNDLE_NAME", name))
    zig.cc("-c", "runtime.s", "-o", "runtime.o")
    zig.cc("-c", "plan.c", "-o", "plan.o")
    files = system.files(name)
    system.link(zig, name, files, sorted(code.name for code in work.glob("code*.o")), compile_entry(zig))
    for library in files.values():
        (work / library).rename(bundle / library)


def _compile_runtime(zig: Zig) -> None:
    """To assembly, where each bundle can give the symbols its own prefix."""
    for source in RUNTIME_SOURCES:
        shutil.copyfile(TEMPLATES / source, zig.folder / source)
    zig.cc("-S", "runtime.c", "-o", "runtime.s")
