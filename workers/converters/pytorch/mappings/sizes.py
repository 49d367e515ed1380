"""Symbolic numbers: a tensor's sizes, and Python's arithmetic on them. One that is known is a plain number."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from workers.converters.pytorch.mappings.arithmetic import floored_quotient
from workers.converters.pytorch.mappings.unary import truncated
from workers.converters.pytorch.operands import Int, product, reshaped, size_of, sizes_of, tensor
from workers.converters.pytorch.operators import maps
from workers.graph import composites
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import where
from workers.graph.types import TensorType

# By Python's names. Each has its form for numbers and its form for scalars of the graph.
FORMS: dict[str, tuple[Callable[..., Any], str | Callable[..., Value]]] = {
    "_operator.add": (operator.add, "Add"),
    "_operator.sub": (operator.sub, "Sub"),
    "_operator.mul": (operator.mul, "Mul"),
    "_operator.truediv": (operator.truediv, "Div"),
    "_operator.floordiv": (
        operator.floordiv,
        lambda g, x, y: floored_quotient(g, x, y) if x.dtype == "float64" else (x - g.Mod(x, y)) / y,
    ),
    "_operator.mod": (operator.mod, composites.floor_mod),
    "_operator.pow": (math.pow, lambda g, x, y: x * x if y.value == 2 else g.Pow(x, y)),
    "_operator.neg": (operator.neg, "Neg"),
    "_operator.pos": (operator.pos, "Identity"),
    "_operator.abs": (abs, "Abs"),
    "_operator.eq": (operator.eq, "Equal"),
    "_operator.ne": (operator.ne, lambda g, x, y: g.Not(g.Equal(x, y))),
    "_operator.lt": (operator.lt, "Less"),
    "_operator.le": (operator.le, "LessOrEqual"),
    "_operator.gt": (operator.gt, "Greater"),
    "_operator.ge": (operator.ge, "GreaterOrEqual"),
    "_operator.and_": (operator.and_, lambda g, x, y: g.op("And" if x.dtype == "bool" else "BitwiseAnd", x, y)),
    "_operator.or_": (operator.or_, lambda g, x, y: g.op("Or" if x.dtype == "bool" else "BitwiseOr", x, y)),
    "torch.sym_not": (operator.not_, "Not"),
    "torch.sym_max": (max, "Max"),
    "torch.sym_min": (min, "Min"),
    "torch.sym_float": (float, "Identity"),
    "torch.sym_int": (int, truncated),
    "torch._sym_sqrt": (math.sqrt, "Sqrt"),
    "math.trunc": (math.trunc, truncated),
    "math.floor": (math.floor, lambda g, x: g.Floor(g.cast(x, "float64"))),
    "math.ceil": (math.ceil, lambda g, x: g.Ceil(g.cast(x, "float64"))),
    "builtins.round": (round, lambda g, x: g.Round(g.cast(x, "float64"))),
}


def _on_numbers(node_type: str, g: GraphBuilder, *operands: Any, result: TensorType) -> Any:
    on_constants, on_values = FORMS[node_type]
    if not any(isinstance(each, Value) for each in operands):
        return on_constants(*operands)
    dtypes = {result.dtype, *(x.dtype if isinstance(x, Value) else g.constant(x).dtype for x in operands)}
    dtype = next(each for each in ("float64", "int64", "bool") if each in dtypes)
    values = [tensor(g, each, dtype) for each in operands]
    return g.op(on_values, *values) if isinstance(on_values, str) else on_values(g, *values)


for node_type in FORMS:
    namespace, name = node_type.split(".")
    maps(name, namespace)(partial(_on_numbers, node_type))


@maps("sym_ite", "torch")
def conditional(g: GraphBuilder, flag: Any, then: Any, otherwise: Any, *, result: TensorType) -> Value:
    return where(g, tensor(g, flag, "bool"), tensor(g, then, result.dtype), tensor(g, otherwise, result.dtype))


@maps("sym_size.int", takes_complex=True)
def size(g: GraphBuilder, x: Any, dim: int) -> Int:
    return size_of(g, x if isinstance(x, Value) else x.real, dim)


maps("sym_numel")(lambda g, x: product(sizes_of(g, x)))
maps("item _local_scalar_dense")(lambda g, x: reshaped(g, x, []))
