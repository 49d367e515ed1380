"""Write a program's files: its code, the plan and weights that the runtime follows, the header and example."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opforge.errors import invalid
from opforge.graph import DIMS, SEED, TASK, Program, Tensor
from opforge.plugin import Target
from ops.ir.dimensions import Dim, is_static, most
from ops.ir.storage import Arena, aligned
from workers.compiler.compilation import Variant
from workers.compiler.rendering import template
from workers.compiler.sizing import Ranges, SizeTable, may_be_empty, measuring, positions_in
from workers.compiler.state import KeptTensor
from workers.compiler.systems import SYSTEMS
from workers.compiler.systems.linux import WEIGHTS_MARK
from workers.compiler.weights import Weights, WeightsFile, is_embedded, move_to_file
from workers.compiler.zig import TEMPLATES

# What a 32-bit process can count on.
MAX_32_BIT_BYTES = 2**31 - 2**27
# Each stands for a check in cpu_check.h, and for the older flags that its targets have.
CHECKED_FLAGS = (
    "avx2",
    "avx_vnni",
    "avx512f",
    "avx512_vnni",
    "avx512_bf16",
    "amx_tile",
    "neon",
    "asimddp",
    "i8mm",
    "v",
)
MAX_TASKS = 2**31 - 1
PLAN, HEADER, EXAMPLE = map(template, ("plan.c", "header.h", "example.c"))


def write_sources(
    variants: Sequence[Variant],
    ranges: Ranges,
    name: str,
    target: Target,
    work: Path,
    bundle: Path,
    weights_place: str,
    state: Sequence[KeptTensor] = (),
    timed: bool = False,
) -> WeightsFile | None:
    with (work / "weights.bin").open("wb") as file:
        weights = Weights(file, shares=len(variants) > 1)
        plans = [_plan(each, ranges, state, number, weights) for number, each in enumerate(variants)]
    weights_bytes, program = (work / "weights.bin").stat().st_size, variants[0].program
    _require_room(program, plans[0]["arena"], weights_bytes, target)
    embeds = is_embedded(weights_bytes, weights_place, target)
    weights_file = None if embeds else move_to_file(work / "weights.bin", bundle / f"{name}.weights")
    inputs, outputs = (list(map(_Largest.of, side)) for side in given_ports(program, state))
    interface: dict[str, Any] = {"name": name, "target": target.name, "inputs": inputs, "outputs": outputs}
    interface |= {"dims": ranges.given, "weights_file": weights_file, "has_files": SYSTEMS[target.system].has_files}
    # The largest sizes may not go together.
    example = None if ranges.accepts(ranges.at_start) else ranges.first_run([each.min for each in ranges.dims])
    interface |= {"has_state": bool(state), "example_dims": example and example[: len(ranges.given)]}
    room = {"weights_mark": WEIGHTS_MARK, "weights_bytes": weights_bytes, "leaves_room": target.system == "linux"}
    (work / "plan.c").write_text(PLAN.render(interface, plans=plans, timed=timed, **room))
    shutil.copyfile(TEMPLATES / "plan.h", work / "plan.h")
    for number, code in enumerate(code for each in variants for code in each.program.objects):
        (work / f"code{number}.o").write_bytes(code)
    for number, driver in enumerate(program.drivers):
        for ending, text in driver.listings.items():
            (bundle / f"{name}{ending}").write_text(text)
        (work / f"driver{number}.c").write_text(driver.source)
    (bundle / f"{name}.h").write_text(HEADER.render(interface))
    (bundle / "example.c").write_text(EXAMPLE.render(interface, command=SYSTEMS[target.system].example.format(name)))
    return weights_file


@dataclass(frozen=True, eq=False, kw_only=True)
class _Largest(Tensor):
    varies: bool

    @classmethod
    def of(cls, port: Tensor) -> "_Largest":
        return cls(port.name, tuple(map(most, port.shape)), port.dtype, varies=not is_static(*port.shape))


class _Slot(NamedTuple):
    """As in plan.h."""

    place: str
    number: int = 0
    offset: int = 0


def given_ports(program: Program, state: Sequence[KeptTensor]) -> list[tuple[Tensor, ...]]:
    """The inputs and the outputs that are no state."""
    return [side[: len(side) - len(state)] for side in (program.ports, program.outputs)]


def arena_bytes(program: Program, arena: Arena) -> int:
    """It stands in for a port that is empty."""
    ports = filter(may_be_empty, (*program.ports, *program.outputs))
    return max([arena.size, *(aligned(most(each.nbytes)) for each in ports)])


def local_bytes(program: Program, arena: Arena) -> int:
    """A thread keeps its own table of a repeated step's buffers there too."""
    repeated = (step for each in program.regions if each.repeats is not None for step in each.tasks[0])
    return arena.local_size + aligned(8 * max((len(step.buffers) for step in repeated), default=0))


def _plan(
    variant: Variant, ranges: Ranges, state: Sequence[KeptTensor], plan_number: int, weights: Weights
) -> dict[str, Any]:
    program, arena, regions = variant.program, variant.arena, variant.program.regions
    assert arena is not None
    sizes, in_order = SizeTable(ranges), sorted(arena.offsets, key=arena.offsets.__getitem__)
    in_arena = {tensor: number for number, tensor in enumerate(in_order)} if ranges.dims else arena.offsets
    places = {x: _Slot("ARENA", number=at) if ranges.dims else _Slot("ARENA", offset=at) for x, at in in_arena.items()}
    places |= {DIMS: _Slot("DIMS"), TASK: _Slot("TASK")}
    places |= {tensor: _Slot("LOCAL", offset=offset) for tensor, offset in arena.local.items()}
    places |= {tensor: _Slot("INPUT", number) for number, tensor in enumerate(program.ports)} | {SEED: _Slot("SEED")}
    places |= {tensor: _Slot("OUTPUT", number) for number, tensor in enumerate(program.outputs)}
    places |= {driver.state: _Slot("DRIVER", number) for number, driver in enumerate(program.drivers)}
    slots = list[_Slot]()

    def first_slot(buffers: Sequence[Tensor], shifts: Sequence[int] = ()) -> int:
        for buffer, shift in zip(buffers, shifts or repeat(0), strict=False):
            if buffer not in places:
                places[buffer] = _Slot("WEIGHTS", offset=weights.offset_of(buffer))
            slots.append(places[buffer]._replace(offset=places[buffer].offset + shift))
        return len(slots) - len(buffers)

    drivers = [(driver.name, first_slot(driver.constants)) for driver in program.drivers]
    measures = {
        number: f"measure{plan_number}_{number}"
        for number, each in program.instructions.items()
        if not is_static(each.operand)
    }
    instructions = {
        number: (
            each.action.upper(),
            first_slot(each.buffers),
            f"0, {measures[number]}" if number in measures else each.operand,
        )
        for number, each in program.instructions.items()
    }

    def tasks(count: Dim) -> int:
        return min(count, MAX_TASKS) if isinstance(count, int) else ~sizes.number_of(count)

    steps = [(step.symbol, first_slot(step.buffers, step.shifts), tasks(step.max_tasks)) for step in program.all_steps]
    varies = [bool(ranges.dims) and not is_static(*each.shape) for each in program.outputs]
    first_sizes = [sizes.first_of(x.shape) if own else -1 for x, own in zip(program.outputs, varies, strict=True)]
    kept = [
        _kept(each, offset, sizes, weights)
        for each, offset in zip(state, accumulate((x.nbytes for x in state), initial=0), strict=False)
    ]
    sizing = sizes.described(program, arena, in_order) if ranges.dims else None
    functions = [measuring(name, program.instructions[number]) for number, name in measures.items()]
    prefetched = dict.fromkeys(step.buffers[number] for step in program.all_steps for number in step.prefetched)
    return {
        "target": variant.target.name.partition("+")[0],
        "needs": [f"NEEDS_{flag.upper()}" for flag in CHECKED_FLAGS if flag in variant.target.cpu_flags],
        "arena": arena,
        "local_bytes": local_bytes(program, arena),
        "arena_bytes": arena_bytes(program, arena),
        "sizing": sizing,
        "functions": functions + (sizes.functions(plan_number) if sizing else []),
        "state": kept,
        "state_bytes": sum(each.nbytes for each in state),
        "state_dims": sum(1 << at for at in positions_in(*(n for each in state for n in each.before.shape))),
        "first_sizes": first_sizes,
        "scratch_bytes": program.scratch_bytes,
        "max_tasks": min(
            MAX_TASKS,
            max(
                [
                    1,
                    *(max(most(step.max_tasks), step.launched_tasks) for step in program.all_steps),
                    *(most(x.repeats or len(x.tasks)) for x in regions),
                ]
            ),
        ),
        "first_tasks": list(accumulate((len(region.tasks) for region in regions), initial=0)),
        "first_steps": list(accumulate((len(task) for region in regions for task in region.tasks), initial=0)),
        "symbols": {symbol: number for number, symbol in enumerate(dict.fromkeys(symbol for symbol, *_ in steps))},
        "steps": steps,
        "drivers": drivers,
        "instructions": instructions,
        "slots": slots,
        "prefetched": [(places[each].offset, each.nbytes) for each in prefetched if places[each].place == "WEIGHTS"],
        "real_shapes": [in_arena[output.real_shape] if output.real_shape else -1 for output in program.outputs],
    }


def _kept(state: KeptTensor, offset: int, sizes: SizeTable, weights: Weights) -> tuple[int, ...]:
    """The fields of a `Kept`."""
    initial, size = state.pair.initial, state.before.nbytes
    values = (
        None
        if initial is None
        else np.ascontiguousarray(np.broadcast_to(initial, state.before.shape), state.before.dtype)
    )
    start = (
        weights.offset_of(Tensor.constant(state.before.name, values))
        if values is not None and values.view("uint8").any()
        else -1
    )
    other = offset + (0 if state.in_place else state.buffer_bytes)
    return offset, other, start, size if is_static(size) else ~sizes.number_of(size)


def _require_room(program: Program, arena: Arena, weights_bytes: int, target: Target) -> None:
    buffers = sum(most(tensor.nbytes) for tensor in (*program.ports, *program.outputs))
    memory = weights_bytes + buffers + arena.size + arena.local_size + program.scratch_bytes
    if target.pointer_bytes == 4 and memory > MAX_32_BIT_BYTES:
        taken = f"the weights, buffers and working memory take {memory / 2**20:,.0f} MiB"
        problem = f"{taken}, and {target.name} has room for {MAX_32_BIT_BYTES / 2**20:,.0f}"
        raise invalid("tensor_too_large", "target", f"{problem}; use smaller shapes, or a 64-bit target")
