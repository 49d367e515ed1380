"""ONNX ops that are recorded before they are emitted, so that those of two traces can be compared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from opforge.errors import InputError
from workers.graph.builder import GraphBuilder, Value

# The number of one of a script's values, or a constant.
Operand = int | np.ndarray


def inexpressible(reason: str) -> InputError:
    return InputError("unsupported_ops", f'it cannot be said in standard ops: {reason}; "to": "native" can build it')


@dataclass(frozen=True)
class Line:
    """`op` is an ONNX op's type, or a function that is called like a mapping."""

    op: str | Callable[..., Any]
    operands: tuple[Operand | None, ...]
    attrs: Mapping[str, Any]
    count: int

    @property
    def outline(self) -> tuple[Any, ...]:
        """All but the numbers in its constants."""
        operands = [(each.dtype, each.shape) if isinstance(each, np.ndarray) else each for each in self.operands]
        return self.op, operands, self.attrs, self.count


@dataclass
class Script:
    """Its values are numbered: the inputs first, and then each line's results."""

    value_count: int
    lines: list[Line] = field(default_factory=list)
    outputs: list[Operand] = field(default_factory=list)
    # The size of the largest tensor that the traced function itself would never hold.
    most_bytes: int = 0

    def add(self, op: str | Callable[..., Any], /, *operands: Operand | list[int], **attrs: Any) -> int:
        arrays = [np.array(each, "int64") if isinstance(each, list) else each for each in operands]
        return self.add_several(op, 1, arrays, attrs)[0]

    def add_several(
        self, op: str | Callable[..., Any], count: int, operands: Sequence[Operand | None], attrs: Mapping[str, Any]
    ) -> range:
        self.lines.append(Line(op, tuple(operands), attrs, count))
        self.value_count += count
        return range(self.value_count - count, self.value_count)


def replay(
    g: GraphBuilder, scripts: Sequence[Script], inputs: Sequence[Value], merged: Callable[[list[np.ndarray]], Value]
) -> list[Value]:
    """Emit scripts that have one outline. `merged` makes one value of what each has for a constant."""
    values = list(inputs)

    def value_of(operands: Sequence[Any]) -> Value | None:
        if isinstance(operands[0], np.ndarray):
            return merged(list(operands))
        return None if operands[0] is None else values[operands[0]]

    for lines in zip(*(script.lines for script in scripts), strict=True):
        line, operands = lines[0], [value_of(each) for each in zip(*(line.operands for line in lines), strict=True)]
        function = partial(g.op, line.op) if isinstance(line.op, str) else partial(line.op, g)
        result = function(*operands, **line.attrs)
        values += result if isinstance(result, list) else [result]
    return [value for each in zip(*(script.outputs for script in scripts), strict=True) if (value := value_of(each))]
