"""The refusal of inputs whose shapes are open, with an example of what to send."""

import json
from collections.abc import Mapping
from typing import Any

from opforge.errors import InputError
from opforge.manifest import RefusedNode
from workers.graph.refusals import without_advice
from workers.graph.types import TensorType

IMAGE_SIDE, SEQUENCE_LENGTH = 224, 128


class OpenShapes(InputError):
    """`node` is one that cannot do without the sizes, where the kind of output could."""

    def __init__(
        self, inputs: Mapping[str, TensorType], channels_last: bool = False, node: RefusedNode | None = None
    ) -> None:
        faults = ", and ".join(f'input "{name}" has {_fault(tensor)}' for name, tensor in inputs.items())
        details: dict[str, Any] = {"field": "options.inputs", "inputs": list(inputs)}
        if node and all(tensor.shape is not None for tensor in inputs.values()):
            faults += f', so "{node.name}" ({node.type}) does not convert: {without_advice(node.reason)}'
            details["nodes"] = [node.model_dump(exclude_none=True)]
        examples = [{"name": name, "shape": _example(tensor, channels_last)} for name, tensor in inputs.items()]
        advice = f'give {"its shape" if len(inputs) == 1 else "their shapes"}, for example "inputs": '
        super().__init__("open_shape", f"options.inputs: {faults}; {advice}{json.dumps(examples)}", details)


def is_open(tensor: TensorType) -> bool:
    return tensor.shape is None or None in tensor.shape


def _fault(tensor: TensorType) -> str:
    if tensor.shape is None:
        return "no shape, not even a rank"
    axes = [str(axis) for axis, size in enumerate(tensor.shape) if size is None]
    return f"the dynamic dimension{'s' * (len(axes) > 1)} {', '.join(axes)}"


def _example(tensor: TensorType, channels_last: bool) -> list[int]:
    if tensor.shape is None:
        return [1, IMAGE_SIDE, IMAGE_SIDE, 3] if channels_last else [1, 3, IMAGE_SIDE, IMAGE_SIDE]
    rank, symbols = len(tensor.shape), dict(enumerate(tensor.symbols))

    def guess(axis: int) -> int:
        if axis == 0 or "batch" in symbols.get(axis, "").lower():
            return 1
        if rank == 4:
            return 3 if axis == (3 if channels_last else 1) else IMAGE_SIDE
        return SEQUENCE_LENGTH if axis == rank - 1 else 1

    return [guess(axis) if size is None else size for axis, size in enumerate(tensor.shape)]
