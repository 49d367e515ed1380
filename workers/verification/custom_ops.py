"""Verify a custom op against the NumPy evaluation of its source."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from opforge.graph import Tensor
from opforge.manifest import Verification
from opforge.specs import Verify
from ops.dsl.error_bounds import Estimate
from ops.dsl.oracle import Evaluation, estimate, work
from ops.dsl.oracle_ops import NoOracle
from ops.dsl.primitives import OutOfRange
from ops.dsl.traced import Apply, Compute, OnnxNode, PortCast, TracedFunction
from ops.ir.expressions import subexpressions
from ops.library.stock import STOCK
from workers.verification.comparison import Expected, has_floats
from workers.verification.samples import sample
from workers.verification.verdict import Case, Mismatch, NotRun, Run, Start, check

# In values that the oracle computes. No more samples are drawn after about a second's worth. An operation of more than
# a few seconds' worth is checked in part, unless that decides nothing. Past some minutes' worth, that is all that is
# tried.
USUAL_WORK, STEP_WORK, MAX_WORK = 2**26, 2**28, 2**34
# A value tells a right build from a wrong one if its error bound is less than this share of the output's usual size, or
# of 1.
TELLING_BOUND = 0.1
# How far `wide` samples spread, to reach branches such as `x > 20`.
WIDE = 16


def verify_custom_op(
    traces: Iterable[tuple[str, TracedFunction]],
    names: Sequence[str],
    start: Start,
    options: Verify,
    flushes: bool = False,
) -> Verification:
    """`traces` are of static shapes, each with a label for its sizes. The first gets every kind of input.

    `names` are those of the outputs. `flushes` says that the target may take a float32 denormal for zero.
    """
    (_, first), *others = traces
    with start() as run:
        used = _shares_used(first, names, run, options, flushes)
        for label, traced in others:
            with suppress(NotRun):
                used[label] = max(_shares_used(traced, names, run, options, flushes, usual_work=0).values())
    worst = round(max(used.values()), 4)
    return Verification(status="passed", oracle="numpy", covers="source", samples=list(used), tolerance_used=worst)


def _shares_used(
    traced: TracedFunction, names: Sequence[str], run: Run, options: Verify, flushes: bool, usual_work: int = USUAL_WORK
) -> dict[str, float]:
    used, untold, cost = dict[str, float](), set(names), work(traced)
    for kind, arrays, found in _evaluations(traced, cost, flushes):
        case = Case(kind, "numpy", arrays, dict(zip(names, map(_expected, found.outputs), strict=True)))
        try:
            used[kind] = check(partial(_where_decided, run, found.outputs), case, options)
        except Mismatch as mismatch:
            if mismatch.wrong or not found.may_fail:
                raise
            continue
        untold -= {name for name, each in zip(names, found.outputs, strict=True) if _tells(each)}
        is_enough = len(used) > 1 or cost > STEP_WORK or not usual_work
        if not untold and cost * (len(used) + 1) >= usual_work and is_enough:
            break
    if untold and cost > MAX_WORK:
        raise NotRun("NumPy would take too long over it; verify the same source at smaller shapes")
    if not used:
        raise NotRun("every random input gives an index that is out of range")
    if untold:
        raise NotRun(f'random inputs decide nothing of "{min(untold)}", as rounding alone could change it that much')
    return used


def _evaluations(
    traced: TracedFunction, cost: float, flushes: bool
) -> Iterator[tuple[str, list[np.ndarray], Evaluation]]:
    """For each kind of sample, the first draw whose indices are all in range."""
    random = np.random.default_rng(0)
    # What a reduction or another op makes of huge values depends on its order.
    is_plain = all(isinstance(x, PortCast) or (isinstance(x, Compute) and not x.combine) for x in traced.operations)
    rounds = [("signed", float(STEP_WORK))] * (cost > STEP_WORK)
    rounds += [
        (kind, math.inf) for kind in ("signed", "positive", "wide", "unit", *["special"] * is_plain) if cost <= MAX_WORK
    ]
    for kind, most_work in rounds:
        for arrays in draws(traced, kind, random):
            try:
                found = estimate(traced, arrays, most_work=most_work, flushes=flushes)
                yield f"{kind}, in part" if found.is_partial else kind, arrays, found
                break
            except OutOfRange:
                continue
            except NoOracle as reason:
                raise NotRun(str(reason)) from None


def draws(traced: TracedFunction, kind: str, random: np.random.Generator) -> Iterator[list[np.ndarray]]:
    """Inputs of one kind, each time with narrower indices."""
    for ranges in _integer_ranges(traced, kind):
        yield [_draw(tensor, kind, random, each) for tensor, each in zip(traced.inputs, ranges, strict=True)]


def _draw(tensor: Tensor, kind: str, random: np.random.Generator, integers: tuple[int, int] | None) -> np.ndarray:
    if tensor.dtype.is_integer and integers:
        most = int(np.iinfo(tensor.dtype).max)
        return sample(tensor.shape, tensor.dtype, "signed", random, (min(integers[0], most), min(integers[1], most)))
    drawn = sample(tensor.shape, tensor.dtype, "signed" if kind == "wide" else kind, random, (0, 0))
    return np.asarray(drawn * WIDE).astype(tensor.dtype) if kind == "wide" and tensor.dtype.is_float else drawn


def _integer_ranges(traced: TracedFunction, kind: str) -> Iterator[list[tuple[int, int] | None]]:
    """An input that indices are made from takes ever narrower ranges. None asks for the dtype's special values."""
    usual = {"signed": (-100, 100), "positive": (1, 9), "wide": (-30_000, 30_000), "unit": (0, 3)}.get(kind)
    extents, tried = _indexed_extents(traced), list[list[tuple[int, int] | None]]()
    for shrink in (0, 1, 2, 8, 2**62) if extents else (0,):
        ranges = []
        for tensor in traced.inputs:
            extent = extents.get(tensor)
            if not extent:
                ranges.append(usual)
            elif shrink:
                ranges.append((0, (extent - 1) // shrink))
            else:
                ranges.append((-extent * (kind == "signed" and tensor.dtype.kind != "uint"), extent - 1))
        if ranges not in tried:
            tried.append(ranges)
            yield ranges
    if extents:
        yield [(1, 1) if tensor in extents else usual for tensor in traced.inputs]


def _indexed_extents(traced: TracedFunction) -> dict[Tensor, int]:
    """For each tensor that an index is made from, the least size that it indexes."""
    extents: dict[Tensor, int] = {}

    def limit(tensors: Sequence[Tensor | None], extent: int) -> None:
        extents.update({each: min(extent, extents.get(each, extent)) for each in tensors if each})

    for operation in reversed(traced.operations):
        for extent in (extents[each] for each in operation.outputs if each in extents):
            limit(operation.inputs, extent)
        if isinstance(operation, OnnxNode) and operation.inputs and operation.inputs[0]:
            limit(
                [each for each in operation.inputs[1:] if each and each.dtype in ("int32", "int64")],
                min(operation.inputs[0].shape, default=1),
            )
        if isinstance(operation, Apply) and operation.definition.name == STOCK.name:
            # Its loops do not say which of its integers are indices.
            largest = max((size for each in operation.inputs for size in each.shape), default=1)
            limit([each for each in operation.inputs if each.dtype.is_integer], largest)
        for node in subexpressions(operation.body) if isinstance(operation, Compute) else ():
            if node.op == "checked":
                limit([each.data for each in subexpressions(node) if each.op == "read"], node.data)
    return extents


def _expected(found: Estimate) -> Expected:
    # Any tolerance at all lets a zero have either sign.
    is_float = has_floats(found.values)
    return Expected(found.values, 1e-300 * is_float, np.where(found.error_bound < np.inf, found.error_bound, 0))


def _where_decided(run: Run, expected: Sequence[Estimate], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The results, with the oracle's own value wherever any value could be right."""
    return [
        np.where(want.error_bound < np.inf, got, want.values)
        if (got.shape, got.dtype) == (want.values.shape, want.values.dtype)
        else got
        for got, want in zip(run(inputs), expected, strict=True)
    ]


@np.errstate(over="ignore")
def _tells(found: Estimate) -> bool:
    sizes = np.abs(found.wide[np.isfinite(found.wide)])
    usual = max(float(sizes.mean()) if sizes.size else 0, 1)
    return not found.values.size or bool(np.any(found.error_bound <= TELLING_BOUND * usual))
