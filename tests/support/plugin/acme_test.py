"""A plugin whose kernels misbehave on purpose, each for one size of input."""

import errno
import os
import signal
import subprocess
from pathlib import Path

from tvm import te

from opforge.plugin import Declined, Registry
from workers.compiler import zig

WRONG, CRASHES, HANGS, SHOWS_ENVIRONMENT, FILLS_THE_DISK, HANGS_IN_THE_LINKER = range(7001, 7007)

registry = Registry()


def hang_in_the_linker():
    """Zig's process for the shared library first waits for a `sleep` to be killed."""
    script, log = Path("zig").absolute(), Path("log.txt").absolute()
    if not script.exists():
        script.touch(0o755, exist_ok=False)  # Otherwise it only sets the dates, which the sandbox ignores.
        hang = f"sleep 600 >/dev/null 2>&1 & echo processes $$ $! >>{log}; wait"
        script.write_text(f'#!/bin/sh\nif [ "$1" = build-lib ]; then {hang}; fi\nexec {zig.ZIG} "$@"\n')
        zig.ZIG = script


def misbehave(x):
    size = int(x.shape[0])
    if size == CRASHES:
        os.kill(os.getpid(), signal.SIGSEGV)
    if size == HANGS:
        sleeper = subprocess.Popen(["sleep", "600"])
        print("processes", os.getpid(), sleeper.pid, flush=True)
        sleeper.wait()
    if size == SHOWS_ENVIRONMENT:
        print("environment", *os.environ, flush=True)
    if size == FILLS_THE_DISK:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if size == HANGS_IN_THE_LINKER:
        hang_in_the_linker()
    return te.compute(x.shape, lambda i: te.exp(x[i]) + (1.0 if size == WRONG else 0.0))


@registry.kernel("acme_exp", device="cpu", ops=["exp"], compute=misbehave)
def score(call, target):
    return (
        99
        if call.inputs[0].shape in [(size,) for size in range(WRONG, HANGS_IN_THE_LINKER + 1)]
        else Declined("not mine")
    )


@registry.define("acme.twice", reference=lambda x: x + x, ulps=0)
def twice(x: te.Tensor) -> te.Tensor:
    """An op that only a worker with this plugin can build"""
    return te.compute(x.shape, lambda *index: x[index] + x[index])
