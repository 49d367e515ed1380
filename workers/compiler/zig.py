"""Run Zig, which brings a C compiler and a linker for every target."""

import hashlib
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import ziglang

from opforge.errors import OpforgeError
from opforge.plugin import Target
from workers.toolchain import toolchain_hash

ZIG = Path(ziglang.__file__).parent / "zig"
TEMPLATES = Path(__file__).parent / "templates"
C_FLAGS = ("-O2", "-fno-unroll-loops", "-g0", "-fPIC", "-fno-sanitize=all", "-fno-stack-protector")
# An object would otherwise hold its temporary path, and global stubs for MinGW's linker.
WINDOWS_FLAGS = ("-Xclang", "-object-file-name=-", "-fno-auto-import")
# Without a compiler runtime, a first link takes under a second.
RELEASE = ("-OReleaseFast", "-fstrip", "-fno-compiler-rt", "-fno-ubsan-rt")


@dataclass(frozen=True)
class Zig:
    """It works in `folder`. Paths should be relative, so that none ends up in a library."""

    target: Target
    folder: Path
    cache: Path

    def __call__(self, *arguments: str | Path) -> None:
        # Only the C library's stubs go to the lasting cache.
        environment = {"ZIG_GLOBAL_CACHE_DIR": str(self.cache.resolve()), "ZIG_LOCAL_CACHE_DIR": "zig-cache"}
        environment["TMPDIR"] = str(self.folder.resolve())
        done = subprocess.run(
            [ZIG, *arguments], cwd=self.folder, env=environment, capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise OpforgeError("link_failed", f"zig {arguments[0]} ended with {done.returncode}: {done.stderr[-2000:]}")

    def cc(self, *arguments: str | Path) -> None:
        for_windows = WINDOWS_FLAGS if self.target.system == "windows" else ()
        self("cc", "-target", self.target.zig_triple, *C_FLAGS, *for_windows, *arguments)

    def build(self, kind: str, *arguments: str | Path) -> None:
        self(f"build-{kind}", "-target", self.target.zig_triple, *RELEASE, *arguments)

    def once(self, file: str, make: Callable[["Zig"], None]) -> Path:
        """A file that depends on the platform alone. `make` writes it in a folder of its own, unless it is cached."""
        facts = (toolchain_hash(), self.target.zig_triple)
        path = self.cache.resolve() / "opforge" / hashlib.sha256(" ".join(facts).encode()).hexdigest()[:16] / file
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                make(replace(self, folder=Path(folder)))
                Path(folder, file).rename(path)
        return path
