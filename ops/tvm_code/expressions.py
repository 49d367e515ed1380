"""Read TVM's expressions as those of a traced function, with every index proved in range or checked in the run."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from opforge.dtypes import DType
from opforge.graph import Tensor
from ops.dsl.bounds import limits_of
from ops.dsl.builder import Builder
from ops.dsl.indices import in_range
from ops.dsl.traced import COMPARISONS, OF_FLOATS, ROUNDINGS, cast, constant, negated, position, read
from ops.dsl.values import DTYPES
from ops.ir.dimensions import Dim
from ops.ir.expressions import Expr, expr, of_size
from ops.ir.indices import Axis
from ops.ir.stages import identity_of
from ops.library.computes import COMBINERS, INTRINSICS, OPERATORS, SIZE_OPERATORS

# With these, an index stays an index.
INDEX_ARITHMETIC = {"add", "subtract", "multiply", "floor_divide", "mod", "fmod", "minimum", "maximum"}
ON_BOOLS = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "bitwise_xor": "not_equal"}
ON_BOOLS |= {"minimum": "logical_and", "maximum": "logical_or", "multiply": "logical_and"}
SHIFTS = {"LShift": "left_shift", "RShift": "right_shift"}
UNCHANGED = OF_FLOATS | ROUNDINGS | {"abs", "power", "fmod", "isnan"}


class Unreadable(Exception):
    """It means something that a traced function cannot say."""


def dtype_of(value: Any) -> DType:
    dtype = str(value.dtype.dtype if isinstance(value, te.Tensor) else value.ty.dtype)
    if dtype not in DTYPES:
        raise Unreadable(f"the dtype {dtype}")
    return DType(dtype)


class Reader:
    """`sizes` has the meaning of each variable of a shape, and `tensor_of` that of a TE tensor or a buffer."""

    def __init__(self, b: Builder, sizes: Mapping[Any, Dim], tensor_of: Callable[[Any], Tensor]) -> None:
        self.b, self._sizes, self._tensor_of = b, sizes, tensor_of
        self._variables: dict[Any, Expr] = {}
        self._known: dict[tuple[Any, ...], Expr] = {}

    def size(self, extent: Any) -> Dim:
        kind = type(extent).__name__
        if kind in SIZE_OPERATORS:
            return SIZE_OPERATORS[kind](self.size(extent.a), self.size(extent.b))
        if kind == "IntImm" or extent in self._sizes:
            return int(extent) if kind == "IntImm" else self._sizes[extent]
        if kind != "Cast":
            raise Unreadable("a size that follows from no input's shape")
        return self.size(extent.value)

    def compute(self, variables: Sequence[Any], shape: Sequence[Dim], body: Any) -> Tensor:
        """The tensor whose element at these variables is `body`, which may be a `Reduce`."""
        axes = tuple(Axis(extent, variable.name) for variable, extent in zip(variables, shape, strict=True))
        self._variables, self._known = dict(zip(variables, map(position, axes), strict=True)), {}
        self.b.check_size(shape, dtype := dtype_of(body))
        if 0 in shape or not isinstance(body, tirx.Reduce):
            return self.b.store(axes, constant(0, dtype) if 0 in shape else self.value(body)).output
        combine, reduced, conditions = _combiner(body, dtype), list[Axis](), list[Expr]()
        for each in body.axis:
            reduced.append(self._reduced_axis(each, conditions))
        # Bools have no reductions of their own.
        working = "uint8" if dtype == "bool" else dtype
        nothing = constant(combine == "minimum" if dtype == "bool" else identity_of(combine, dtype), working)
        if any(axis.extent == 0 for axis in reduced):
            return self.b.store(axes, cast(nothing, dtype)).output
        with self.b.assuming(*conditions):
            holds = self._truth(body.condition)
        conditions += [] if holds is constant(True, "bool") else [holds]
        with self.b.assuming(*conditions):
            term = cast(self.value(body.source[body.value_index]), working)
        term = expr("where", working, self.b.all_of(conditions), term, nothing) if conditions else term
        total = self.b.store(axes, term, combine, tuple(reduced)).output
        return total if dtype == working else self.b.store(axes, cast(read(total, *map(position, axes)), dtype)).output

    def _reduced_axis(self, variable: Any, conditions: list[Expr]) -> Axis:
        """One whose extent varies gets its largest, and a condition."""
        start, count = self.index(variable.dom.min), self.index(variable.dom.extent)
        if count.reads_data:
            raise Unreadable("a range that the data decides")
        axis = Axis(self.b.bounds().symbolic(count)[1] if count.axes else self.size(variable.dom.extent))
        conditions += [expr("less", "bool", position(axis), count)] if count.axes else []
        self._variables[variable.var] = position(axis) if start is constant(0) else _of("add", start, position(axis))
        return axis

    def _truth(self, tir: Any) -> Expr:
        """TOPI gives an integer for the condition of some reductions."""
        value = self.value(tir)
        return constant(bool(value.data), "bool") if value.op == "constant" else cast(value, "bool")

    def index(self, tir: Any) -> Expr:
        return self._widened(self.value(tir))

    def _widened(self, value: Expr) -> Expr:
        """As an int64. TVM's indices are int32s, and the passes know only those that cannot overflow."""
        if value.op == "constant":
            return constant(int(value.data))
        if value.op == "cast" and value.args[0].dtype == "int64" and not value.reads_data:
            (low, high), (least, most) = self.b.bounds(guarded=False).of(value.args[0]), limits_of(value.dtype)
            if value.has_sizes or least <= low <= high <= most:
                return value.args[0]
        return cast(value, "int64")

    def value(self, tir: Any) -> Expr:
        key = (tir, *self.b.guards)
        if key not in self._known:
            self._known[key] = self.b.bounded(self._value(tir, dtype_of(tir)))
        return self._known[key]

    def _value(self, tir: Any, dtype: DType) -> Expr:
        kind = type(tir).__name__
        if kind == "Var":
            return cast(self._variables[tir] if tir in self._variables else of_size(self.size(tir)), dtype)
        if kind in ("IntImm", "FloatImm"):
            return constant(tir.value, dtype)
        if kind in OPERATORS or kind in SHIFTS:
            return self._binary((OPERATORS | SHIFTS)[kind], tir)
        if kind in ("Not", "BitwiseNot"):
            return negated(self.value(tir.a)) if dtype == "bool" else _of("invert", self.value(tir.a))
        if kind == "Cast":
            value = self.value(tir.value)
            return cast(self._widened(value) if _is_index(value) else value, dtype)
        if kind == "Select":
            return self._choice(tir.condition, tir.true_value, tir.false_value)
        if kind == "TensorLoad":
            return self._read(tir.source, tir.indices)
        if kind == "Let":
            self._variables[tir.var] = self.value(tir.value)
            return self.value(tir.body)
        if kind != "Call":
            raise Unreadable(f"TVM's {kind}")
        name, arguments = getattr(tir.op, "name", "a call").rpartition(".")[2], list(tir.args)
        if name == "tensor_load":
            return self._read(arguments[0], arguments[1:])
        if name == "if_then_else":
            return self._choice(*arguments)
        if name not in FORMULAS and not (INTRINSICS.get(name, name) in UNCHANGED and dtype.kind in ("float", "bool")):
            raise Unreadable(f"TVM's {name}")
        operands = list(map(self.value, arguments))
        return FORMULAS[name](*operands) if name in FORMULAS else expr(INTRINSICS.get(name, name), dtype, *operands)

    def _binary(self, op: str, tir: Any) -> Expr:
        a = self.value(tir.a)
        # As in C, the right side counts only where the left leaves the result open.
        with self.b.assuming(*{"logical_and": [a]}.get(op, [negated(a)] if op == "logical_or" else [])):
            b = self.value(tir.b)
        dtype = a.dtype
        if dtype == "bool" and op in ON_BOOLS:
            op = ON_BOOLS[op]
        if dtype == "bool" and not op.startswith("logical"):
            if op not in COMPARISONS:
                raise Unreadable(f"{op} on bools")
            a, b = cast(a, "uint8"), cast(b, "uint8")
        if op in INDEX_ARITHMETIC | COMPARISONS | {"divide"} and _is_index(a) and _is_index(b):
            a, b = self._widened(a), self._widened(b)
        if op in COMPARISONS:
            return expr(op, "bool", a, b)
        if dtype.is_integer and op in ("divide", "fmod"):
            is_natural = all(self.b.bounds().of(each)[0] >= 0 for each in (a, b))
            if op == "divide":
                a, op = a if is_natural else _of("subtract", a, _of("fmod", a, b)), "floor_divide"
            elif is_natural:
                op = "mod"
        return cast(_of(op, a, cast(b, a.dtype)), dtype)

    def _choice(self, condition: Any, chosen: Any, other: Any) -> Expr:
        holds = self._truth(condition)
        if (decided := self.b.bounds().decide(holds)) is not None:
            return self.value(chosen if decided else other)
        with self.b.assuming(holds):
            first = self.value(chosen)
        with self.b.assuming(negated(holds)):
            second = self.value(other)
        sides = [self._widened(each) for each in (first, second)] if _is_index(first) and _is_index(second) else None
        return cast(expr("where", "int64" if sides else first.dtype, holds, *(sides or (first, second))), first.dtype)

    def _read(self, source: Any, indices: Sequence[Any]) -> Expr:
        tensor = self._tensor_of(source)
        pairs = enumerate(zip(indices, tensor.shape, strict=True))
        return read(tensor, *(in_range(self.b, self.index(at), size, n, wraps=False) for n, (at, size) in pairs))


def _is_index(value: Expr) -> bool:
    return value.dtype in ("int32", "int64") and not value.reads_data


def _combiner(body: Any, dtype: DType) -> str:
    """Of several results, each must be a reduction by itself, as a sum and a sum of squares are."""
    combiner, own = body.combiner, body.value_index
    result, start = combiner.result[own], (body.init or combiner.identity_element)[own]
    combine = OPERATORS.get(type(result).__name__, "")
    if dtype == "bool":
        combine = {"logical_and": "minimum", "logical_or": "maximum"}.get(ON_BOOLS.get(combine, combine), "")
    is_plain = combine in COMBINERS and {result.a, result.b} == {combiner.lhs[own], combiner.rhs[own]}
    if not is_plain or not isinstance(start, tirx.IntImm | tirx.FloatImm):
        raise Unreadable("a reduction other than a sum, a product, a maximum or a minimum")
    ours = combine == "minimum" if dtype == "bool" else identity_of(combine, dtype)
    # TVM starts a float's maximum from the least number that is finite.
    is_limit = dtype.is_float and math.isinf(ours) and start.value * np.sign(ours) >= float(np.finfo(dtype).max)
    if start.value != ours and not is_limit:
        raise Unreadable("a reduction with a start of its own")
    return combine


def _of(op: str, *operands: Expr | float) -> Expr:
    dtype = next(each.dtype for each in operands if isinstance(each, Expr))
    return expr(op, dtype, *(each if isinstance(each, Expr) else constant(each, dtype) for each in operands))


def _exponential(base: float) -> Callable[[Expr], Expr]:
    return lambda x: _of("power", base, x)


FORMULAS: dict[str, Callable[..., Expr]] = {
    "exp10": _exponential(10),
    "exp2": _exponential(2),
    "fma": lambda a, b, c: _of("add", _of("multiply", a, b), c),
    "likely": lambda condition: condition,
    "log10": lambda x: _of("divide", _of("log", x), math.log(10)),
    "log2": lambda x: _of("divide", _of("log", x), math.log(2)),
    "rsqrt": lambda x: _of("divide", 1, _of("sqrt", x)),
}
