"""An activation between two quantisers is a function of one byte, and so a table of 256.

A table rounds exactly as the graph does. So it is the same in a build that has the integers on its way as outputs.
"""

from dataclasses import dataclass

import numpy as np
from tvm import te

from opforge.graph import Call, Tensor
from opforge.plugin import Definition
from ops.ir.dimensions import most
from ops.library.computes import compute, shape_of
from ops.passes.graph_editor import Operand
from ops.passes.quantization.grids import BYTES, Grid, Quantized
from ops.passes.quantization.integers import IntegerEditor

QUANTIZERS = {"onnx.DequantizeLinear", "onnx.QuantizeLinear"}
# Computing these is quicker than looking them up.
CHEAP = {
    *QUANTIZERS,
    "maximum",
    "minimum",
    *(f"onnx.{name}" for name in ("Add", "Clip", "Identity", "Mul", "Relu", "Sub")),
}
# Of two tensors. Requantisation would round these otherwise than a later table, which computes them again.
SUMS = {"onnx.Add", "onnx.Sub"}
MIN_ELEMENTS = 1024


def _look_up(table: te.Tensor, x: te.Tensor) -> te.Tensor:
    return compute(shape_of(x), lambda i: table(x(*i).astype("uint8").astype("int64")))


LOOK_UP = Definition("look_up", _look_up, dtypes=BYTES)


@dataclass(frozen=True)
class _Function:
    """Without a call, it is the byte's own value."""

    of: Quantized
    call: Call | None = None
    wants_table: bool = False


class Tables:
    def __init__(self, g: IntegerEditor) -> None:
        self._g = g
        self._functions: dict[Tensor, _Function] = {}
        self._values: dict[Tensor, Tensor] = {}

    def follow(self, call: Call) -> None:
        name, inputs, result = call.definition.name, list(filter(None, call.inputs)), call.outputs[0]
        varying = [x for x in inputs if x.value is None or x.size != 1]
        sources = [self._functions[x] for x in varying if x in self._functions and x.shape == result.shape]
        is_elementwise = call.definition.elementwise or name in QUANTIZERS
        if is_elementwise and len(sources) == len(varying) and len({each.of for each in sources}) == 1:
            is_sum = name in SUMS and len(sources) > 1
            wants_table = is_sum or name not in CHEAP or any(each.wants_table for each in sources)
            self._functions[result] = _Function(sources[0].of, call, wants_table)
        elif result in self._g.quantized:
            self._functions[result] = _Function(self._g.quantized[result])

    def looked_up(self, x: Tensor, grid: Grid) -> Tensor | None:
        """`x` on the grid, if it wants a table. The library computes the table, as it would `x`."""
        function = self._functions.get(x)
        if not (function and function.wants_table and most(x.size) >= MIN_ELEMENTS):
            return None
        for each in self._chain(x):
            self._values[each] = self._for_each_byte(self._functions[each])
        table = self._g.op("QuantizeLinear", *self._rounded_first(self._values[x], *grid.operands))
        return self._g.call(LOOK_UP, [table, function.of.integers], {})[0]

    def _chain(self, x: Tensor) -> list[Tensor]:
        """What has no values yet on the way to `x`, sources first."""
        needed, pending = set[Tensor](), [x]
        while pending:
            if (each := pending.pop()) in self._functions and each not in needed and each not in self._values:
                needed.add(each)
                pending += filter(None, call.inputs) if (call := self._functions[each].call) else ()
        return [each for each in self._functions if each in needed]

    def _for_each_byte(self, function: _Function) -> Tensor:
        if function.call is None:
            every = np.arange(256).astype(function.of.grid.dtype)
            return self._g.op("DequantizeLinear", every, *function.of.grid.operands)
        operands: list[Operand] = [
            x and (self._values[x] if x.value is None else x.value.reshape(())) for x in function.call.inputs
        ]
        if _quantizes_in_float32(function.call):
            operands = self._rounded_first(*operands)
        return self._g.twin(function.call, operands)[0]

    def _rounded_first(self, x: Operand, scale: Operand, zero_point: Operand = None) -> list[Operand]:
        """A quantiser's operands for the same result, in a form that requantisation leaves alone."""
        return [self._g.op("Round", self._g.op("Div", x, scale)), np.ones((), "float32"), zero_point]


def _quantizes_in_float32(call: Call) -> bool:
    if call.definition.name != "onnx.QuantizeLinear" or call.attrs.get("precision"):
        return False
    return all(x and x.dtype == "float32" for x in call.inputs[:2])
