"""Trace a function on a node's inputs, with a symbol for each of their dynamic dimensions."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.dsl.sizes import OPEN
from ops.dsl.traced import TracedFunction
from ops.ir.dimensions import ELEMENT, Dim, SymbolicDim, element, is_static, symbols_of
from workers.graph.builder import Value
from workers.graph.custom.uses import Use
from workers.graph.types import TensorType

# For a function that cannot be traced for all sizes, to learn its outputs' ranks and dtypes.
SAMPLE_SIZES = (24, 1)


@dataclass(frozen=True)
class OpenTrace:
    traced: TracedFunction
    # A symbol is an element of the shape of one of these, which stand for the node's inputs.
    shapes: list[Tensor]


def _tensors(operands: Sequence[Value], shapes: Sequence[Sequence[Dim]]) -> list[Tensor]:
    return [Tensor("", tuple(shape), x.dtype or "", x.value) for x, shape in zip(operands, shapes, strict=True)]


def open_shapes(operands: Sequence[Value]) -> tuple[list[Tensor], list[list[Dim]]]:
    """No two typical sizes are equal."""
    sources = [Tensor(f"input_{at}.shape", (len(x.dims),), "int64") for at, x in enumerate(operands)]
    return sources, [
        [element(source, axis, 1, OPEN, 24 * (2 + axis + 17 * at)) if n is None else n for axis, n in enumerate(x.dims)]
        for at, (source, x) in enumerate(zip(sources, operands, strict=True))
    ]


def trace_openly(use: Use, operands: Sequence[Value]) -> OpenTrace:
    """A model does not say which dynamic sizes are equal. Those that the function needs to be get one symbol."""
    sources, shapes = open_shapes(operands)
    while pair := _needed_equality(traced := use.trace(_tensors(operands, shapes))):
        shapes = [[pair[1] if size == pair[0] else size for size in shape] for shape in shapes]
    return OpenTrace(traced, sources)


def _is_one_symbol(size: Dim) -> bool:
    if not isinstance(size, SymbolicDim):
        return False
    (symbol, *others), factor = size.parts[0]
    return (symbol.op, others, factor, len(size.parts), size.offset) == (ELEMENT, [], 1, 1, 0)


def _needed_equality(traced: TracedFunction) -> tuple[Dim, Dim] | None:
    """A symbol, and what it must be."""
    unmet = [truth for truth in traced.requirements if isinstance(truth, SymbolicDim) and not truth.typical]
    for symbol in sorted(symbols_of(*unmet), key=lambda each: each.rank):
        for own, other in (symbol.operands, symbol.operands[::-1]) if symbol.op == "equal" else ():
            if _is_one_symbol(own) and other != 1 and (is_static(other) or _is_one_symbol(other)):
                return own, other
    return None


def outputs_of(use: Use, operands: Sequence[Value]) -> list[TensorType]:
    try:
        outputs = trace_openly(use, operands).traced.outputs
    except InputError:
        # A native build may yet know the sizes, or their bounds.
        for size in SAMPLE_SIZES if any(None in x.dims for x in operands) else ():
            with suppress(InputError):
                shapes = [[size if n is None else n for n in x.dims] for x in operands]
                outputs, use.refusal = use.trace(_tensors(operands, shapes)).outputs, None
                return [TensorType(each.dtype, (None,) * len(each.shape)) for each in outputs]
        raise
    return [TensorType(x.dtype, tuple(n if is_static(n) else None for n in x.shape)) for x in outputs]
