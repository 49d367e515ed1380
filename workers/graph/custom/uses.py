"""A function with one node's attrs, and the node that stands for it in a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from opforge.errors import InputError
from opforge.graph import Tensor
from opforge.plugin import DTYPES, Registry
from opforge.specs import Limits
from ops.dsl import oracle, tracing
from ops.dsl.oracle_ops import NoOracle
from ops.dsl.primitives import OutOfRange
from ops.dsl.source import Function
from ops.dsl.traced import TracedFunction
from ops.library.onnx import unsupported

DOMAIN, OP_TYPE = "opforge.custom", "Function"
# Of one evaluation, in values. A verification takes several, of every such node.
MAX_WORK = 2**31


@dataclass(eq=False)
class Use:
    function: Function
    attrs: Mapping[str, Any]
    # The positions of the optional inputs that the node leaves out. The methods take only the others.
    absent: Sequence[int]
    registry: Registry
    limits: Limits
    # What its traces have computed in, and the last refusal, whose line and column the job's error has.
    dtypes: set[str] = field(default_factory=set)
    refusal: InputError | None = None

    def trace(self, inputs: Sequence[Tensor]) -> TracedFunction:
        for tensor in (tensor for tensor in inputs if tensor.dtype not in DTYPES):
            raise unsupported(f"the dtype {tensor.dtype}")
        # A node may read one tensor twice.
        given: list[Tensor | None] = [Tensor(x.name, x.shape, x.dtype, x.value) for x in inputs]
        for position in self.absent:
            given.insert(position, None)
        try:
            traced = self._traced(given)
        except InputError as error:
            self.refusal = error
            raise
        self.dtypes.update(tensor.dtype for operation in traced.operations for tensor in operation.outputs)
        return traced

    def _traced(self, inputs: Sequence[Tensor | None]) -> TracedFunction:
        return tracing.trace(self.function, inputs, self.attrs, self.registry, self.limits)

    def evaluate(self, arrays: Sequence[np.ndarray], are_constant: Sequence[bool]) -> list[np.ndarray]:
        pairs = list(zip(arrays, are_constant, strict=True))
        traced = self.trace([Tensor("", a.shape, a.dtype.name, a if is_constant else None) for a, is_constant in pairs])
        traced = traced.unscheduled or traced
        try:
            if oracle.work(traced) > MAX_WORK:
                raise NoOracle("it would take NumPy too long")
            return oracle.evaluate(traced, [array for array, is_constant in pairs if not is_constant])
        except (OutOfRange, NoOracle) as error:
            raise InputError("bad_value", f"{self.function.name} cannot be evaluated on its inputs: {error}") from None


def custom_node(number: int, inputs: Sequence[str], outputs: Sequence[str], name: str) -> onnx.NodeProto:
    return helper.make_node(OP_TYPE, inputs, outputs, name, domain=DOMAIN, use=number)


def use_of(node: onnx.NodeProto, uses: Sequence[Use]) -> Use | None:
    return uses[node.attribute[0].i] if uses and node.domain == DOMAIN else None


def check_output_count(use: Use, given: int, names: Sequence[str]) -> None:
    if any(names[given:]):
        problem = f"it has {len(names)} outputs, and {use.function.name} returns {given}; return one for each"
        raise InputError("wrong_arity", problem)
