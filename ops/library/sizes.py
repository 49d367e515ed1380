"""The calls that give symbolic sizes as a tensor, and that check a requirement on them."""

import math

from opforge.dtypes import DType
from opforge.plugin import DTYPES
from ops.ir.dimensions import Dim
from ops.ir.expressions import Expr, expr, literal, of_size, operation
from ops.ir.stages import Stage
from ops.library.calls import StageDefinition


def _sizes(*, elements: tuple[Dim, ...], shape: tuple[int, ...], dtype: str) -> Stage:
    place: Expr = literal(0, "int64")
    for axis in range(len(shape)):
        step = operation("multiply", "int64", expr("axis", "int64", data=axis), math.prod(shape[axis + 1 :]))
        place = operation("add", "int64", place, step)
    body = of_size(elements[-1])
    for position in reversed(range(len(elements) - 1)):
        is_here = expr("less_equal", "bool", place, literal(position, "int64"))
        body = expr("where", "int64", is_here, of_size(elements[position]), body)
    return Stage(shape, DType(dtype), body if dtype == "int64" else expr("cast", dtype, body))


def _require(*, holds: Dim, code: int) -> Stage:
    return Stage((), DType("int64"), operation("fail_unless", "int64", of_size(holds), code), stored=True)


SIZES = StageDefinition("sizes", _sizes, dtypes=DTYPES)
# It is never dead code. The calls after it may rely on what it has checked.
REQUIRE = StageDefinition("require", _require, dtypes=DTYPES)
