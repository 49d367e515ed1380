"""Compare what an artifact gives on a case with what it should give."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from opforge.errors import InputError, OpforgeError
from opforge.manifest import Verification
from opforge.specs import Verify
from workers.verification.comparison import Expected, compare

# From inputs to outputs. Raises RuntimeError if the run fails.
Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
# Loads an artifact, as a user would.
Start = Callable[[], AbstractContextManager[Run]]


class Reset(tuple[np.ndarray, ...]):
    """In place of inputs, it has an artifact start its state again."""


class NotRun(Exception):
    """Why nothing can be said of the artifact here."""


@dataclass(frozen=True)
class Case:
    sample: str
    oracle: str
    inputs: Sequence[np.ndarray]
    outputs: Mapping[str, Expected]

    @property
    def values(self) -> list[np.ndarray]:
        return [each.values for each in self.outputs.values()]


class Mismatch(OpforgeError):
    """`wrong` has the count of values that differ, for each output that has any."""

    def __init__(self, case: Case, problem: str, wrong: Mapping[str, int], /, **details: object) -> None:
        message = f"the build disagrees with {case.oracle} on {case.sample} inputs: {problem}"
        super().__init__("verification_failed", message, {"oracle": case.oracle, "sample": case.sample, **details})
        self.case, self.problem, self.wrong = case, problem, wrong


def verdict(options: Verify | bool, verify: Callable[[Verify], Verification]) -> Verification:
    if not isinstance(options, Verify):
        return Verification(status="not_run", reason='the request has "verify": false')
    try:
        return verify(options)
    except NotRun as reason:
        if options.required:
            problem = f'verify.required: {reason}; use a worker that can, or leave "required" out'
            raise InputError("verification_not_run", problem) from None
        return Verification(status="not_run", reason=str(reason))


def check(run: Run, case: Case, options: Verify) -> float:
    """The share of the tolerance that the artifact needs on this case."""
    results = results_of(run, case)
    return as_asked(results, case, options, lambda: judge(results, case))


def results_of(run: Run, case: Case, names: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """By these names, or else by those of the case's outputs."""
    try:
        return dict(zip(names or case.outputs, run(case.inputs), strict=True))
    except RuntimeError as error:
        raise Mismatch(case, str(error).strip()[-400:], {}) from None


def as_asked(results: Mapping[str, np.ndarray], case: Case, options: Verify, by_default: Callable[[], float]) -> float:
    """Judge by the request's own tolerance, if it has one. A build that fails only that is no fault of ours."""
    asked = options.model_dump(include={"rtol", "atol"}, exclude_none=True)
    if not asked:
        return by_default()
    try:
        return judge(results, replace(case, outputs={name: replace(e, **asked) for name, e in case.outputs.items()}))
    except Mismatch as mismatch:
        by_default()
        problem = f"verify: {mismatch.problem}; the default tolerance is met, so loosen rtol or atol"
        raise InputError("verification_failed", problem) from None


def judge(results: Mapping[str, np.ndarray], case: Case) -> float:
    """The share of the tolerance that the results need."""
    found = {name: compare(got, case.outputs[name]) for name, got in results.items()}
    wrong = {name: each.wrong for name, each in found.items() if each.wrong}
    if not wrong:
        return max(each.tolerance_used for each in found.values())

    name = next(iter(wrong))
    got, want = results[name], case.outputs[name].values
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        problem = f'"{name}" is {got.dtype}{list(got.shape)}, and should be {want.dtype}{list(want.shape)}'
        raise Mismatch(case, problem, wrong, output=name)
    index = [int(i) for i in np.unravel_index(found[name].first_wrong, got.shape)]
    ours, theirs = (str(each.flat[found[name].first_wrong]) for each in (got, want))
    problem = f'{wrong[name]} of {got.size} values of "{name}" differ; '
    problem += f"the first, at {index}, is {ours} and should be {theirs}"
    raise Mismatch(case, problem, wrong, output=name, index=index, got=ours, expected=theirs)
