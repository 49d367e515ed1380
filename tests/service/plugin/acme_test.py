"""A plugin whose kernels misbehave on purpose, each for one size of input."""

import os
import signal
import subprocess

from tvm import te

from opforge.plugin import Declined, Registry

WRONG, CRASHES, HANGS, SHOWS_ENVIRONMENT = 7001, 7002, 7003, 7004

registry = Registry()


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
    return te.compute(x.shape, lambda i: te.exp(x[i]) + (1.0 if size == WRONG else 0.0))


@registry.kernel("acme_exp", device="cpu", ops=["exp"], compute=misbehave)
def score(call, target):
    return (
        99
        if call.inputs[0].shape in [(size,) for size in range(WRONG, SHOWS_ENVIRONMENT + 1)]
        else Declined("not mine")
    )
