"""ONNX's Einsum, as a product of two operands at a time."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tvm import te, tirx

from opforge.errors import InputError, invalid
from ops.ir.dimensions import Dim
from ops.library.computes import Indices, PrimExpr, broadcast_index, broadcast_shape, compute, reduce_axes, shape_of
from ops.library.onnx import onnx_op

TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


@dataclass(frozen=True)
class Labelled:
    """A tensor with a label for each axis: a letter, or for an axis of the ellipsis its distance from the last."""

    tensor: te.Tensor
    labels: list[str]


def _bad_equation(problem: str) -> InputError:
    return invalid("bad_attr", "attrs.equation", f'{problem}; write it as in "...ij,...jk->...ik"')


def _labels(term: str, ellipsis_rank: int) -> list[str]:
    if not TERM.fullmatch(term):
        raise _bad_equation(f'"{term[:100]}" must be letters, with one "..." at most')
    before, dots, after = term.partition("...")
    return [*before, *map(str, reversed(range(ellipsis_rank if dots else 0))), *after]


def _labelled(tensor: te.Tensor, term: str) -> Labelled:
    labels = _labels(term, tensor.ndim - len(term.replace("...", "")))
    if len(labels) != tensor.ndim:
        raise _bad_equation(f'"{term[:100]}" does not fit the shape {list(shape_of(tensor))}')
    return Labelled(tensor, labels)


def _result_labels(term: str | None, operands: Sequence[Labelled]) -> list[str]:
    counts = Counter(label for operand in operands for label in operand.labels)
    if term is None:
        term = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    labels = _labels(term, sum(label.isdigit() for label in counts))
    if len(counts.keys() & labels) != len(labels):
        raise _bad_equation(f'the result "{term[:100]}" repeats a letter, or has one that no input has')
    return labels


def _contract(operands: Sequence[Labelled], kept: list[str]) -> Labelled:
    """The product of the operands, summed over every label but these."""
    extents: dict[str, Dim] = {}
    for operand in operands:
        for label, extent in zip(operand.labels, shape_of(operand.tensor), strict=True):
            (extents[label],) = broadcast_shape([extents.get(label, 1)], [extent])
    summed = [label for label in extents if label not in kept]
    axes = reduce_axes([extents[label] for label in summed])

    def element(index: Indices) -> PrimExpr:
        at = dict(zip([*kept, *summed], [*index, *(axis.var for axis in axes)], strict=True))

        def factor(operand: Labelled) -> PrimExpr:
            point, space = tuple(at[label] for label in operand.labels), [extents[label] for label in operand.labels]
            return operand.tensor(*broadcast_index(shape_of(operand.tensor), point, space))

        factors = map(factor, operands)
        product = reduce(tirx.Mul, factors)
        return te.sum(product, axis=axes) if axes else product

    return Labelled(compute([extents[label] for label in kept], element), kept)


@onnx_op("Einsum")
def einsum(*x: te.Tensor, equation: str) -> te.Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(x):
        raise _bad_equation(f"it has {len(terms)} terms for {len(x)} inputs")
    operands = list(map(_labelled, x, terms))
    result = _result_labels(right if arrow else None, operands)
    while len(operands) > 2:
        first, second, *rest = operands
        needed = {*result, *(label for operand in rest for label in operand.labels)}
        kept = [label for label in dict.fromkeys(first.labels + second.labels) if label in needed]
        operands = [_contract([first, second], kept), *rest]
    return _contract(operands, result).tensor
