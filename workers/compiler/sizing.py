"""The C that computes a library's symbolic sizes: all that follow from its dimensions, and those of its copies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from opforge.graph import Instruction, Program, Tensor
from ops.ir.dimensions import Dim, Symbol, is_static, least, tensors_of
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


@dataclass(frozen=True)
class Ranges:
    """The dimensions that a caller sets, and the truths that must hold of them."""

    dims: Sequence[Dimension] = ()
    constraints: Sequence[Dim] = ()

    def sizes_at(self, values: Sequence[int]) -> Evaluator:
        return Evaluator(lambda symbol: values[symbol.operands[1]] // self.dims[symbol.operands[1]].step)

    def accepts(self, values: Sequence[int]) -> bool:
        return all(map(self.sizes_at(values), self.constraints))

    @property
    def usual(self) -> list[int]:
        """The typical sizes, if the model takes them."""
        typical = [each.typical for each in self.dims]
        return typical if self.accepts(typical) else [each.max for each in self.dims]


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
            "largest": [each.max for each in self._ranges.dims],
            "buffers": [(self.number_of(bound_from_dims(each.nbytes)), *arena.lives[each]) for each in in_order],
            "inputs": list(map(if_ever_empty, program.ports)),
            "outputs": list(map(if_ever_empty, program.outputs)),
            "repeats": [-1 if each.repeats is None else self.number_of(each.repeats) for each in program.regions],
            "size_count": len(self._sizes),
        }

    def computing(self, name: str) -> str:
        dims = self._ranges.dims
        function = _Function(
            f"int {name}(const int64_t *dims, int64_t *sizes)",
            lambda symbol: f"dims[{symbol.operands[1]}] / {dims[symbol.operands[1]].step}",
        )
        for each in dims:
            given = f"dims[{each.position}]"
            function.lines.append(
                f"if ({given} < {each.min} || {given} > {each.max} || {given} % {each.step}) return 0;"
            )
        for truth in self._ranges.constraints:
            function.lines.append(f"if (!{function.value(truth)}) return 0;")
        # Only then, since a caller may pass sizes that `output_shape` gave.
        values = list(map(function.value, self._sizes))
        function.lines += (f"sizes[{number}] = {value};" for number, value in enumerate(values))
        return function.returning("1")


def may_be_empty(port: Tensor) -> bool:
    return not is_static(port.size) and follows_from_dims(port.size) and least(port.size) == 0
