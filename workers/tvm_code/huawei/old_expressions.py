"""How expressions behaved in the TVM that Huawei forked, where today's TVM raises an error."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from tvm import ir, te, tirx
from tvm.ir import _overload_prim_expr as scalar_operators
from tvm.ir.prim import _ffi_api as constructors
from tvm.topi import _te_tensor_overload as tensor_operators

COMPARISONS = ("_OpEQ", "_OpNE", "_OpLT", "_OpLE", "_OpGT", "_OpGE")

_tensor_type = te.Tensor.dtype.fget
_negate = scalar_operators.__neg__


class DTypeName(str):
    """A dtype was a string. TOPI, which runs meanwhile, still finds the methods of today's type on it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(ir.PrimType(str(self)), name)


def _negate_bool_too(value: tirx.Expr) -> tirx.Expr:
    # A bool was an unsigned integer of one bit, which is its own negative.
    return value if value.ty == "bool" else _negate(value)


def _comparing_bools_too(compare: Callable[..., tirx.Expr]) -> Callable[..., tirx.Expr]:
    def as_number(operand: Any) -> Any:
        if isinstance(operand, bool):
            return tirx.const(int(operand), "uint8")
        is_bool = hasattr(operand, "expr_ty") and operand.expr_ty() == "bool"
        return operand.astype("uint8") if is_bool else operand

    return lambda a, b, span=None: compare(as_number(a), as_number(b), span)


_DTYPE = property(lambda value: DTypeName(value.expr_ty().dtype))

PATCHES = [
    # These only guard `/`, which without them divides integers as C does.
    (scalar_operators, "_dtype_is_int", lambda value: False),
    (tensor_operators, "_is_integer", lambda value: False),
    (scalar_operators, "__neg__", _negate_bool_too),
    *((constructors, name, _comparing_bools_too(getattr(constructors, name))) for name in COMPARISONS),
    (te.Tensor, "expr_ty", lambda tensor: _tensor_type(tensor)),
    (te.Tensor, "dtype", _DTYPE),
    (ir.expr.ExprWithOp, "dtype", _DTYPE),
]


@contextmanager
def old_expressions() -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, replacement in PATCHES:
            stack.enter_context(patch.object(owner, name, replacement, create=True))
        yield
