"""Which tensors a node needed to be constants, so that its refusal can name the inputs behind them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import onnx

from opforge.graph import DIMS, Call, Tensor
from ops.ir.sizes import reads_of
from workers.graph.folding import is_standard


def deciding_operands(node: onnx.NodeProto, inputs: Sequence[Any], problem: str, opset: int) -> Sequence[Any]:
    """The one that the problem names by its role. Otherwise all but the data, which comes first."""
    role = re.match(r'"(\w+)"', problem)
    formals = onnx.defs.get_schema(node.op_type, opset).inputs if is_standard(node) else []
    named = [
        each for formal, each in zip(formals, inputs, strict=False) if role and formal.name.lower() == role[1].lower()
    ]
    candidates = (named, inputs[:2] if node.op_type == "Loop" else inputs[1:], inputs)
    return next(filter(None, ([each for each in some if _varies(each)] for some in candidates)), [])


def sources_of(operands: Iterable[Any], calls: Sequence[Call]) -> list[str]:
    """The tensors that no call makes, and that these are computed from."""
    pending = {each for each in operands if _varies(each)}
    for call in reversed(calls):
        if not pending.isdisjoint(call.outputs):
            pending.difference_update(call.outputs)
            pending.update(each for each in reads_of(call) if _varies(each))
    return sorted(each.name for each in pending if each is not DIMS)


def _varies(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.value is None
