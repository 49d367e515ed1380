"""What a worker says of each target, and what a target refuses. tests/e2e/devices runs their code."""

import platform
from dataclasses import replace

import pytest

from opforge import InputError
from opforge.targets import Ability
from ops.plugins import load_registry
from tests.support.building import HOST, values
from workers.compiler.systems import SYSTEMS
from workers.verification.abilities import abilities, ability


def test_a_worker_builds_for_every_cpu_and_says_why_it_cannot_run_one(monkeypatch):
    monkeypatch.setenv("PATH", "")
    found = abilities(load_registry())
    assert all(found[target.name].builds for target in load_registry().devices["cpu"].targets)
    assert (found[HOST], found["wasm32"]) == (Ability(True, "native"), Ability(True, "emulated"))
    advice = "install qemu-riscv64 (Debian's qemu-user) to emulate it"
    assert found["riscv64"] == Ability(
        True, None, f"the worker is {platform.machine()} and cannot run riscv64 code; {advice}"
    )
    assert found["windows-x86-64"] == Ability(True, None, "the worker runs Linux, and cannot run windows-x86-64 code")


def test_an_emulator_needs_the_c_library_and_reaches_no_device():
    target = replace(load_registry().target("riscv64"), emulator=("true",))
    assert ability(replace(target, device="opencl")).reason.endswith("cannot run riscv64 code")
    assert "install its C library in /usr/z80-linux-gnu" in ability(replace(target, zig_triple="z80-linux-gnu")).reason


def test_an_emulator_that_does_not_start_leaves_the_build_unverified(forge, monkeypatch):
    for module in ("abilities", "libraries"):
        monkeypatch.setattr(
            f"workers.verification.{module}.qemu_command", lambda _: ["sh", "-c", "echo old >&2; exit 1"]
        )
    verification = forge.op("abs", values(5), target="riscv64").manifest.verification
    assert (verification.status, verification.reason) == ("not_run", "sh ended with 1: old")


@pytest.mark.parametrize("target", ["armv7", "wasm32"])
def test_a_32_bit_target_refuses_what_it_cannot_address_or_count(forge, target):
    with pytest.raises(InputError, match=f"working memory take 2,048 MiB, and {target} has room for 1,920"):
        forge.spec(op="abs", inputs=[{"shape": [2**28]}], target=target)
    source = (
        "def f(x):\n    return compute((1,), lambda i: sum(x[(r + s) % 3] for r in range(2**16) for s in range(2**16)))"
    )
    with pytest.raises(InputError, match=f"4294967296 terms, and {target} counts to"):
        forge.spec(source=source, inputs=[{"shape": [3]}], target=target)


def test_weights_that_a_system_could_not_load_are_not_embedded(forge, monkeypatch):
    monkeypatch.setitem(SYSTEMS, "wasi", replace(SYSTEMS["wasi"], max_weight_bytes=8))
    spec = {"op": "subtract", "inputs": [{"shape": [3]}, {"value": [1, 2, 3]}], "target": "wasm32"}
    with pytest.raises(InputError, match=r'the weights take .* a library for wasm32 holds .*; use "file"'):
        forge.spec(**spec, weights="embedded")
    assert forge.spec(**spec).manifest.weights == "subtract.weights"
