"""A DLL with no start-up code, which needs only what is part of Windows 10. Zig would take a minute to build MinGW."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from opforge.loader import ENTRY_POINTS
from ops.backends.cpu.objects import MATHS
from workers.compiler.zig import Zig

KERNEL32 = """
    AcquireSRWLockExclusive CloseHandle CreateThread GetCurrentProcess GetProcessAffinityMask ReleaseSRWLockExclusive
    SleepConditionVariableSRW SwitchToThread VirtualAlloc VirtualFree WaitForSingleObject WakeAllConditionVariable
    FreeLibrary GetProcAddress LoadLibraryA CreateFileMappingW CreateFileW GetFileSizeEx GetModuleFileNameW
    GetModuleHandleExW MapViewOfFile MultiByteToWideChar UnmapViewOfFile
"""
C_LIBRARY = """
    __acrt_iob_func atoi calloc fputs free getenv ldexp malloc memcmp memcpy memmove memset strcmp strlen strstr strtol
"""
IMPORTS = {
    "kernel32": KERNEL32.split(),
    "ucrtbase": [*C_LIBRARY.split(), *MATHS],
}


def link(zig: Zig, name: str, files: Mapping[str, str], kernels: Sequence[str], entries: Sequence[str]) -> None:
    objects = ("runtime.o", "plan.o", *kernels)
    imports = (zig.once(f"{dll}.lib", partial(import_library, dll, names)) for dll, names in IMPORTS.items())
    exports = (f"/export:{name}_{entry}" for entry in ENTRY_POINTS)
    outputs = (f"/out:{files['library']}", f"/implib:{files['import_library']}")
    flags = ("-lldmingw", "/dll", "/noentry", "/nodefaultlib", "/Brepro")
    zig("lld-link", *flags, *exports, *outputs, *objects, *entries, *imports)
    zig("ar", "--format=coff", "rcsD", files["static_library"], *objects)


def import_library(dll: str, functions: Iterable[str], zig: Zig) -> None:
    Path(zig.folder, "imports.def").write_text("\n".join([f"LIBRARY {dll}.dll", "EXPORTS", *functions, ""]))
    zig("dlltool", "-m", "i386:x86-64", "-d", "imports.def", "-l", f"{dll}.lib")
