"""Run a bundle through its C ABI, as a caller would, against an oracle."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from opforge.errors import InputError, OpforgeError
from opforge.manifest import Verification
from opforge.plugin import Target
from opforge.specs import Verify
from ops.plugins import why_not_runnable
from workers.compiler.comparison import Expected, compare
from workers.compiler.opforge_bundle import Bundle
from workers.compiler.oracles import Case, NoOracle

# Fills the buffers and their surroundings, to show values that are never written, and writes that stray.
POISON = 0x4D
GUARD_BYTES = 256
# An odd count, so that the shares are uneven.
THREADS = 3


class _Guarded:
    """An array that is aligned to its element size and no more, between guard bytes."""

    def __init__(self, shape: Iterable[int], dtype: np.dtype) -> None:
        size = int(np.prod(list(shape))) * dtype.itemsize
        raw = np.full(size + 2 * GUARD_BYTES, POISON, "uint8")
        start = 64 + -raw.ctypes.data % 64 + dtype.itemsize
        self.array = raw[start : start + size].view(dtype).reshape(list(shape))
        self._guards = (raw[:start], raw[start + size :])

    def is_intact(self) -> bool:
        return all((guard == POISON).all() for guard in self._guards)


def verify(folder: Path, target: Target, cases: Iterable[Case], options: Verify | bool) -> Verification:
    if not isinstance(options, Verify):
        return Verification(status="not_run", reason='the request has "verify": false')
    reason = why_not_runnable(target)
    if reason is None:
        try:
            with Bundle(folder, THREADS) as bundle:
                results = [(case.sample, case.oracle, _check(bundle, case, options)) for case in cases]
            samples, oracles, used = zip(*results, strict=True)
            return Verification(
                status="passed",
                oracle=oracles[0],
                covers="source",
                samples=list(samples),
                tolerance_used=round(max(used), 4),
            )
        except NoOracle as error:
            reason = str(error)
    if options.required:
        raise InputError(
            "verification_not_run", f'verify.required: {reason}; use a worker that can, or leave "required" out'
        )
    return Verification(status="not_run", reason=reason)


def _check(bundle: Bundle, case: Case, options: Verify) -> float:
    """The share of the tolerance that the bundle needs on one case."""
    inputs = [_Guarded(array.shape, array.dtype) for array in case.inputs]
    outputs = [_Guarded(port["shape"], np.dtype(port["dtype"])) for port in bundle.manifest["outputs"]]
    for guarded, array in zip(inputs, case.inputs, strict=True):
        guarded.array[...] = array
    try:
        results = bundle(*(each.array for each in inputs), out=[each.array for each in outputs])
    except RuntimeError as error:
        raise _failure(case, str(error)) from None
    if not all(each.is_intact() for each in inputs + outputs):
        raise _failure(case, "the library wrote outside its buffers")
    pairs = zip(bundle.manifest["outputs"], results, case.outputs, strict=True)
    return max(_check_output(case, port["name"], got, expected, options) for port, got, expected in pairs)


def _check_output(case: Case, name: str, got: np.ndarray, default: Expected, options: Verify) -> float:
    want = default.values
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise _failure(case, f'"{name}" is {got.dtype}{list(got.shape)}, and should be {want.dtype}{list(want.shape)}')
    asked = options.model_dump(include={"rtol", "atol"}, exclude_none=True)
    result = compare(got, replace(default, **asked))
    allowed = default.near_ties * got.size
    if result.wrong <= allowed:
        return result.tolerance_used
    index = [int(i) for i in np.unravel_index(result.first_wrong, got.shape)]
    ours, theirs = str(got.flat[result.first_wrong]), str(want.flat[result.first_wrong])
    problem = f'{result.wrong} of {got.size} values of "{name}" differ; '
    problem += f"the first, at {index}, is {ours} and should be {theirs}"
    if asked and compare(got, default).wrong <= allowed:
        raise InputError(
            "verification_failed", f"verify: {problem}; the default tolerance is met, so loosen rtol or atol"
        )
    raise _failure(case, problem, output=name, index=index, got=ours, expected=theirs)


def _failure(case: Case, problem: str, **details: object) -> OpforgeError:
    message = f"the build disagrees with {case.oracle} on {case.sample} inputs: {problem}"
    return OpforgeError("verification_failed", message, {"oracle": case.oracle, "sample": case.sample, **details})
