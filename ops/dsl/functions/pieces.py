"""Functions that cut, join and pad tensors."""

from itertools import accumulate
from typing import Any

from ops.dsl import values
from ops.dsl.arithmetic import apply
from ops.dsl.builder import Builder
from ops.dsl.conditions import where
from ops.dsl.functions.registered import call_definition
from ops.dsl.functions.shapes import bad_shape, expand_dims, ravel, reshape, with_number
from ops.dsl.functions.table import builtin
from ops.dsl.operands import as_array, choose, common_dtype, element
from ops.dsl.refusals import Refusal
from ops.dsl.sequences import items
from ops.dsl.subscripts import subscript
from ops.dsl.traced import constant, position
from ops.dsl.values import Array, axis_number, fresh_axes, integer, integers
from ops.ir.dimensions import Dim, least, maximum
from ops.ir.expressions import Expr, expr
from ops.library.computes import fits, replaced


@builtin("roll")
def roll(b: Builder, x: Any, shift: Any, axis: Any = None) -> Array:
    x = as_array(b, x)
    if axis is None:
        return reshape(b, roll(b, ravel(b, x), sum(values.sizes(shift, "a shift")), 0), x.shape)
    shifts, axes = values.sizes(shift, "a shift"), [axis_number(each, x.ndim) for each in integers(axis, "an axis")]
    for by, along in zip(shifts * (len(axes) if len(shifts) == 1 else 1), axes, strict=True):
        x = concatenate(b, split(b, x, [-by % maximum(x.shape[along], 1)], along)[::-1], along)
    return x


@builtin("split")
def split(b: Builder, x: Any, indices_or_sections: Any, axis: Any = 0) -> list[Array]:
    x = as_array(b, x)
    size = x.shape[along := axis_number(axis, x.ndim)]
    if isinstance(count := indices_or_sections, int):
        if count < 1 or not fits([size % count], [0]):
            raise bad_shape(f"{size} does not split into {count} equal parts; give the places to cut, as a list")
        b.spend(count)
    cuts = [size // count * n for n in range(1, count)] if isinstance(count, int) else values.sizes(count, "a cut")
    ends = zip([0, *cuts], [*cuts, size], strict=True)
    return [subscript(b, x, (*[slice(None)] * along, slice(*pair))) for pair in ends]


@builtin("concatenate", "concat")
def concatenate(b: Builder, tensors: Any, axis: Any = 0) -> Array:
    given = [as_array(b, each) for each in items(b, tensors)]
    if not given:
        raise bad_shape("there is nothing to join; give at least one tensor")
    parts = [as_array(b, each, common_dtype(given)) for each in given]
    along, first = axis_number(axis, parts[0].ndim), parts[0].shape
    others = replaced(first, along, 0)
    for shape in (
        part.shape for part in parts if part.ndim != len(first) or not fits(replaced(part.shape, along, 0), others)
    ):
        raise bad_shape(f"{list(shape)} does not fit {list(first)}; the shapes may differ only on axis {along}")
    parts = [part for part in parts if part.shape[along]] or parts[:1]
    if all(part.is_whole for part in parts) and any(part.body.reads_data for part in parts):
        return call_definition(b, b.registry.definition("caffe.concat"), parts, {"axis": along})
    *starts, total = accumulate((part.shape[along] for part in parts), initial=0)
    axes = fresh_axes(replaced(first, along, total))
    index = [position(axis) for axis in axes]
    within = (
        expr("clamp", "int64", with_number("subtract", index[along], at), data=part.shape[along])
        for part, at in zip(parts, starts, strict=True)
    )
    options = [part.at(replaced(index, along, i)) for part, i in zip(parts, within, strict=True)]
    return b.array(axes, choose(b, index[along], starts, options))


@builtin("stack")
def stack(b: Builder, tensors: Any, axis: Any = 0) -> Array:
    return concatenate(b, [expand_dims(b, each, integer(axis, "an axis")) for each in items(b, tensors)], axis)


@builtin("pad")
def pad(b: Builder, x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Array:
    x = as_array(b, x)
    is_nested = isinstance(pad_width, tuple | list) and any(isinstance(each, tuple | list) for each in pad_width)
    pairs = [(values.sizes(pair, "a width") * 2)[:2] for pair in (pad_width if is_nested else [pad_width])]
    pairs *= x.ndim if len(pairs) == 1 else 1
    is_malformed = len(pairs) != x.ndim or any(least(width) < 0 for pair in pairs for width in pair)
    if is_malformed or (not is_nested and len(values.sizes(pad_width, "a width")) > 2):
        raise bad_shape(f"give a pair (before, after) of widths from 0 for each of the {x.ndim} axes")
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or (mode != "constant" and not x.size):
        copying = '"edge", "reflect", "symmetric", "wrap"'
        raise Refusal(f'the modes are "constant" and, unless the tensor is empty, {copying}')
    shape = [before + size + after for size, (before, after) in zip(x.shape, pairs, strict=True)]
    b.check_size(shape, x.dtype)
    axes, index, inside = fresh_axes(shape), [], []
    for axis, size, (before, after) in zip(axes, x.shape, pairs, strict=True):
        i = with_number("subtract", position(axis), before)
        index.append(_folded(i, size, mode) if before or after else position(axis))
        sides = (("greater_equal", 0, before), ("less", size, after))
        inside += [expr(op, "bool", i, constant(end)) for op, end, width in sides if width]
    body = x.at(index)
    if mode == "constant" and inside:
        body = expr("where", x.dtype, b.all_of(inside), body, as_array(b, constant_values, x.dtype).at(()))
    return b.array(axes, body)


def _folded(i: Expr, size: Dim, mode: str) -> Expr:
    if mode in ("constant", "edge") or size == 1:
        return with_number("minimum", with_number("maximum", i, 0), size - 1)
    if mode == "wrap":
        return with_number("mod", i, size)
    period = maximum(2 * size - 2 * (mode == "reflect"), 1)
    turn = with_number("mod", i, period)
    return expr("minimum", "int64", turn, expr("subtract", "int64", constant(period - (mode == "symmetric")), turn))


def _triangle(keep: str, b: Builder, x: Any, k: Any = 0) -> Array:
    x = as_array(b, x)
    if x.ndim < 2:
        raise bad_shape(f"{list(x.shape)} is no matrix; give two or more axes")
    rows, columns = axes = fresh_axes(x.shape[-2:])
    kept = apply(b, keep, Array(axes, expr("subtract", "int64", position(columns), position(rows))), k)
    return where(b, kept, x, Array((), element(b, False, x.dtype)))


builtin("tril")(lambda b, x, k=0: _triangle("less_equal", b, x, k))
builtin("triu")(lambda b, x, k=0: _triangle("greater_equal", b, x, k))
