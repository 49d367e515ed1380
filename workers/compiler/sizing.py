"""The C that computes a library's symbolic sizes: all that follow from its dimensions, and those of its copies."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from opforge.graph import Instruction, Program, Tensor
from ops.ir.dimensions import Dim, Symbol, elements_of, is_static, least, symbols_of, tensors_of
from ops.ir.size_evaluation import Evaluator
from ops.ir.sizes import Dimension, bound_from_dims, follows_from_dims
from ops.ir.storage import Arena

FORMULAS = {
    "add": "(uint64_t){} + (uint64_t){}",
    "equal": "{} == {}",
    "floor_divide": "floor_divide({}, {})",
    "less": "{} < {}",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
    "multiply": "(uint64_t){} * (uint64_t){}",
    "scaled": "scaled({}, {})",
    "where": "{} ? {} : {}",
}
MIN_DIMS_OF_A_SUM = 3


@dataclass(frozen=True)
class Ranges:
    """A library's dimensions, and the truths that must hold of them.

    The last ones may be the lengths of its state, which no caller sets. `next_lengths` has what a run makes of each.
    """

    dims: Sequence[Dimension] = ()
    constraints: Sequence[Dim] = ()
    next_lengths: Sequence[Dim] = ()
    # They hold where an oracle has room for the tensors that the library never stores.
    oracle_limits: Sequence[Dim] = ()

    @property
    def given(self) -> Sequence[Dimension]:
        return self.dims[: len(self.dims) - len(self.next_lengths)]

    @property
    def lengths(self) -> Sequence[Dimension]:
        return self.dims[len(self.given) :]

    def sizes_at(self, values: Sequence[int]) -> Evaluator:
        return Evaluator(lambda symbol: values[symbol.operands[1]] // self.dims[symbol.operands[1]].step)

    def accepts(self, values: Sequence[int]) -> bool:
        return all(map(self.sizes_at(values), self.constraints))

    def has_lengths(self, truth: Dim) -> bool:
        return any(position >= len(self.given) for position in positions_in(truth))

    def nearest(self, values: Sequence[int], held: Collection[int] = ()) -> list[int] | None:
        """These sizes or, where one must match the sum of others, these with one mended that is not `held`."""
        at = self.sizes_at(values)
        broken = next((each for each in self.constraints if not at(each)), None)
        if broken is None:
            return list(values)
        if len(positions_in(broken)) < MIN_DIMS_OF_A_SUM and not self.has_lengths(broken):
            return None
        sides = sorted(
            (each for each in symbols_of(broken) if each.op in ("equal", "less")), key=lambda each: each.rank
        )
        gaps = [at(each.operands[0]) - at(each.operands[1]) for each in sides]
        for position, gap, sign in product(reversed(positions_in(broken)), gaps, (1, -1)):
            own, size = self.dims[position], values[position] + sign * gap
            mended = [*values[:position], size, *values[position + 1 :]]
            if position not in held and size in range(own.min, own.max + 1, own.step) and self.accepts(mended):
                return mended
        return None

    def within_oracle_limits(self, values: Sequence[int]) -> list[int] | None:
        """These sizes, or smaller ones."""
        while not all(map(self.sizes_at(values), self.oracle_limits)):
            smaller = [max(n // x.step * 3 // 4 * x.step, x.min) for x, n in zip(self.dims, values, strict=True)]
            if smaller == values:
                return None
            values = smaller
        return self.nearest(values)

    @property
    def at_start(self) -> list[int]:
        """Those of a new context."""
        return [*(each.max for each in self.given), *[0] * len(self.lengths)]

    def first_run(self, values: Sequence[int]) -> list[int] | None:
        """The nearest that a new context runs at."""
        return self.nearest(
            [*values[: len(self.given)], *[0] * len(self.lengths)], range(len(self.given), len(self.dims))
        )

    @property
    def usual(self) -> list[int]:
        """The typical sizes, if the model takes them."""
        return self.nearest([each.typical for each in self.dims]) or self.first_run(self.at_start) or self.at_start


def positions_in(*sizes: Dim) -> list[int]:
    """Of the dimensions that they follow from."""
    return sorted(symbol.operands[1] for symbol in elements_of(*sizes))


class _Function:
    def __init__(self, head: str, element: Callable[[Symbol], str]) -> None:
        self.lines = [f"static {head} {{"]
        operations = {name: partial(self._bound, formula) for name, formula in FORMULAS.items()}
        self._evaluate = Evaluator(lambda symbol: self._bound(element(symbol)), operations)

    def _bound(self, formula: str, *operands: Any) -> str:
        name = f"size{len(self.lines)}"
        self.lines.append(f"const int64_t {name} = {formula.format(*map(_literal, operands))};")
        return name

    def value(self, size: Dim) -> str:
        return _literal(self._evaluate(size))

    def returning(self, value: str) -> str:
        return "\n    ".join([*self.lines, f"return {value};"]) + "\n}"


def _literal(operand: Any) -> str:
    if isinstance(operand, int):
        return f"(int64_t){operand % 2**64}ull"
    return f"{operand.hex()}f" if isinstance(operand, float) else operand


def measuring(name: str, instruction: Instruction) -> str:
    """The function that gives its operand."""
    sources = tensors_of(instruction.operand)

    def element(symbol: Symbol) -> str:
        tensor, position = symbol.operands
        slot = len(instruction.buffers) - len(sources) + sources.index(tensor)
        value = f"((const {tensor.dtype.storage}_t *)buffers[{slot}])[{position}]"
        return f"minimum(maximum({value}, {_literal(symbol.low)}), {_literal(symbol.high)})"

    function = _Function(f"int64_t {name}(void *const *buffers)", element)
    return function.returning(function.value(instruction.operand))


class SizeTable:
    """The sizes that `set_dims` leaves in a context. The dimensions come first, counted in steps."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        self._sizes: list[Dim] = [each.size // each.step for each in ranges.dims]
        self._numbers: dict[Dim, int] = {}

    def number_of(self, size: Dim) -> int:
        if size not in self._numbers:
            self._numbers[size] = self.first_of([size])
        return self._numbers[size]

    def first_of(self, sizes: Sequence[Dim]) -> int:
        """They lie side by side, each as far as the dimensions bound it."""
        self._sizes += map(bound_from_dims, sizes)
        return len(self._sizes) - len(sizes)

    def described(self, program: Program, arena: Arena, in_order: Sequence[Tensor]) -> dict[str, Any]:
        """The fields of the plan's `Sizing`."""

        def if_ever_empty(port: Tensor) -> int:
            return self.number_of(port.size) if may_be_empty(port) else -1

        return {
            "at_start": self._ranges.at_start,
            "given_count": len(self._ranges.given),
            "capacities": [each.max for each in self._ranges.lengths],
            "next_lengths": self.first_of(self._ranges.next_lengths),
            "buffers": [(self.number_of(bound_from_dims(each.nbytes)), *arena.lives[each]) for each in in_order],
            "inputs": list(map(if_ever_empty, program.ports)),
            "outputs": list(map(if_ever_empty, program.outputs)),
            "repeats": [-1 if each.repeats is None else self.number_of(each.repeats) for each in program.regions],
            "size_count": len(self._sizes),
        }

    def functions(self, number: int) -> list[str]:
        """Those of the plan's `Sizing`, once it has all its sizes."""
        ranges = self._ranges
        accepts, fits = (self._of_dims(f"int {name}{number}(const int64_t *dims)") for name in ("accepts", "fits"))
        for each in ranges.given:
            given = f"dims[{each.position}]"
            accepts.lines.append(
                f"if ({given} < {each.min} || {given} > {each.max} || {given} % {each.step}) return 0;"
            )
        for truth in ranges.constraints:
            # A run may start with no call of set_dims, and a reset may follow one.
            is_left = ranges.has_lengths(truth) or not ranges.sizes_at(ranges.at_start)(truth)
            for function in [accepts] * (not ranges.has_lengths(truth)) + [fits] * is_left:
                function.lines.append(f"if (!{function.value(truth)}) return 0;")
        compute = self._of_dims(f"void compute_sizes{number}(const int64_t *dims, int64_t *sizes)")
        values = list(map(compute.value, self._sizes))
        compute.lines += (f"sizes[{at}] = {value};" for at, value in enumerate(values))
        return [accepts.returning("1"), fits.returning("1"), compute.returning("")]

    def _of_dims(self, head: str) -> _Function:
        dims = self._ranges.dims
        return _Function(head, lambda symbol: f"dims[{symbol.operands[1]}] / {dims[symbol.operands[1]].step}")


def may_be_empty(port: Tensor) -> bool:
    return not is_static(port.size) and follows_from_dims(port.size) and least(port.size) == 0
