"""Slow tests of other CPUs and of devices. CI runs them, and `make test` does not."""

import os

import pytest

from ops.plugins import load_registry
from workers.verification.abilities import ability


def require_runnable(target):
    """CI installs the emulators, so there a missing one is a failure."""
    able = ability(load_registry().target(target))
    if not able.runs:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(able.reason)


@pytest.fixture(params=["aarch64", "armv7", "riscv64", "riscv64-v", "wasm32"])
def emulated(request):
    require_runnable(request.param)
    return request.param
