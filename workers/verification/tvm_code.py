"""Verify TVM code against its source's reference, or else against its computation with no schedule."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from ml_dtypes import finfo

from opforge.errors import InputError
from opforge.manifest import Verification
from opforge.specs import Verify
from ops.dsl.oracle import estimate, evaluate, work
from ops.dsl.oracle_ops import NoOracle
from ops.dsl.primitives import OutOfRange
from ops.dsl.traced import Apply, Compute, TracedFunction, points
from workers.tvm_code.checked_runs import looks_unwritten
from workers.tvm_code.execution import at_definition
from workers.tvm_code.tracing import Tracer, TvmOp
from workers.verification.comparison import Expected, has_floats
from workers.verification.custom_ops import MAX_WORK, USUAL_WORK, draws, verify_custom_op
from workers.verification.scales import magnitudes, robust_scales
from workers.verification.tolerances import NETWORK_TOLERANCES
from workers.verification.verdict import Case, Mismatch, NotRun, Run, Start, check

SMALL_SHARE = 0.1
# The tolerance has room for the roundings of this many.
FLOAT16_TERMS = 16
KINDS = ("signed", "positive", "unit")
REFERENCE, UNSCHEDULED = "the source's reference", "the unscheduled compute"

log = logging.getLogger(__name__)


def has_own_loops(traced: TracedFunction) -> bool:
    return any(isinstance(each, Apply) for each in traced.operations)


def verify_tvm_op(
    tracer: Tracer,
    ops: Sequence[tuple[str, TvmOp]],
    names: Sequence[str],
    start: Start,
    options: Verify,
    flushes: bool = False,
) -> Verification:
    """`ops` are of static shapes, each with a label for its sizes. `names` are those of the outputs."""
    first, used = ops[0][1], dict[str, float]()
    found = Verification(status="passed", oracle=REFERENCE if first.reference else UNSCHEDULED)
    found.covers = "source" if first.reference else "compilation"
    if not has_own_loops(first.traced):
        # Our own schedules are held to the error bounds of the compute, whatever the reference allows.
        with suppress(*[NotRun] * bool(first.reference)):
            exact = verify_custom_op([(label, op.traced) for label, op in ops], names, start, options, flushes)
            used = dict.fromkeys(exact.samples or (), exact.tolerance_used or 0)
    if first.reference or has_own_loops(first.traced):
        # Before the library is started, since these checks hold on a worker that cannot run it too.
        cases = list(checked_cases(tracer, first, names, options))
        cases += _wide_cases(tracer, first, cases[0])
        for label, op in ops[1:]:
            cases.append(replace(next(checked_cases(tracer, op, names, options)), sample=label))
        with start() as run:
            used |= {case.sample: _blaming_the_source(first, run, case, options) for case in cases}
    return found.model_copy(update={"samples": list(used), "tolerance_used": round(max(used.values()), 4)})


def with_mapped_ops(
    tracer: Tracer, verify: Callable[[Start, Verify], Verification], has_sample: bool, start: Start, options: Verify
) -> Verification:
    """Verify a model. Its oracle computes its TVM code with no schedule, so each such op has its own checks too."""

    def check_ops() -> None:
        for op in (op for op in tracer.take_unverified() if op.reference or has_own_loops(op.traced)):
            names = [f"output {number}" for number in range(len(op.traced.outputs))]
            case = next(checked_cases(tracer, op, names, options))
            for wide in _wide_cases(tracer, op, case):
                _blaming_the_source(op, partial(evaluate, op.traced.unscheduled or op.traced), wide, options)
            log.info("%s agrees with %s at %s", op.function.name, case.oracle, [list(x.shape) for x in case.inputs])

    check_ops()
    found = verify(start, options)
    # The oracle has met static shapes where the build had symbols.
    check_ops()
    if found.covers and not has_sample and not all(op.reference for op in tracer.ops):
        found.covers = "compilation"
    return found


def checked_cases(tracer: Tracer, op: TvmOp, names: Sequence[str], options: Verify) -> Iterator[Case]:
    """The function has met the first in a checked run. Integers are drawn narrower until they fit as indices."""
    is_checked, has_integers = False, any(each.dtype.is_integer for each in op.traced.inputs)
    random, fault = np.random.default_rng(0), None
    for kind in KINDS:
        for arrays in draws(op.traced.unscheduled or op.traced, kind, random):
            try:
                case = _case(tracer, op, names, kind, arrays)
                results = [] if is_checked else _checked_results(op, arrays)
            except (OutOfRange, InputError) as error:
                is_own = isinstance(error, InputError)
                fault = error if is_own else at_definition(op.function, str(error), "verification_failed")
                if not has_integers or (is_own and getattr(error, "code", "") != "bad_source"):
                    raise fault from None
                continue
            if results:
                _blaming_the_source(op, lambda _: results, case, options)  # noqa: B023
            is_checked = True
            yield case
            break
    if not is_checked:
        assert fault is not None
        raise fault


def _wide_cases(tracer: Tracer, op: TvmOp, usual: Case) -> list[Case]:
    """One that reaches branches such as `x > 6`, if the reference and the compute can both be trusted that far out."""
    plain = op.traced.unscheduled or op.traced
    tensors = [*plain.outputs, *(each for x in plain.operations for each in (*x.inputs, *x.outputs) if each)]
    is_float = all(each.dtype.is_float for each in (*plain.inputs, *plain.outputs))
    has_halves = any(each.dtype == "float16" for each in tensors)
    if not op.reference or not is_float or has_halves or has_own_loops(plain) or work(plain) > USUAL_WORK:
        return []
    arrays = next(draws(plain, "wide", np.random.default_rng(0)))
    try:
        estimates = estimate(plain, arrays).outputs
    except (OutOfRange, NoOracle):
        return []
    if not (results := tracer.expected(op, arrays, is_strict=True)):
        return []
    outputs = dict[str, Expected]()
    for (name, near), values, own in zip(usual.outputs.items(), results, estimates, strict=True):
        # Where a function saturates, its values are far smaller than the reference's own roundings.
        least = np.max(near.atol, initial=0)
        bound = np.where(np.isfinite(own.values), np.maximum(own.error_bound, least), np.inf)
        outputs[name] = _roughly(values, bound, min(each.dtype for each in tensors if each.dtype.is_float), 1)
    return [Case("wide", REFERENCE, arrays, outputs)]


def _checked_results(op: TvmOp, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Empty where this worker cannot give them."""
    try:
        return evaluate(op.traced, arrays) if work(op.traced) <= MAX_WORK else []
    except NoOracle as reason:
        log.info("its accesses are not checked one by one, as %s", reason)
        return []


def _case(tracer: Tracer, op: TvmOp, names: Sequence[str], kind: str, arrays: Sequence[np.ndarray]) -> Case:
    plain = op.traced.unscheduled or op.traced
    floats = (each.dtype for operation in plain.operations for each in (*operation.inputs, *operation.outputs) if each)
    narrowest = min((each for each in floats if each.is_float), default="float64")
    sums = (
        x for x in plain.operations if isinstance(x, Compute) and x.combine == "add" and x.output.dtype == "float16"
    )
    # TVM rounds a float16 total after each term.
    terms = max((points(each.reduced) for each in sums if has_own_loops(op.traced)), default=0)
    roughly = partial(_roughly, narrowest=narrowest, growth=max(1, math.sqrt(terms / FLOAT16_TERMS)))
    if op.reference:
        outputs = [roughly(each, 0) for each in tracer.expected(op, arrays)]
    elif work(plain) > MAX_WORK:
        raise NotRun("NumPy would take too long over it; give the source a reference")
    else:
        try:
            outputs = [roughly(each.values, each.error_bound) for each in estimate(plain, arrays).outputs]
        except NoOracle as reason:
            raise NotRun(f"{reason}; give the source a reference") from None
    return Case(kind, REFERENCE if op.reference else UNSCHEDULED, arrays, dict(zip(names, outputs, strict=True)))


def _roughly(values: np.ndarray, error_bound: np.ndarray | float, narrowest: str, growth: float) -> Expected:
    """As for a network, since TVM fuses and reorders arithmetic, and a reference may use another algorithm."""
    if not has_floats(values):
        return Expected(values, 0, error_bound)
    rtol, of_scale = NETWORK_TOLERANCES[min(narrowest, values.dtype.name)]
    sizes = magnitudes(values)
    # A few sums that happen to cancel are no group of small values.
    small = np.quantile(sizes[sizes > 0], SMALL_SHARE) if sizes.any() else 0
    least = growth * of_scale * np.maximum(robust_scales(sizes), small) + float(finfo(values.dtype).tiny)
    return Expected(values, rtol, np.maximum(least, error_bound))


def _blaming_the_source(op: TvmOp, run: Run, case: Case, options: Verify) -> float:
    try:
        return check(run, case, options)
    except Mismatch as mismatch:
        problem = f"{op.function.name} disagrees with {case.oracle} on {case.sample} inputs: {mismatch.problem}"
        if has_own_loops(op.traced) and any(looks_unwritten(each.values) for each in case.outputs.values()):
            problem += ". Its loops may leave a part of an output unwritten, or read a buffer before they write it"
        error = at_definition(op.function, problem, mismatch.code)
        error.details |= mismatch.details
        raise error from None
