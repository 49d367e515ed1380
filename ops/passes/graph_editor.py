"""Rebuild a graph call by call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Definition, Registry
from ops.library.calls import make_call
from ops.passes.dead_code import without_dead_calls

Operand = Tensor | np.ndarray | None


class GraphEditor:
    """Each call is kept, or has its result made by new ones. Those that lose their readers are dead code."""

    def __init__(self, graph: Graph, registry: Registry) -> None:
        self._graph, self._registry = graph, registry
        self._calls: list[Call] = []
        # The model's node that new calls belong to.
        self.node = ""

    def call(
        self,
        definition: Definition,
        operands: Sequence[Operand],
        attrs: Mapping[str, Any],
        outputs: int = 1,
        node: str = "",
    ) -> tuple[Tensor, ...]:
        node = node or self.node
        inputs = [Tensor.constant(node, x) if isinstance(x, np.ndarray) else x for x in operands]
        self._calls.append(make_call(node, definition, inputs, attrs, [f"{node}#{len(self._calls)}"] * outputs))
        return self._calls[-1].outputs

    def op(self, op_type: str, *operands: Operand, **attrs: Any) -> Tensor:
        return self.call(self._registry.definition(f"onnx.{op_type}"), operands, attrs)[0]

    def twin(self, call: Call, operands: Sequence[Operand]) -> tuple[Tensor, ...]:
        """The same op on other operands."""
        return self.call(call.definition, operands, call.attrs, len(call.outputs), call.name)

    def as_gemm(self, call: Call, product: Tensor, c: Tensor | None) -> Tensor:
        """The result of this call of Gemm, from its product."""
        alpha, beta = (np.array(call.attrs.get(name, 1), product.dtype) for name in ("alpha", "beta"))
        y = product if alpha == 1 else self.op("Mul", product, alpha)
        return self.op("Add", y, c if beta == 1 else self.op("Mul", c, beta)) if c and beta else y

    def keep(self, call: Call, made_anew: Tensor | None = None) -> None:
        """`made_anew` is the result of the last call that was added, which then gives this call's."""
        if made_anew:
            assert self._calls[-1].outputs == (made_anew,)
            call = replace(self._calls.pop(), outputs=call.outputs)
        self._calls.append(call)

    def finished(self, outputs: Sequence[Tensor] = ()) -> Graph:
        return without_dead_calls(
            replace(self._graph, calls=tuple(self._calls), outputs=tuple(outputs or self._graph.outputs))
        )
