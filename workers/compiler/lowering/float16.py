"""Float16 nodes compute in float32 and pass float32 on, as in ONNX Runtime, so that no value overflows between them.

A node's results are still float16 tensors, each the Cast of a float32 one. The next node reads the float32 one, and
the Casts that nothing reads are dropped as dead code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from opforge.graph import Tensor
from ops.library.calls import Widened
from ops.requests import DEFAULT_OPSET
from workers.graph.folding import WITH_SUBGRAPHS, infer, is_standard

if TYPE_CHECKING:
    from workers.compiler.lowering.nodes import Lowering, Scope

FLOAT16, FLOAT32 = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
# These hand a tensor on as it is, or look only at its shape or its rounded bits.
LEFT_IN_FLOAT16 = WITH_SUBGRAPHS | {"BitCast", "Identity", "IsInf", "Optional", "OptionalGetElement", "Shape", "Size"}
LEFT_IN_FLOAT16 |= {"OptionalHasElement", "SequenceConstruct", "SequenceInsert", "SplitToSequence"}
# ONNX Runtime drops a Cast to float16 before arithmetic, and keeps it before these.
AFTER_ROUNDING = {"Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze"}
AFTER_ROUNDING |= {"Transpose", "Unsqueeze"}


@dataclass
class Float16Promotion:
    lowering: Lowering
    is_on: bool
    # For a float16 tensor: its value in float32, which a node computed or which a Cast makes of it.
    _wide: dict[Tensor, Tensor] = field(default_factory=dict)
    # For the result of the model's own Cast to float16: what it was given, in float32.
    _uncast: dict[Tensor, Tensor] = field(default_factory=dict)

    @property
    def caches(self) -> list[dict[Tensor, Tensor]]:
        return [self._wide, self._uncast]

    @contextmanager
    def turned_off(self) -> Iterator[None]:
        was_on, self.is_on = self.is_on, False
        try:
            yield
        finally:
            self.is_on = was_on

    def applies_to(self, node: onnx.NodeProto, inputs: Sequence[Any]) -> bool:
        if not self.is_on or node.domain not in ("", "com.microsoft") or node.op_type in LEFT_IN_FLOAT16:
            return False
        return any(map(_is_float16, inputs)) or (node.op_type == "Cast" and _target(node, inputs) == FLOAT16)

    def lower(self, node: onnx.NodeProto, inputs: Sequence[Any], scope: Scope, opset: int) -> list[Any]:
        has_schema = is_standard(node) and onnx.defs.has(node.op_type, opset)
        declared = [each.dtype for each in infer(node, inputs, opset)] if has_schema else [None] * len(node.output)
        if node.op_type in ("Cast", "CastLike"):
            source = self.widened(inputs[0], is_arithmetic=_target(node, inputs) == FLOAT16)
            results = self.lowering.lower(node, [source, *inputs[1:]], scope, opset)
            if _is_float16(results[0]):
                self._uncast[results[0]] = self._cast(source, FLOAT32)
            return results
        operands = [self.widened(each, node.op_type not in AFTER_ROUNDING) for each in inputs]
        results = self.lowering.lower(node, operands, scope, opset)
        pairs = zip(results, declared, strict=False)
        return [self.narrowed(each) if dtype in ("float16", None) else each for each, dtype in pairs]

    def widened(self, tensor: Any, is_arithmetic: bool = True) -> Any:
        if not _is_float16(tensor):
            return tensor
        if is_arithmetic and tensor in self._uncast:
            return self._uncast[tensor]
        if tensor not in self._wide:
            self._wide[tensor] = self._cast(tensor, FLOAT32) if tensor.value is None else Widened.of(tensor)
        return self._wide[tensor]

    def narrowed(self, wide: Any) -> Any:
        if not isinstance(wide, Tensor) or wide.dtype != "float32":
            return wide
        tensor = self._cast(wide, FLOAT16, wide.name)
        # Weights that were only moved stay as small as they came.
        is_exact = wide.value is not None and np.array_equal(wide.value, np.asarray(tensor.value))
        self._wide[tensor] = Widened.of(tensor) if is_exact else wide
        return tensor

    def _cast(self, tensor: Tensor, to: int, name: str = "") -> Tensor:
        node = onnx.helper.make_node("Cast", ["input"], [name or f"{tensor.name}#cast"], to=to)
        is_cast = (tensor.dtype, to) == ("float32", FLOAT32)
        return tensor if is_cast else self.lowering.lower(node, [tensor], {}, DEFAULT_OPSET)[0]


def _is_float16(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype == "float16"


def _target(cast: onnx.NodeProto, inputs: Sequence[Any]) -> int | None:
    if cast.op_type == "CastLike":
        return FLOAT16 if _is_float16(inputs[1]) else None
    return next((each.i for each in cast.attribute if each.name == "to"), None)
