"""A device that works beside a CPU: it takes the nodes that it can run, and the CPU takes the rest."""

from __future__ import annotations

import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from opforge.graph import Call, Program
from opforge.targets import Target

if TYPE_CHECKING:
    from opforge.plugin import Kernel


@dataclass(frozen=True)
class Access:
    """What a driver needs in the sandbox, as patterns of absolute paths. Only a build that runs on it gets them."""

    readable: tuple[str, ...] = ()
    device_files: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Accelerator:
    """`build(parts, kernels, target, prefix)` gives a program for each part, with symbols that start with the prefix.

    The CPU works between the parts. A part's `inputs` come from the host's memory and its `outputs` go there. It may
    also read what an earlier part computed, which the device keeps. One `Driver` can serve all the programs.
    """

    name: str
    targets: tuple[Target, ...]
    build: Callable[[Sequence[Any], Mapping[Call, Kernel], Target, str], Sequence[Program]]
    # Why it cannot work beside this CPU target, if it cannot.
    why_not_beside: Callable[[Target], str | None] = lambda cpu: None
    # The target of this name, for a family with too many to list.
    unlisted_target: Callable[[str], Target | None] = lambda name: None
    access: Access = Access()
    # What a copied byte, and a trip to the device and back, cost in operations of the CPU.
    byte_cost: float = 4
    trip_cost: float = 200_000
    # As for a `Device`, and the most buffers that one function of such a module may read.
    takes_modules: bool = False
    max_buffers: int | None = None


def accelerator_target(name: str, device: str, summary: str, **fields: Any) -> Target:
    """`fields` may be `why_no_compiler`, `why_no_device`, `flushes_denormals` and `caveat`. The CPU gives the rest."""
    return Target(
        name=name,
        device=device,
        summary=summary,
        machine=platform.machine(),
        llvm={},
        zig_triple="",
        vector_bytes=0,
        vector_registers=0,
        cpu_flags=frozenset(),
        has_fma=False,
        has_float16=False,
        **fields,
    )


def paired(cpu: Target, own: Target) -> Target:
    """The CPU's instruction set, with the accelerator's device."""

    def why_no_device() -> str | None:
        is_foreign = (cpu.system, cpu.machine) != ("linux", platform.machine())
        return f"the worker has no {own.name} device beside {cpu.name}" if is_foreign else own.why_no_device()

    return replace(
        cpu,
        name=f"{cpu.name}+{own.name}",
        device=own.device,
        summary=own.summary,
        why_no_compiler=lambda: cpu.why_no_compiler() or own.why_no_compiler(),
        why_no_device=why_no_device,
        flushes_denormals=cpu.flushes_denormals or own.flushes_denormals,
        caveat=own.caveat or cpu.caveat,
    )
