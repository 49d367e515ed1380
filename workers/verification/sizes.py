"""The sizes that a library with dynamic dimensions is verified at."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from opforge.loader import dims_of
from workers.compiler.sizing import Ranges
from workers.graph.model import Model

# Of one run. All kinds of inputs are tried within the first, and all dimensions at their largest within the second.
USUAL_FLOPS, MAX_FLOPS = 2**33, 2**36
EMULATION_COST = 16
# In steps: one that fills no vector or tile, and one that fills some and leaves a rest.
ODD_SPANS = {"odd, small": (2, 7), "odd": (17, 47)}
MAX_DRAWS = 200
Shapes = list[tuple[int, ...]]
NamedShape = Sequence[int | str | None]


@dataclass(frozen=True)
class Sized:
    """The shapes of all inputs. The label says what they are, and has the dimensions' sizes."""

    label: str
    shapes: Shapes


def named_shapes(model: Model) -> list[NamedShape]:
    return [each.named_shape for each in model.inputs.values()]


def sizes_to_try(
    ranges: Ranges, inputs: Sequence[NamedShape], flops: int = 0, budget: float = MAX_FLOPS
) -> list[Sized]:
    """The first is for all kinds of inputs. Each large one comes before a small one, which would read what it left.

    `flops` are those of the typical sizes, and are taken to grow with the inputs.
    """
    dims = ranges.dims
    if not dims:
        return []

    def shapes_at(sizes: Sequence[int]) -> Shapes:
        by_name: Mapping[object, int] = {each.name: size for each, size in zip(dims, sizes, strict=True)}
        return [tuple(n if isinstance(n, int) else by_name[n] for n in shape) for shape in inputs]

    def work(sizes: Sequence[int]) -> float:
        own, usual = (sum(map(math.prod, shapes_at(each))) for each in (sizes, [each.typical for each in dims]))
        return flops * own / max(usual, 1)

    def near(spans: Sequence[tuple[int, int]], rounding: Callable[[int], int] = int) -> list[int] | None:
        return next(filter(None, map(ranges.nearest, islice(_drawn(ranges, spans, rounding), MAX_DRAWS))), None)

    def around(sizes: Sequence[int]) -> list[int] | None:
        steps = [size // each.step for size, each in zip(sizes, dims, strict=True)]
        return ranges.nearest(sizes) or near([(n - 16, n + 16) for n in steps])

    least, largest = [each.min for each in dims], [each.max for each in dims]
    found: dict[str, list[int] | None] = {"largest": ranges.nearest(largest) or largest}
    if work(largest) > budget:
        found = {f"largest {x.name}": around([*least[:at], x.max, *least[at + 1 :]]) for at, x in enumerate(dims)}
    small, medium = (
        near([(x.min // x.step + a - 1, x.min // x.step + b) for x in dims], _odd) for a, b in ODD_SPANS.values()
    )
    found |= {
        "smallest": around(least),
        "typical": around([x.typical for x in dims]),
        "odd, small": small,
        "odd": medium,
    }
    found["odd, near the typical"] = near([(x.typical // x.step // 2, x.typical // x.step) for x in dims], _odd)
    for name, sizes in [(name, x) for name, x in found.items() if x and ranges.oracle_limits]:
        if (smaller := ranges.within_oracle_limits(sizes)) != sizes:
            found |= {name: None, f"{name} that the oracle has room for": smaller}
    kept = {name: x for name, x in found.items() if x and ("odd" not in name or work(x) <= USUAL_FLOPS)} or {
        "largest": largest
    }
    light = [name for name in kept if work(kept[name]) <= USUAL_FLOPS]
    first = "typical" if "typical" in light else max(light, key=lambda name: work(kept[name]), default=list(kept)[-1])
    labels = dict[tuple[int, ...], str]()
    for name in (first, *kept):
        labels.setdefault(tuple(kept[name]), name)
    return [
        Sized(f"{name} ({', '.join(f'{x.name} {n}' for x, n in zip(dims, sizes, strict=True))})", shapes_at(sizes))
        for sizes, name in labels.items()
    ]


def _odd(steps: int) -> int:
    return steps | 1


def _drawn(ranges: Ranges, spans: Sequence[tuple[int, int]], rounding: Callable[[int], int]) -> Iterator[list[int]]:
    """Ever less picky, since a model may need even sizes, or equal ones."""
    random = np.random.default_rng(3)
    for number in range(MAX_DRAWS):
        steps = [int(random.integers(low, high, endpoint=True)) for low, high in spans]
        steps = (
            list(map(rounding, steps)) if number < MAX_DRAWS // 4 else steps[:1] * len(steps) if number % 2 else steps
        )
        yield [min(max(n * each.step, each.min), each.max) for n, each in zip(steps, ranges.dims, strict=True)]


def outside_ranges(model: Model, shapes: Sequence[Sequence[int]]) -> str | None:
    """Why inputs of the right ranks do not have sizes that the request allows, if they do not."""
    ranged = {each.name for each in model.dims}
    ports = [
        {"name": name, "axes": [n if n in ranged else None for n in x.named_shape]} for name, x in model.inputs.items()
    ]
    try:
        dims_of({"inputs": ports, "dims": [vars(each) for each in model.dims]}, shapes)
    except ValueError as error:
        return str(error)
    return None
