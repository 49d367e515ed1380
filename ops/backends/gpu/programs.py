"""Build a device's parts of a graph: the text of their kernels, and the C that drives them from the host."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import jinja2
import numpy as np

from opforge.graph import Call, Driver, Graph, Program, Step, Tensor
from opforge.plugin import Kernel, Target
from ops.backends.gpu.code import STATUS
from ops.backends.gpu.lowering import launches_of
from ops.backends.gpu.memory import Blocks
from ops.backends.gpu.schedules.loops import Packer
from ops.ir.module import Module

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


@dataclass(frozen=True)
class Launch:
    kernel: int
    groups: int
    items: int
    arguments: list[Tensor | int]

    @property
    def buffers(self) -> list[Tensor]:
        return [each for each in self.arguments if isinstance(each, Tensor)]


@dataclass(frozen=True)
class Trip:
    """What the host does for one part."""

    uploads: list[Tensor]
    launches: list[Launch]
    downloads: list[Tensor]

    @property
    def checks(self) -> bool:
        return any(STATUS in launch.buffers for launch in self.launches)


def build(
    ending: str,
    encode: Callable[[str, Target], bytes],
    modules: Sequence[Module],
    kernels: Mapping[Call, Kernel],
    target: Target,
    prefix: str,
) -> list[Program]:
    """`encode` turns the kernels' source into what the driver loads. The bundle has it in a file with this ending."""
    (trips, texts), parts = _trips(modules), [module.part for module in modules]
    if not texts:
        # Every result is empty.
        return [Program((), (), part.inputs, part.outputs, 0) for part in parts]
    float64 = any("f64" in text for _, text in texts)
    source = TEMPLATES.get_template(f"{target.device}_prelude.h").render(float64=float64)
    source += "".join(f"\nKERNEL({items}) k{number}{text}" for number, (items, text) in enumerate(texts))
    code = Tensor.constant("kernels", np.frombuffer(encode(source, target), "uint8"))
    driver = _driver(f"{prefix}{target.device}", target.device, code, trips, float64)
    driver = replace(driver, listings={ending: source})

    def program(number: int, part: Graph, trip: Trip) -> Program:
        nodes = tuple(dict.fromkeys(call.name for call in part.calls))
        step = Step(f"{driver.name}_part{number}", (driver.state, *trip.uploads, *trip.downloads), 1, nodes)
        return Program((), (step,), part.inputs, part.outputs, 0, (driver,))

    return [program(number, *each) for number, each in enumerate(zip(parts, trips, strict=True))]


def _trips(modules: Sequence[Module]) -> tuple[list[Trip], list[tuple[int, str]]]:
    """And each distinct kernel's work-group size and text. Layers of one shape share theirs."""
    trips, packer, numbers = [], Packer(), dict[tuple[int, str], int]()
    for module in modules:
        launches = [
            Launch(numbers.setdefault((code.items, code.text()), len(numbers)), code.groups, code.items, code.arguments)
            for code in launches_of(module, packer)
        ]
        part, used = module.part, {buffer for launch in launches for buffer in launch.buffers}
        trips.append(Trip([t for t in part.inputs if t in used], launches, [t for t in part.outputs if t.size]))
    return trips, list(numbers)


def _driver(name: str, device: str, code: Tensor, trips: list[Trip], float64: bool) -> Driver:
    launches = [launch for trip in trips for launch in trip.launches]
    weights = dict.fromkeys(each for launch in launches for each in launch.buffers if each.value is not None)
    blocks = Blocks()
    for tensor in (STATUS, *weights):
        blocks.reserve(tensor)
    blocks.share([use for t in trips for use in (t.uploads, *(each.buffers for each in t.launches), t.downloads)])
    source = TEMPLATES.get_template("driver.c.jinja").render(
        name=name,
        device=device,
        float64=float64,
        sizes=blocks.sizes,
        block_of=blocks.numbers,
        weight_count=len(weights),
        trips=trips,
        launches=launches,
        first_launches=list(accumulate((len(trip.launches) for trip in trips), initial=0)),
    )
    return Driver(name, source, Tensor(name, (), "uint8"), (code, *weights))
