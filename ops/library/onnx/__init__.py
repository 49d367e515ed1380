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
from ops.library.computes import PrimExpr, value_of
from ops.registry import registry

# An attribute, or a constant input.
Operand = Any


def onnx_op(op_type: str, **traits: Any) -> Callable[[Function], Function]:
    return registry.define(f"onnx.{op_type}", dtypes=DTYPES, **traits)


def listed(operand: Operand, role: str) -> list[Any]:
    """The numbers of an operand; none if it is absent."""
    if isinstance(operand, te.Tensor):
        return value_of(operand, role).ravel().tolist()
    return [] if operand is None else list(operand) if isinstance(operand, list) else [operand]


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
