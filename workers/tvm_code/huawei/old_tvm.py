"""The names of `te.tvm` that describe a compute."""

from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from workers.tvm_code.huawei.dsl.precision import cast, constant, dtype_of, is_float
from workers.tvm_code.huawei.dsl.reductions import product

UNCHANGED = """
    abs all any ceil comm_reducer cos div erf exp floor floordiv floormod indexdiv indexmod isnan log max
    max_value min min_value power reduce_axis rsqrt sigmoid sin sqrt tag_scope tanh trunc truncdiv truncmod
"""


def const(value: float, dtype: str | None = None) -> tirx.Expr:
    return tirx.const(value) if dtype is None else constant(value, dtype)


def placeholder(shape: Any, dtype: str | None = None, name: str = "placeholder", attrs: Any = None) -> te.Tensor:
    return te.placeholder(shape, str(dtype or "float32"), name)


def convert(value: Any) -> Any:
    """An expression, from a Python number or from what indexing and `==` give."""
    return value.asobject() if hasattr(value, "asobject") else tirx.convert(value)


def select(cond: Any, t: Any, f: Any) -> tirx.Expr:
    """Reads only the chosen side, since files pad with it."""
    cond = convert(cond)
    return tirx.if_then_else(cond if dtype_of(cond) == "bool" else cond != 0, _like(t, f), _like(f, t))


def _like(value: Any, other: Any) -> tirx.Expr:
    """A Python number takes the dtype of a float beside it, so that 0.0 does not widen float16."""
    if isinstance(value, int | float) and not isinstance(other, int | float) and is_float(dtype_of(other)):
        return constant(value, dtype_of(other))
    return convert(value)


# The sums of float16 that `add_up` made in float32, and that `compute` must round.
_wide_sums: list[te.Reduce] = []


def add_up(expr: Any, axis: Any, *others: Any, **options: Any) -> tirx.Expr:
    """`tvm.sum`. A float16 total would stop growing at 2048 times its terms."""
    total = te.sum(expr, axis, *others, **options)
    if isinstance(total, te.Reduce) and dtype_of(total) == "float16" and not total.init:
        total = te.sum(_widened(total.source[0]), list(total.axis), total.condition)
        _wide_sums.append(total)
    return total


def _widened(term: tirx.Expr) -> tirx.Expr:
    # A product of widened factors is what the GEMM kernels take.
    return _widened(term.a) * _widened(term.b) if isinstance(term, tirx.Mul) else term.astype("float32")


def compute(shape: Any, fcompute: Callable[..., Any], *others: Any, **options: Any) -> Any:
    result = te.compute(shape, fcompute, *others, **options)
    is_wide = isinstance(result, te.Tensor) and any(map(result.op.body[0].same_as, _wide_sums))
    return cast(result, "float16") if is_wide else result


NAMES = {
    **{name: getattr(te, name) for name in UNCHANGED.split()},
    "compute": compute,
    "const": const,
    "convert": convert,
    "fmod": lambda x, y: tirx.Mod(_like(x, y), _like(y, x)),
    "if_then_else": select,
    "placeholder": placeholder,
    "prod": product,
    "round": te.nearbyint,
    "select": select,
    "sum": add_up,
}
EXPRESSIONS = {
    **{name: getattr(tirx, name) for name in ("Cast", "Expr", "FloatImm", "IntImm", "Var")},
    "Select": select,
}
