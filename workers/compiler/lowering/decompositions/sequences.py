"""Sequences and optionals exist only while compiling: a sequence is a tuple, and an optional is what it holds."""

from typing import Any

import numpy as np
import onnx

from opforge.errors import InputError
from opforge.graph import Tensor
from workers.compiler.lowering.decompositions.blocks import reshape, split, stack, unstack
from workers.compiler.lowering.nodes import Lowering, Scope
from workers.graph.unrolling import Subgraph, check_passes
from workers.registry import registry

Tensors = tuple[Tensor, ...]
EMPTY_OPTIONAL = object()


@registry.maps("onnx", "Identity")
def identity(g: Lowering, x: Any) -> Any:
    return x


@registry.maps("onnx", "Optional", ignores=["type"])
def optional(g: Lowering, element: Any = None) -> Any:
    return EMPTY_OPTIONAL if element is None else element


@registry.maps("onnx", "OptionalHasElement")
def optional_has_element(g: Lowering, element: Any = None) -> Tensor:
    return g.constant(element not in (None, EMPTY_OPTIONAL))


@registry.maps("onnx", "OptionalGetElement")
def optional_get_element(g: Lowering, element: Any) -> Any:
    if element is EMPTY_OPTIONAL:
        raise InputError("bad_model", "its optional is empty")
    return element


@registry.maps("onnx", "SequenceConstruct", "SequenceEmpty", ignores=["dtype"])
def sequence_construct(g: Lowering, *tensors: Tensor) -> Tensors:
    return tensors


@registry.maps("onnx", "SequenceLength")
def sequence_length(g: Lowering, sequence: Tensors) -> Tensor:
    return g.constant(np.int64(len(sequence)))


@registry.maps("onnx", "SequenceAt")
def sequence_at(g: Lowering, sequence: Tensors, position: Tensor) -> Tensor:
    if position.value is None and len({each.shape for each in sequence}) == 1:
        return g.op("Gather", stack(g, sequence), reshape(g, position))
    return sequence[_place(position, sequence, len(sequence) - 1)]


@registry.maps("onnx", "SequenceInsert")
def sequence_insert(g: Lowering, sequence: Tensors, tensor: Tensor, position: Tensor | None = None) -> Tensors:
    at = _place(position, sequence, len(sequence))
    return (*sequence[:at], tensor, *sequence[at:])


@registry.maps("onnx", "SequenceErase")
def sequence_erase(g: Lowering, sequence: Tensors, position: Tensor | None = None) -> Tensors:
    at = _place(position, sequence, len(sequence) - 1)
    return sequence[:at] + sequence[at + 1 :]


def _place(position: Tensor | None, sequence: Tensors, last: int) -> int:
    """A position counted from the start. An absent one is the last."""
    at = last if position is None else _known(position, "position").item()
    if not -len(sequence) <= at <= last:
        raise InputError("bad_shape", f"position {at} is outside a sequence of {len(sequence)}")
    return at + len(sequence) if at < 0 else at


def _known(operand: Tensor, role: str) -> np.ndarray:
    if operand.value is None:
        raise InputError("not_constant", f'"{role}" must be a constant in a native build')
    return operand.value


@registry.maps("onnx", "ConcatFromSequence")
def concat_from_sequence(g: Lowering, sequence: Tensors, *, axis: int, new_axis: int = 0) -> Tensor:
    if not sequence:
        raise InputError("bad_shape", "its sequence is empty")
    return stack(g, sequence, axis) if new_axis else g.op("Concat", *sequence, axis=axis)


@registry.maps("onnx", "SplitToSequence")
def split_to_sequence(
    g: Lowering, x: Tensor, lengths: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    sizes, extent = np.array(1) if lengths is None else _known(lengths, "split"), x.shape[axis]
    if sizes.ndim == 0 and sizes > 0:
        sizes = np.diff([*range(0, extent, int(sizes)), extent])
    if sizes.ndim != 1 or sizes.sum() != extent or (sizes < 0).any():
        raise InputError("bad_shape", f'"split" does not divide an axis of {extent}')
    check_passes(len(sizes))
    return tuple(unstack(g, x, axis) if lengths is None and not keepdims else split(g, x, sizes.tolist(), axis))


@registry.maps("onnx", "SequenceMap")
def sequence_map(
    g: Lowering, sequence: Tensors, *others: Any, body: onnx.GraphProto, scope: Scope, opset: int
) -> list[Tensors]:
    step = Subgraph(g, body, scope, opset)
    columns = [each if isinstance(each, tuple) else (each,) * len(sequence) for each in others]
    rows = [step(*elements) for elements in zip(sequence, *columns, strict=True)]
    return [tuple(row[n] for row in rows) for n in range(len(body.output))]
