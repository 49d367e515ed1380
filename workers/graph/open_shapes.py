"""The refusal of inputs whose shapes are open, with an example of what to send."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from opforge.errors import InputError
from opforge.manifest import RefusedNode
from ops.ir.sizes import Dimension
from workers.graph.refusals import without_advice
from workers.graph.types import TensorType

IMAGE_SIDE, SEQUENCE_LENGTH = 224, 128
# For an example of a range, in place of each of one size.
LARGEST = {1: 8, IMAGE_SIDE: 640, SEQUENCE_LENGTH: 512}


class OpenShapes(InputError):
    """`node` is one that cannot do without the sizes, where the kind of output could.

    With `dims`, the ranges that the request has, a range would serve as well as a size.
    """

    def __init__(
        self,
        inputs: Mapping[str, TensorType],
        channels_last: bool = False,
        node: RefusedNode | None = None,
        dims: Sequence[Dimension] | None = None,
    ) -> None:
        faults = ", and ".join(f'input "{name}" has {_fault(tensor)}' for name, tensor in inputs.items())
        details: dict[str, Any] = {"field": "options.inputs", "inputs": list(inputs)}
        if node and all(tensor.shape is not None for tensor in inputs.values()):
            faults += f', so "{node.name}" ({node.type}) does not convert: {without_advice(node.reason)}'
            details["nodes"] = [node.model_dump(exclude_none=True)]
        examples = [{"name": name, "shape": _example(tensor, channels_last)} for name, tensor in inputs.items()]
        what = ("its shape" if len(inputs) == 1 else "their shapes") + " in numbers" * bool(node)
        advice = f'give {what}, for example "inputs": '
        advice += json.dumps(examples)
        if dims is not None and all(tensor.shape is not None for tensor in inputs.values()):
            details["example"] = keys = _ranges_example(inputs, channels_last, dims)
            advice += f"; or, to keep them dynamic, give each a max, for example {json.dumps(keys)[1:-1]}"
        super().__init__("open_shape", f"options.inputs: {faults}; {advice}", details)


def _ranges_example(inputs: Mapping[str, TensorType], channels_last: bool, dims: Sequence[Dimension]) -> dict[str, Any]:
    """An input is among the keys only if it has a dimension with no name."""
    ranges: dict[str, Any] = {each.name: {"min": each.min, "max": each.max, "step": each.step} for each in dims}
    renamed = []
    for name, tensor in inputs.items():
        shape = list(tensor.named_shape)
        for axis, (size, usual) in enumerate(zip(tensor.named_shape, _example(tensor, channels_last), strict=True)):
            if size is None:
                shape[axis] = size = usual if usual == 3 else _usual_name(axis, len(shape), channels_last)
            if isinstance(size, str):
                ranges.setdefault(size, usual if usual == 3 else {"max": LARGEST[usual]})
        renamed += [{"name": name, "shape": shape}] * (None in tensor.named_shape)
    return {"inputs": renamed, "dims": ranges} if renamed else {"dims": ranges}


def _usual_name(axis: int, rank: int, channels_last: bool) -> str:
    if rank == 4 and axis:
        return ("height", "width")[axis - (1 if channels_last else 2)]
    return "batch" if axis == 0 else "length" if axis == 1 else f"axis_{axis}"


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
