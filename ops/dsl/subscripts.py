"""`x[...]`, as NumPy has it for tensors and Python for tuples."""

from collections.abc import Sequence
from typing import Any

from ops.dsl.arithmetic import apply
from ops.dsl.bounds import linear
from ops.dsl.builder import Builder
from ops.dsl.conditions import select
from ops.dsl.indices import in_range
from ops.dsl.operands import as_array, broadcast_axes
from ops.dsl.refusals import NotStatic, Refusal
from ops.dsl.traced import ROUNDINGS, cast, constant, position, read
from ops.dsl.values import Array, Series, as_value, describe, integer, is_number, size
from ops.ir import dimensions
from ops.ir.dimensions import Dim, ceil_divide, clamped, less, maximum
from ops.ir.expressions import Expr, expr
from ops.ir.indices import Axis


def subscript(b: Builder, value: Any, key: Any) -> Any:
    if isinstance(value, Array):
        return _of_array(b, value, list(key) if isinstance(key, tuple) else [key])
    if isinstance(value, Series):
        value, at = value, range(integer(value.count, "the length of a range that is indexed"))
        chosen = at[_static_slice(key)] if isinstance(key, slice) else _item_number(b, key, len(at))
        if isinstance(chosen, range):
            return Series(len(chosen), lambda n: value.item(stepped(b, chosen.start, chosen.step, n)))
        return value.item(chosen)
    if not isinstance(value, tuple | list | str):
        raise Refusal(f"{describe(value)} cannot be indexed; index a tensor or a tuple")
    b.spend(len(value) / 10 if not is_number(key) else 0)
    if isinstance(key, slice):
        return value[_static_slice(key)]
    number = _item_number(b, key, len(value))
    return _pick(b, value, number.body, 0) if isinstance(number, Array) else value[number]


def stepped(b: Builder, start: Any, step: int, number: Any) -> Any:
    """`start + step * number`, for numbers or indices."""
    if is_number(start) and is_number(number):
        return start + step * number
    scaled = number if step == 1 else apply(b, "multiply", number, step)
    return scaled if is_number(start) and not start else apply(b, "add", scaled, start)


def _item_number(b: Builder, key: Any, length: int) -> Any:
    if isinstance(key, Array) and not key.ndim and (key.body.axes or not key.body.is_known):
        return Array((), in_range(b, index_array(b, key).body, length, 0), weak=True)
    if not -length <= (number := integer(key, "an index")) < length:
        fix = f"use {-length} to {length - 1}, or check the rank of the input" if length else "check the input's rank"
        raise Refusal(f"there is no item {number} among {length}; {fix}", code="bad_index")
    return number % length


def _pick(b: Builder, options: Sequence[Any], index: Expr, first: int) -> Any:
    """An item of a tuple, by an index that varies."""
    if not (middle := len(options) // 2):
        return options[0]
    if len(options) > 4 and all(type(option) is float or type(option) is int for option in options):
        table = as_array(b, options, "float64" if float in map(type, options) else "int64").body.data
        return Array((), read(table, expr("subtract", "int64", index, constant(first)) if first else index), weak=True)
    sides = _pick(b, options[:middle], index, first), _pick(b, options[middle:], index, first + middle)
    return select(b, expr("less", "bool", index, constant(first + middle)), *sides)


def _static_slice(key: slice) -> slice:
    parts = [None if part is None else integer(part, "a slice's bound") for part in (key.start, key.stop, key.step)]
    if parts[2] == 0:
        raise Refusal("a slice's step cannot be 0; leave it out")
    return slice(*parts)


def index_array(b: Builder, key: Any) -> Array:
    """As int64."""
    array = as_array(b, key, "int64" if isinstance(key, tuple | list) and not key else None)
    if array.dtype == "bool" and (array.ndim or not getattr(key, "weak", False)):
        raise Refusal("a mask would give a shape that depends on the data; use where(mask, x, 0), or int(mask)")
    if array.dtype.is_float and array.body.op not in ROUNDINGS:
        fix = "divide with //, or use int()" if not array.ndim else 'use .astype("int64")'
        raise Refusal(f"an index must be an integer, not {describe(key)}; {fix}", code="bad_index")
    body = cast(array.body, "int64")
    if array.dtype == "uint64":  # One past int64's range must not come to count from the end.
        body = cast(expr("minimum", "uint64", array.body, constant(2**63 - 1, "uint64")), "int64")
    return Array(array.axes, body)


def _of_array(b: Builder, array: Array, keys: list[Any]) -> Array:
    b.spend(5 + 3 * array.ndim + array.body.size / 2)
    used = sum(key is not None and key is not ... for key in keys)
    if used > array.ndim or sum(key is ... for key in keys) > 1:
        fix = f"give at most {array.ndim}, and one ... at most" if array.ndim else "use it as it is"
        raise Refusal(f"{describe(array)} cannot take {used} indices; {fix}", code="bad_index")
    # The arrays among the keys share their axes, which go first unless the keys are side by side.
    fancy = (at for at, key in enumerate(keys) if not (key in (None, ...) or isinstance(key, slice)))
    picks = {at: index_array(b, keys[at]) for at in fancy}
    are_adjacent = not picks or max(picks) - min(picks) == len(picks) - 1
    shared = broadcast_axes(list(picks.values()))
    axes, index = [] if are_adjacent else list(shared), list[Expr]()
    for at, key in enumerate(keys if any(key is ... for key in keys) else [*keys, ...]):
        if key is None:
            axes.append(Axis(1))
        elif at in picks:
            axes += shared if are_adjacent and at == min(picks) else ()
            index.append(in_range(b, picks[at].broadcast_at(shared), array.shape[len(index)], len(index)))
        else:
            for part in [key] if isinstance(key, slice) else [slice(None)] * (array.ndim - used):
                axis, moved = _sliced(b, part, array.shape[len(index)], len(index))
                axes.append(axis)
                index.append(moved)
    # New axes, so that they are in the result's order.
    ordered = {axis: Axis(axis.extent) for axis in axes}
    body = Array(tuple(ordered), array.at(index)).at([position(axis) for axis in ordered.values()])
    return b.array(tuple(ordered.values()), body)


def _sliced(b: Builder, key: slice, extent: Dim, dimension: int) -> tuple[Axis, Expr]:
    try:
        start, stop = (None if part is None else size(part, "a slice's bound") for part in (key.start, key.stop))
        step = _static_slice(slice(None, None, key.step)).step or 1
    except NotStatic:
        return _moving_slice(b, key, extent, dimension)
    backward = int(step < 0)

    def end(given: Dim | None, otherwise: Dim) -> Dim:
        """As Python has it."""
        if given is None:
            return otherwise
        return clamped(dimensions.select(less(given, 0), given + extent, given), -backward, extent - backward)

    first, last = end(start, (extent - 1) * backward), end(stop, -1 if backward else extent)
    axis = Axis(ceil_divide(maximum(first - last if backward else last - first, 0), abs(step)))
    first = as_value(first) if axis.extent else 0
    return axis, as_array(b, stepped(b, first, step, Array((), position(axis), weak=True))).body


def _moving_slice(b: Builder, key: slice, extent: Dim, dimension: int) -> tuple[Axis, Expr]:
    """A window, such as `x[i : i + 3]`."""
    step = 1 if key.step is None else integer(key.step, "a slice's step")
    start = index_array(b, 0 if key.start is None else key.start)
    stop = index_array(b, extent if key.stop is None else key.stop)
    length = linear(stop.body).plus(linear(start.body), -1)
    if length.parts or step <= 0 or start.ndim or stop.ndim:
        raise NotStatic("the length of this slice varies; use a generator, as in sum(x[r] for r in range(i))")
    axis = Axis(ceil_divide(maximum(length.offset, 0), step))
    moved = stepped(b, start, step, Array((), position(axis), weak=True))
    return axis, in_range(b, moved.body, extent, dimension, wraps=False)
