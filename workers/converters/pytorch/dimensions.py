"""The sizes that a program's inputs may have. Its graph holds for no others, so a request is kept within them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.errors import InputError, invalid
from opforge.specs import MAX_DIM_SIZE, ConvertOptions, DimRange, output_kind
from ops.ir.sizes import Assumption
from workers.converters.pytorch.guards import SIZE_OPERATORS, Axis, Guard, read_guards
from workers.converters.pytorch.program import Meta
from workers.converters.pytorch.symbols import Expression, Size
from workers.graph.types import TensorType

# PyTorch traces as if a size were 2 or more, and then runs the program on smaller ones too.
ASSUMED_MIN = 2
# A guard is tried at up to this many combinations of sizes.
MAX_TRIALS = 2**18
EXPORT_AGAIN = "or export the model again with other dynamic_shapes"


@dataclass(frozen=True)
class Sizes:
    """From `min` to `max`, those that leave `remainder` when divided by `step`."""

    min: int
    max: int | None
    step: int = 1
    remainder: int = 0
    symbol: str = ""

    def __str__(self) -> str:
        if self.min == self.max:
            return f"the size {self.min}"
        span = f"sizes from {self.min}" + (f" to {self.max}" if self.max is not None else "")
        return span + (f" in steps of {self.step}" if self.step > 1 else "")

    @property
    def least(self) -> int:
        return 0 if self.symbol and self.min <= ASSUMED_MIN else self.min

    def __contains__(self, size: int) -> bool:
        return self.least <= size <= (size if self.max is None else self.max) and size % self.step == self.remainder

    def narrowing(self, wanted: DimRange) -> DimRange | None:
        """A request need not repeat the file's min and step. No range can say that there is a remainder."""
        low, step = max(wanted.min, self.least), math.lcm(self.step, wanted.step)
        if self.remainder or wanted.max > (self.max or MAX_DIM_SIZE) or wanted.max - wanted.max % step < low:
            return None
        return DimRange(min=low, max=wanted.max, step=step, typical=wanted.typical and max(wanted.typical, low))


class Dimensions:
    """`ports` are the types of the inputs and the cuts, and `ranges` are by the request's names for their sizes.

    A size such as `2*s0 + 1` is a dimension of its own, and has that name.
    """

    def __init__(
        self, program: Mapping[str, Any], inputs: Mapping[str, Meta], cuts: Mapping[str, Meta], options: ConvertOptions
    ) -> None:
        self._constraints, self._given, self._sizes = (
            program["range_constraints"],
            options.dims or {},
            dict[str, Sizes](),
        )
        # A cache starts empty, and grows by a token at a time.
        self._has_state = isinstance(options.state, list)
        own = {name: each.type.with_shape(list(map(self._name, each.sizes))) for name, each in inputs.items()}
        own = {name: each.type for name, each in cuts.items()} | own
        self.ports, self.ranges = _as_requested(own, options), dict[str, DimRange]()
        self._own, self._asked = _by_axis(own), _by_axis(self.ports)
        self.assumptions, self._has_state = list[Assumption](), isinstance(options.state, list)
        for axis in self._own:
            self._check(axis)
        for guard in read_guards(program.get("guards_code", ()), self._own):
            self._keep_to(guard, may_refuse_ranges=output_kind(options.to) in ("native", "check"))

    def _name(self, size: Size) -> int | str:
        if not isinstance(size, Expression):
            return size
        (symbol,) = size.symbols
        offset, step = size.at({symbol: 0}), size.at({symbol: 1}) - size.at({symbol: 0})
        if step < 1 or size.at({symbol: 1009}) != 1009 * step + offset:
            raise ValueError(f"an input has the size {size.text}")
        name = f"{step}*" * (step > 1) + symbol + f" {'-+'[offset > 0]} {abs(offset)}" * bool(offset)
        low, high = (self._constraints[symbol][key] for key in ("min_val", "max_val"))
        high = None if high is None or high * step + offset > MAX_DIM_SIZE else int(high) * step + offset
        self._sizes[name] = Sizes(max(int(low or 0), 1) * step + offset, high, step, offset % step, symbol)
        return name

    def _wanted(self, axis: Axis) -> DimRange | int | None:
        size = self._asked[axis]
        return self.ranges.get(size, self._given.get(size)) if isinstance(size, str) else size

    def _check(self, axis: Axis) -> None:
        own, wanted = self._own[axis], self._wanted(axis)
        if own is None:  # Inside the model, where the file has no range.
            return
        sizes = self._sizes[own] if isinstance(own, str) else Sizes(own, own)
        if isinstance(wanted, int):
            fits = wanted in sizes
        elif not sizes.symbol or (wanted is None and sizes.max is None):
            fits = bool(sizes.symbol)
        else:
            found = sizes.narrowing(wanted or DimRange(min=1 if self._has_state else sizes.min, max=sizes.max or 0))
            self.ranges |= {str(self._asked[axis]): found} if found else {}
            fits = bool(found)
        if not fits:
            problem = f'axis {axis[1]} of "{axis[0]}" was exported for {sizes}, and the graph holds for no other'
            raise _bad_shape(f"{problem}; {'give it one of them' if sizes.remainder else 'keep to that'}")

    def _keep_to(self, guard: Guard, may_refuse_ranges: bool) -> None:
        """The range of a lone dimension is narrowed, if the sizes that are left form one."""
        wanted: dict[Axis, Any] = {axis: self._wanted(axis) for axis in guard.axes}
        ranged = {str(self._asked[axis]): each for axis, each in wanted.items() if isinstance(each, DimRange)}
        if None in wanted.values() or (ranged and self._relates_derived_sizes(guard)):
            return
        grids = dict(zip(ranged, np.meshgrid(*(_trials(each, len(ranged)) for each in ranged.values())), strict=True))
        sizes = {axis: grids.get(str(self._asked[axis]), each) for axis, each in wanted.items()}
        holds = np.asarray(guard.holds(sizes), bool)
        if holds.all():
            return
        if len(ranged) == 1:
            ((name, whole),) = ranged.items()
            if narrowed := _narrowed(whole, grids[name], holds):
                self.ranges[name] = narrowed
                return
        # No ranges can say that a mask spans a cache and the new tokens, so the library checks that.
        if len(ranged) + self._has_state > 2 and guard.takes_symbolic_sizes:
            named = {axis: each if isinstance(each, int) else self._asked[axis] for axis, each in wanted.items()}
            self.assumptions.append(
                lambda dims: guard.holds({x: dims.get(n, n) for x, n in named.items()}, SIZE_OPERATORS)
            )
        elif may_refuse_ranges or not ranged:
            failing = (
                f"{x}.shape[{at}] = {np.broadcast_to(n, holds.shape)[~holds][0]}" for (x, at), n in sizes.items()
            )
            problem = f"the export assumed that {guard.text[:300]}, which fails at {', '.join(failing)}"
            raise _bad_shape(f"{problem}; give sizes, or a min and a step, for which it holds")

    def _relates_derived_sizes(self, guard: Guard) -> bool:
        sizes = {self._sizes[own] for axis in guard.axes if isinstance(own := self._own[axis], str)}
        return len(sizes) > len({each.symbol for each in sizes})


def _as_requested(ports: Mapping[str, TensorType], options: ConvertOptions) -> dict[str, TensorType]:
    """What the request says of a dimension on one input holds on the others that have it."""
    asked = {
        x.name: x.shape
        for x in options.inputs
        if x.name in ports and x.shape and len(x.shape) == len(ports[x.name].named_shape)
    }
    pairs = (pair for name, shape in asked.items() for pair in zip(ports[name].named_shape, shape, strict=True))
    renamed: dict[Any, Any] = {own: size for own, size in pairs if isinstance(own, str) and size is not None}
    return {
        name: x.with_shape(asked.get(name) or [renamed.get(size, size) for size in x.named_shape])
        for name, x in ports.items()
    }


def _by_axis(ports: Mapping[str, TensorType]) -> dict[Axis, int | str | None]:
    return {(name, axis): size for name, port in ports.items() for axis, size in enumerate(port.named_shape)}


def _trials(whole: DimRange, dimensions: int) -> np.ndarray:
    """All its sizes, or as many as there is room for from both ends."""
    whole, half = whole.normalized(), int(MAX_TRIALS ** (1 / dimensions)) // 2 + 1
    sizes: Sequence[int] = range(whole.min, whole.max + 1, whole.step)
    return np.array([*sizes[:half], *sizes[half:][-half:]])


def _narrowed(whole: DimRange, sizes: np.ndarray, holds: np.ndarray) -> DimRange | None:
    """It keeps its max, but for the step."""
    if holds.sum() < 2:
        return None
    low, step = int(sizes[holds][0]), int(np.gcd.reduce(sizes[holds]))
    if not np.array_equal(holds, (sizes >= low) & (sizes % step == 0)):
        return None
    return DimRange(min=low, max=whole.max, step=step, typical=whole.typical and max(whole.typical, low))


def _bad_shape(problem: str) -> InputError:
    return invalid("bad_shape", "options.inputs", f"{problem}, {EXPORT_AGAIN}")
