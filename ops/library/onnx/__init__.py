"""ONNX's ops, registered as `onnx.<type>`.

A function takes the node's inputs by position and its attributes by keyword, so an operand that moved from one to the
other between opsets is one parameter. It is also given `opset` and `output_count` if it names them.
"""

from collections.abc import Callable
from typing import Any

from onnx.helper import tensor_dtype_to_np_dtype
from tvm import te

from opforge.errors import InputError, invalid
from opforge.plugin import DTYPES, Function
from opforge.specs import MAX_PASSES_OF_A_LOOP
from ops.ir.dimensions import Dim, SymbolicDim, clamped, elements_of, less, maximum, most
from ops.ir.size_scope import PAST_LIMIT
from ops.library.computes import PrimExpr, holds, notes_of, value_of
from ops.registry import registry

# An attribute, or a constant input.
Operand = Any
# A size that may reach this comes from an integer that nothing limits.
UNBOUNDED = 2**30


def onnx_op(op_type: str, **traits: Any) -> Callable[[Function], Function]:
    return registry.define(f"onnx.{op_type}", dtypes=DTYPES, **traits)


def listed(operand: Operand, role: str) -> list[Any]:
    """The numbers of an operand; none if it is absent. Those of a `sizing` input may be symbolic."""
    if isinstance(operand, te.Tensor):
        sizes = notes_of(operand).sizes
        return (sizes.elements if sizes else value_of(operand, role)).ravel().tolist()
    return [] if operand is None else list(operand) if isinstance(operand, list) else [operand]


def limited(size: Dim, operand: Operand, more: int = 0) -> Dim:
    """A size that follows from this operand. If nothing else bounds it, a run fails past `max_dynamic_size`."""
    if not isinstance(size, SymbolicDim):
        return size
    holds(less(-1, size))
    sizes = notes_of(operand).sizes
    is_any_integer = any(symbol.high - symbol.low >= 2**31 for symbol in elements_of(size))
    if sizes is None or most(size) < (MAX_PASSES_OF_A_LOOP if is_any_integer else UNBOUNDED):
        return maximum(size, 0)
    holds(less(size, sizes.limit + more + 1), code=PAST_LIMIT)
    return clamped(size, 0, sizes.limit + more)


def listed_sizes(operand: Operand, role: str) -> list[Any]:
    return [limited(size, operand) for size in listed(operand, role)]


def scalar(tensor: te.Tensor) -> PrimExpr:
    """The element of a tensor that has one, at any rank."""
    return tensor(*[0] * tensor.ndim)


def one_of(name: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise invalid("bad_attr", f"attrs.{name}", f'ONNX has no "{value[:100]}"; use one of {", ".join(choices)}')
    return value


def unsupported(what: str) -> InputError:
    return InputError("unsupported_ops", f"{what} is not supported")


def dtype_named(code: int) -> str:
    """The dtype that an attribute names by its number in ONNX."""
    dtype = tensor_dtype_to_np_dtype(code).name
    if dtype not in DTYPES:
        raise unsupported(f"the dtype {dtype}")
    return dtype
