"""What each operating system calls its libraries, how they are linked, and how large they may be."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from workers.compiler.systems import linux, macos, wasm, windows
from workers.compiler.zig import Zig


@dataclass(frozen=True)
class System:
    """`link(zig, name, files, kernels, entries)` makes the files from `runtime.o`, `plan.o` and the kernels' objects.

    The objects in `entries` export names that have no prefix, so only the shared library gets them.
    """

    link: Callable[[Zig, str, Mapping[str, str], Sequence[str], Sequence[str]], None]
    # By their keys in the manifest.
    libraries: Mapping[str, str]
    # The command that builds the C example.
    example: str
    # Inside a library.
    max_weight_bytes: int
    # Whether a library can open a file by itself.
    has_files: bool = True
    # Beside the one for Python.
    loaders: tuple[str, ...] = ()

    def files(self, name: str) -> dict[str, str]:
        return {key: pattern.format(name) for key, pattern in self.libraries.items()}


SYSTEMS = {
    "linux": System(
        linux.link,
        {"library": "lib{}.so", "static_library": "lib{}.a"},
        "cc example.c lib{}.a -lm -pthread -o example && ./example",
        # Code reaches its data by offsets of 32 bits.
        max_weight_bytes=2**31 - 2**27,
    ),
    "macos": System(
        macos.link,
        {"library": "lib{}.dylib", "static_library": "lib{}.a"},
        "cc example.c lib{}.a -o example && ./example",
        # Clang counts an array's elements in 32 bits.
        max_weight_bytes=2**31 - 2**27,
    ),
    "windows": System(
        windows.link,
        {"library": "{}.dll", "import_library": "{}.lib", "static_library": "{}_static.lib"},
        "cl example.c {}.lib && example",
        # An image, with its code, ends at 2 GiB.
        max_weight_bytes=2**31 - 2**27,
    ),
    "wasi": System(
        wasm.link,
        {"library": "{}.wasm", "static_library": "lib{}.a"},
        "zig cc -target wasm32-wasi example.c lib{}.a -o example.wasm && wasmtime --dir . example.wasm",
        # Browsers refuse a module of more than 1 GiB.
        max_weight_bytes=2**30 - 2**26,
        has_files=False,
        loaders=("opforge_bundle.mjs",),
    ),
}
