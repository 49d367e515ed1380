"""What code can be built for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, eq=False)
class Target:
    """An instruction set to build for. Schedules take their tile sizes from it."""

    name: str
    device: str
    summary: str
    machine: str
    llvm: Mapping[str, Any]
    zig_triple: str
    vector_bytes: int
    vector_registers: int
    # As /proc/cpuinfo spells them.
    cpu_flags: frozenset[str]
    has_fma: bool
    has_float16: bool
    l1_bytes: int = 32 * 1024
    l2_bytes: int = 512 * 1024
    # Why this machine cannot build for the device, or has none. A worker asks, so neither may leave a thread running.
    why_no_compiler: Callable[[], str | None] = lambda: None
    why_no_device: Callable[[], str | None] = lambda: None
    # What users should know before they rely on it, such as that it is untested.
    caveat: str | None = None
    # Whether one instruction rounds a vector to whole numbers.
    has_rounding: bool = True
    # The most vectors that an elementwise loop takes in one step.
    interleave: int = 4
    # Whether float32 arithmetic may take a denormal for zero.
    flushes_denormals: bool = False
    # What runs its code on another machine: QEMU with its options, or `wasmtime`.
    emulator: tuple[str, ...] = ()
    # Whether its further instructions have been run on a real CPU. Until then, `host` does not pick it.
    has_met_hardware: bool = True
    # A library for a mixed fleet has code for each of these, the richest first, and picks one in `create`.
    variants: tuple["Target", ...] = ()
    # In such a library, the richest variant. All read one copy of the weights.
    shares_weights_of: "Target | None" = None

    @property
    def system(self) -> str:
        """`linux`, `macos`, `windows` or `wasi`."""
        return self.zig_triple.split("-")[1].partition(".")[0] if self.zig_triple else "linux"

    @property
    def architecture(self) -> str:
        """`machine` as Linux names it."""
        return {"AMD64": "x86_64", "arm64": "aarch64"}.get(self.machine, self.machine)

    @property
    def pointer_bytes(self) -> int:
        return 8 if "64" in self.machine else 4


@dataclass(frozen=True)
class Ability:
    """What a worker can do for a target. `reason` says why it cannot build for it, or else why it cannot run it."""

    builds: bool
    runs: Literal["native", "emulated"] | None = None
    reason: str | None = None
