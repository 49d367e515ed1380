"""A function of TVM code with one node's attrs."""

from collections.abc import Sequence
from dataclasses import dataclass

from opforge.graph import Tensor
from ops.dsl.traced import TracedFunction
from workers.graph.custom.uses import Use
from workers.tvm_code.tracing import Tracer


@dataclass(eq=False, kw_only=True)
class TvmUse(Use):
    tracer: Tracer

    def _traced(self, inputs: Sequence[Tensor | None]) -> TracedFunction:
        return self.tracer.trace(self.function, inputs, self.attrs).traced
