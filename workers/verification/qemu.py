"""Run a Linux library for another CPU, in a small program under QEMU."""

import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from opforge.errors import OpforgeError
from opforge.manifest import Manifest
from opforge.plugin import Target
from workers.compiler.zig import TEMPLATES, Zig
from workers.verification.buffers import Layout, Reply, guarding, output_ranks
from workers.verification.verdict import NotRun, Run

DEBIAN_NAMES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "armhf"}


def qemu_command(target: Target) -> list[str]:
    """Raises NotRun with what to install."""
    name, *options = target.emulator
    if not (program := shutil.which(name) or shutil.which(f"{name}-static")):
        raise NotRun(f"install {name} (Debian's qemu-user) to emulate it")
    triple = target.zig_triple.partition(".")[0]
    # An installed C library comes before a cross compiler's, whose loader would find the installed one's files.
    for root, libraries in (("/", f"/usr/lib/{triple}"), (f"/usr/{triple}", f"/usr/{triple}/lib")):
        if any(Path(libraries).glob("ld-linux*")):
            return [program, *options, "-L", root]
    package = f"libc6-{DEBIAN_NAMES.get(target.machine, target.machine)}-cross"
    raise NotRun(f"install its C library in /usr/{triple} (Debian's {package}) to emulate it")


def runner(target: Target, zig_cache: Path) -> Path:
    def make(zig: Zig) -> None:
        helpers = ["-fcompiler-rt"] * (target.pointer_bytes == 4)
        zig.build("exe", "-lc", *helpers, "--name", "runner", TEMPLATES / "runner.c")

    return Zig(target, zig_cache, zig_cache).once("runner", make)


@contextmanager
def in_runner(command: Sequence[str | Path], folder: Path, manifest: Manifest, threads: int) -> Iterator[Run]:
    """`command` starts runner.c."""
    ranks, emulator = output_ranks(manifest), Path(command[0]).name
    arguments = [*command, f"./{manifest.library}", manifest.name, str(threads)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(arguments, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        assert process.stdin and process.stdout
        orders, replies = process.stdin, process.stdout

        def send(array: np.ndarray) -> None:
            with suppress(BrokenPipeError):  # The next read says why.
                orders.write(array.data)
                orders.flush()

        def receive(array: np.ndarray) -> np.ndarray:
            if replies.readinto(array.data) != array.nbytes:  # type: ignore[attr-defined]
                status, _ = process.wait(), log.seek(0)
                said = log.read()[-200:].decode("latin-1").strip()
                if status == -signal.SIGKILL:
                    raise OpforgeError("build_crashed", f"{emulator} was killed, as when memory runs out")
                # Our code has no assertions, so that is the emulator's own fault.
                raise (NotRun if "Assertion" in said else RuntimeError)(f"{emulator} ended with {status}: {said}")
            return array

        def reply() -> Reply:
            status, *shapes = (receive(np.empty(count, "int64")).tolist() for count in (1, *ranks))
            return status[0], shapes

        def set_dims(dims: list[int]) -> Reply:
            send(np.array([0, *dims], "int64"))
            return reply()

        def run_in_place(layout: Layout, block: np.ndarray) -> Reply:
            send(np.array([layout.size, *(start for start, _ in layout.spans)], "int64"))
            send(block)
            receive(block)
            return reply()

        try:
            try:
                if (greeting := receive(np.empty(1, "int64"))).any():
                    raise RuntimeError(f"{emulator} said: {(greeting.tobytes() + replies.read(200)).decode('latin-1')}")
            except RuntimeError as error:
                raise NotRun(str(error)) from None
            send(np.array([len(manifest.inputs), len(ranks), len(manifest.dims or ()), *ranks], "int64"))
            yield guarding(manifest, set_dims, run_in_place, lambda: send(np.array([-1], "int64")))
        finally:
            with suppress(BrokenPipeError):
                orders.close()
            replies.close()
            process.wait()
