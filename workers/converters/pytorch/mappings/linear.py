"""Matrix products and distances."""

import string
from collections.abc import Sequence
from functools import reduce

from opforge.plugin import FLOATS
from workers.converters.pytorch.mappings.arithmetic import operands_of, scaled
from workers.converters.pytorch.mappings.joining import roll
from workers.converters.pytorch.mappings.reductions import summed, vector_norm
from workers.converters.pytorch.mappings.shapes import squeeze
from workers.converters.pytorch.operands import (
    Ints,
    Number,
    axis_of,
    broadcast,
    is_number,
    numeric,
    swapped,
)
from workers.converters.pytorch.operators import maps
from workers.converters.pytorch.program import Meta, Node
from workers.graph.builder import GraphBuilder, Value


@maps("matmul mm bmm mv dot vdot linalg_matmul", casts=True)
def matmul(g: GraphBuilder, x: Value, y: Value) -> Value:
    return g.MatMul(numeric(g, x), numeric(g, y))


@maps("linear", casts=True)
def linear(g: GraphBuilder, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if x.rank == weight.rank == 2 and x.dtype in FLOATS:
        return g.Gemm(x, weight, bias, transB=1)
    y = matmul(g, x, swapped(g, weight, 0, -1))
    return y + numeric(g, bias) if bias else y


@maps("addmm addmv baddbmm", casts=True)
def add_product(g: GraphBuilder, bias: Value, x: Value, y: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    if x.rank == y.rank == 2 and x.dtype in FLOATS and is_number(alpha, 1) and is_number(beta, 1):
        return g.Gemm(x, y, bias)
    return _plus(g, matmul(g, x, y), bias, alpha, beta)


def _plus(g: GraphBuilder, product: Value, bias: Value, alpha: Number, beta: Number) -> Value:
    """With a `beta` of 0, not even a NaN in the bias counts."""
    y = scaled(g, product, alpha)
    return y if is_number(beta, 0) else y + scaled(g, g.cast(bias, y.dtype), beta)


@maps("addbmm", casts=True)
def add_products(g: GraphBuilder, bias: Value, x: Value, y: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    return _plus(g, summed(g, matmul(g, x, y), 0), bias, alpha, beta)


@maps("outer ger")
def outer(g: GraphBuilder, x: Value, y: Value) -> Value:
    x, y = operands_of(g, x, y)
    return g.Unsqueeze(x, [1]) * y


maps("addr")(lambda g, bias, x, y, *, beta=1, alpha=1: _plus(g, outer(g, x, y), bias, alpha, beta))
maps("linalg_vecdot", casts=True)(lambda g, x, y, *, dim=-1: summed(g, x * y, dim))


@maps("tensordot", casts=True)
def tensordot(g: GraphBuilder, x: Value, y: Value, dims_self: Ints, dims_other: Ints) -> Value:
    ours, theirs = [axis_of(x, dim) for dim in dims_self], [axis_of(y, dim) for dim in dims_other]
    left, right = string.ascii_lowercase[: x.rank], list(string.ascii_uppercase[: y.rank])
    for own, other in zip(ours, theirs, strict=True):
        right[other] = left[own]
    kept = [each for each in (*left, *right) if (each in left) != (each in right)]
    return einsum(g, f"{left},{''.join(right)}->{''.join(kept)}", [x, y])


maps("inner", casts=True)(lambda g, x, y: tensordot(g, x, y, *[[-1] if x.rank and y.rank else []] * 2))


def _sums_nothing(node: Node, x: Meta, result: Meta) -> bool:
    letters, _, kept = node.arguments[0].value.partition("->")
    return "," not in letters and (set(filter(str.isalpha, letters)) <= set(kept) or len(x.sizes) == len(result.sizes))


def _labels(term: str, rank: int, spare: str) -> str:
    """With the last of the spare letters for an ellipsis."""
    return term.replace("...", spare[len(spare) - (rank - len(term) + 3) :])


@maps("einsum", casts=True, view=_sums_nothing)
def einsum(g: GraphBuilder, equation: str, tensors: Sequence[Value], *, path: Ints | None = None) -> Value:
    """Two operands at a time, each without its axes of 1 that broadcast, which not every runtime takes."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    unnamed = max((x.rank - len(term) + 3 for term, x in zip(terms, tensors, strict=True) if "..." in term), default=0)
    spare = "".join(each for each in string.ascii_letters if each not in equation)[:unnamed]
    if not arrow:
        output = "..." + "".join(sorted(each for each in inputs if each.isalpha() and inputs.count(each) == 1))
    output = output.replace("...", spare)
    pairs = [(_labels(term, x.rank, spare), numeric(g, x)) for term, x in zip(terms, tensors, strict=True)]
    wide = {label for term, x in pairs for label, size in zip(term, x.dims, strict=True) if size != 1}
    for at, (term, x) in enumerate(pairs):
        ones = [axis for axis, label in enumerate(term) if x.dims[axis] == 1 and label in wide]
        pairs[at] = "".join(label for axis, label in enumerate(term) if axis not in ones), squeeze(g, x, ones)
    while len(pairs) > 2:
        needed = output + "".join(term for term, _ in pairs[2:])
        kept = "".join(label for label in dict.fromkeys(pairs[0][0] + pairs[1][0]) if label in needed)
        pairs[:2] = [(kept, _contracted(g, pairs[:2], kept))]
    return _contracted(g, pairs, output)


def _contracted(g: GraphBuilder, pairs: Sequence[tuple[str, Value]], output: str) -> Value:
    sizes = {label: size for term, x in pairs for label, size in zip(term, x.dims, strict=True) if size is not None}
    factors, scalars = [each for each in pairs if each[0]], [x for term, x in pairs if not term]
    if factors:
        equation = f"{','.join(term for term, _ in factors)}->{output}"
        labels = dict.fromkeys(filter(str.isalpha, equation))
        # Some runtimes know only small letters.
        small = equation.translate(str.maketrans("".join(labels), string.ascii_lowercase[: len(labels)]))
        scalars.append(g.Einsum(*(x for _, x in factors), equation=small))
        scalars[-1].shape = tuple(map(sizes.get, output))
    return reduce(Value.__mul__, scalars)


@maps("bilinear", casts=True)
def bilinear(g: GraphBuilder, x: Value, y: Value, weight: Value, bias: Value | None = None) -> Value:
    product = einsum(g, "...i,oij,...j->...o", [x, weight, y])
    return product + bias if bias else product


@maps("linalg_cross")
def cross(g: GraphBuilder, x: Value, y: Value, *, dim: int = -1) -> Value:
    x, y = broadcast(g, operands_of(g, x, y))
    return roll(g, x * roll(g, y, [-1], [dim]) - y * roll(g, x, [-1], [dim]), [-1], [dim])


maps("cross")(lambda g, x, y, dim=None: cross(g, x, y, dim=x.dims.index(3) if dim is None else dim))


@maps("cosine_similarity", widens=True)
def cosine_similarity(g: GraphBuilder, x: Value, y: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    x, y = (each / g.Max(vector_norm(g, each, 2, dim, True), eps) for each in broadcast(g, [x, y]))
    return summed(g, x * y, dim)


@maps("cdist _cdist_forward", widens=True)
def distances(g: GraphBuilder, x: Value, y: Value, p: float = 2, compute_mode: int | None = None) -> Value:
    return vector_norm(g, g.Unsqueeze(x, [-2]) - g.Unsqueeze(y, [-3]), p, -1)


@maps("pairwise_distance", widens=True)
def pairwise_distance(
    g: GraphBuilder, x: Value, y: Value, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Value:
    return vector_norm(g, x - g.cast(y, x.dtype) + eps, p, -1, keepdim)


maps("dist", widens=True)(lambda g, x, y, p=2: vector_norm(g, x - y, p))
