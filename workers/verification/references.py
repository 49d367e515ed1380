"""Verify an op against its definition's NumPy reference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from ml_dtypes import finfo

from opforge.graph import Call
from opforge.manifest import Verification
from opforge.specs import Verify
from ops.dsl.error_bounds import FLOAT32_TINY
from workers.verification.comparison import Expected, has_floats
from workers.verification.samples import sample
from workers.verification.sizes import Shapes, Sized
from workers.verification.verdict import Case, Start, check

# float64 sums have no wider type to accumulate in.
FLOAT64_SUM_TOLERANCE = 1e-11
# These two have the same denormals.
FLUSHED = ("float32", "bfloat16")


def verify_op(
    call: Call, start: Start, options: Verify, flushes: bool = False, sizes: Sequence[Sized] = ()
) -> Verification:
    """`flushes` says that the target may take a float32 denormal for zero."""
    with start() as run:
        cases = op_cases(call, flushes, sizes[0].shapes if sizes else None)
        used = {case.sample: check(run, case, options) for case in cases}
        for each in sizes:
            used[each.label] = check(
                run, replace(next(op_cases(call, flushes, each.shapes)), sample=each.label), options
            )
    worst = round(max(used.values()), 4)
    return Verification(status="passed", oracle="numpy", covers="source", samples=list(used), tolerance_used=worst)


def op_cases(call: Call, flushes: bool, shapes: Shapes | None = None) -> Iterator[Case]:
    """`shapes` are those of the inputs that are no constants."""
    definition, (output,) = call.definition, call.outputs
    assert definition.reference is not None
    tensors = [tensor for tensor in call.inputs if tensor is not None]
    given = iter(shapes or ())
    tensors = [replace(each, shape=next(given)) if shapes and each.value is None else each for each in tensors]
    random = np.random.default_rng(0)
    # What a sum of huge values gives depends on its order.
    for kind in ("signed", "positive") if definition.magnitude else ("signed", "positive", "special"):
        integers = (-100, 100) if kind == "signed" else (1, 9)
        arrays = [sample(t.shape, t.dtype, kind, random, integers) if t.value is None else t.value for t in tensors]
        if flushes:
            arrays = [_without_tiny(a) if t.value is None else a for a, t in zip(arrays, tensors, strict=True)]
        with np.errstate(all="ignore"):
            wide = [each.astype("float32") if each.dtype.name == "bfloat16" else each for each in arrays]
            values = np.asarray(definition.reference(*wide, **call.attrs)).astype(output.dtype)
            can_cancel = definition.magnitude if has_floats(values) else None
            magnitude = can_cancel(*wide, **call.attrs) if can_cancel else None
        inputs = [array for array, tensor in zip(arrays, tensors, strict=True) if tensor.value is None]
        expected = _within_ulps(values if output.shape else values.reshape(()), definition.ulps, magnitude)
        if flushes and output.dtype in FLUSHED:
            is_denormal = (expected.values != 0) & (np.abs(expected.values) <= FLOAT32_TINY)
            expected = replace(expected, atol=expected.atol + FLOAT32_TINY * is_denormal)
        yield Case(kind, "numpy", inputs, {output.name: expected})


def _without_tiny(array: np.ndarray) -> np.ndarray:
    """Some instructions flush an operand and others do not, so no one result would be right."""
    if array.dtype.name not in FLUSHED:
        return array
    return np.where(np.abs(array) <= FLOAT32_TINY, np.copysign(0, array), array).astype(array.dtype)


def _within_ulps(values: np.ndarray, ulps: int, magnitude: np.ndarray | None) -> Expected:
    if not has_floats(values) or not ulps:
        return Expected(values)
    info = finfo(values.dtype)
    working = ulps * float(finfo(np.result_type(values.dtype, "float32")).eps)
    # 16-bit floats are computed in float32 and rounded once.
    steps = 1 if values.itemsize == 2 else ulps
    denormals = steps * float(info.smallest_subnormal)
    if magnitude is None:
        return Expected(values, steps * float(info.eps), denormals)
    return Expected(
        values, float(info.eps), max(working, FLOAT64_SUM_TOLERANCE) * np.nan_to_num(magnitude, nan=0) + denormals
    )
