"""A product of two operands that hold bfloat16 values takes their 16 bits."""

from collections import Counter
from typing import Any

import numpy as np
from tvm import te

from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Definition, Registry
from ops.ir.control import every_call
from ops.library import tensors
from ops.library.computes import PrimExpr, constant, dtype_of, elementwise, primitive, shape_of, value_of
from ops.library.narrow_products import Windows, dense_along, in_whole_steps
from ops.library.onnx.convolutions import with_bias
from ops.passes.graph_editor import GraphEditor


def _widened(value: PrimExpr) -> PrimExpr:
    return value if dtype_of(value).is_float else primitive("bfloat16_from_bits", value, dtype="float32")


def _conv(x: te.Tensor, w: te.Tensor, b: te.Tensor | None = None, **attrs: Any) -> te.Tensor:
    filters = constant(np.ascontiguousarray(np.moveaxis(value_of(w, "w"), 1, -1)))
    return with_bias(Windows(x, shape_of(w)[2:], 0, **attrs).sums(_widened, filters), b)


def _matmul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return tensors.matmul(*in_whole_steps(dense_along(a, range(a.ndim)), b), factor=_widened)


def _rounded(x: te.Tensor) -> te.Tensor:
    return elementwise(lambda value: primitive("bfloat16_operand", value, dtype="uint16"), x)


CONV, MATMUL = Definition("bfloat16_conv", _conv), Definition("bfloat16_matmul", _matmul)
BITS = Definition("bfloat16_bits", _rounded)


def has_bfloat16(graph: Graph) -> bool:
    return any(x and x.dtype == "bfloat16" for call in every_call(graph) for x in call.inputs)


def with_bfloat16_products(graph: Graph, registry: Registry, narrows_activations: bool) -> Graph:
    """Without an instruction for such products, activations stay float32, and only the weights are narrow."""
    fuser = _Fuser(graph, registry, narrows_activations)
    products: dict[str, Any] = {"batch_matmul": fuser.matmul, "onnx.Conv": fuser.conv, "onnx.Gemm": fuser.gemm}
    for call in graph.calls:
        fuser.node, rewrite = call.name, products.get(call.definition.name)
        is_rounded = rewrite and all(x and x.size and fuser.holds_bfloat16(x) for x in call.inputs[:2])
        fuser.keep(call, rewrite(call, *call.inputs) if rewrite and is_rounded else None)
    return fuser.finished()


class _Fuser(GraphEditor):
    def __init__(self, graph: Graph, registry: Registry, narrows_activations: bool) -> None:
        super().__init__(graph, registry)
        self._narrows, self._bits = narrows_activations, dict[Tensor, Tensor]()
        self._readers = Counter([*graph.results, *(x for call in graph.calls for x in call.inputs)])
        self._cast_from = {
            call.outputs[0]: call.inputs[0] for call in graph.calls if call.definition.name == "onnx.Cast"
        }

    def holds_bfloat16(self, x: Tensor) -> bool:
        if x.dtype != "float32":
            return False
        if x.value is not None:
            return not (x.value.view("uint32") & 0xFFFF).any()
        return (source := self._cast_from.get(x)) is not None and source.dtype == "bfloat16"

    def _right(self, x: Tensor) -> Tensor:
        if x.value is not None:
            return Tensor.constant(x.name, (x.value.view("uint32") >> 16).astype("uint16"))
        if x not in self._bits:
            # One rounding, straight from what the model's own Cast was given.
            narrow = self._cast_from[x]
            wide = self._cast_from.get(narrow) if narrow and self._readers[narrow] == 1 else None
            (self._bits[x],) = self.call(BITS, [wide if wide and wide.dtype == "float32" else x], {})
        return self._bits[x]

    def _left(self, x: Tensor) -> Tensor:
        return self._right(x) if self._narrows else x

    def conv(self, call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor | None:
        return None if w.value is None else self.call(CONV, [self._left(x), self._right(w), bias], call.attrs)[0]

    def matmul(self, call: Call, a: Tensor, b: Tensor) -> Tensor | None:
        if call.attrs["adj_x"] or call.attrs["adj_y"] or (b.value is None and not self._narrows):
            return None
        return self.call(MATMUL, [self._left(a), self._right(b)], {})[0]

    def gemm(self, call: Call, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor | None:
        if call.attrs.get("transA") or len(a.shape) != 2 or b.value is None:
            return None
        b = Tensor.constant(b.name, b.value.T) if call.attrs.get("transB") else b
        return self.as_gemm(call, self.call(MATMUL, [self._left(a), self._right(b)], {})[0], c)
