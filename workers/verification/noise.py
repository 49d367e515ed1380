"""Allow for a model's own rounding noise, as measured on the inputs at hand, and up to a cap."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from workers.verification.comparison import Expected, compare
from workers.verification.scales import magnitudes, slice_maxima
from workers.verification.tolerances import Tolerances
from workers.verification.verdict import Case, Mismatch, judge

MAX_TRIALS = 32
# A build that is still this many times too far off after the first trials is not worth the others.
FIRST_TRIALS, HOPELESS = 6, 4
# The trials' worst is itself a draw. A quantised network's is taken over whole slices, and so is a steadier one.
MARGIN, QUANTISED_MARGIN = 4, 2
# How many of an output's values may have fallen the other way at a tie: a share, or two rows of detections.
TIPPED_SHARE, TIPPED_COUNT = 0.2, 16


class Undecided(Mismatch):
    """Rounding alone changes the outputs this much, which is more than a check can allow."""


@dataclass
class _Noise:
    """Of one output: how far each of its values has moved from `plain`."""

    name: str
    expected: Expected
    plain: np.ndarray
    tolerances: Tolerances

    def __post_init__(self) -> None:
        self.moves, self.mean_move = np.zeros(self.expected.values.shape), 0.0
        self.changes_shape = False
        self.is_quantised = self.tolerances.is_quantised(self.name, self.plain)

    def add(self, trial: np.ndarray) -> None:
        self.changes_shape |= trial.shape != self.plain.shape
        if trial.shape == self.plain.shape == self.moves.shape and trial.size:
            moves = _distances(trial, self.plain)
            self.moves, self.mean_move = np.maximum(self.moves, moves), max(self.mean_move, magnitudes(moves).mean())

    def allowed(self, got: np.ndarray) -> Expected | None:
        """The widened tolerance, if `got` meets it."""
        cap = self.tolerances.noise_cap(self.name, self.expected.values, self.moves > 0)
        widened = replace(self.expected, atol=self.expected.atol + np.minimum(self._allowance(), cap))
        if wrong := compare(got, widened).wrong:
            if not self.tolerances.has(self.name, "discontinuous") or self.is_quantised:
                return None
            widened = replace(widened, atol=np.where(self.moves > cap, np.inf, widened.atol))
            if wrong > max(TIPPED_SHARE * got.size, TIPPED_COUNT) or compare(got, widened).wrong:
                return None
        return None if self.is_biased(got) else widened

    def unexplained(self, got: np.ndarray, slack: float = 1) -> int:
        """How many values are further off than the noise, with no cap."""
        if got.shape != self.moves.shape:
            return 0 if self.changes_shape else max(got.size, self.moves.size)
        allowance = self._allowance() if got.dtype.kind == "f" or self.is_quantised else np.where(self.moves, np.inf, 0)
        return compare(got, replace(self.expected, atol=self.expected.atol + slack * allowance)).wrong

    def _allowance(self) -> np.ndarray:
        # One flipped rounding reaches any value, so each has the noise of its neighbours.
        return QUANTISED_MARGIN * slice_maxima(magnitudes(self.moves)) if self.is_quantised else MARGIN * self.moves

    def is_biased(self, got: np.ndarray) -> bool:
        """Whether the values are as a whole further off than noise leaves them, though none stands out."""
        if not self.is_quantised or not got.size or got.shape != self.moves.shape:
            return False
        usual = self.expected.rtol * magnitudes(self.expected.values) + self.expected.atol
        excess = (magnitudes(_distances(got, self.expected.values)) - usual).clip(0)
        return bool(excess.mean() > QUANTISED_MARGIN * self.mean_move)


def judge_with_noise(
    results: Mapping[str, np.ndarray],
    case: Case,
    tolerances: Tolerances,
    plain: Sequence[np.ndarray],
    trials: Iterator[list[np.ndarray]],
) -> float:
    """As `judge`. If the results differ, the `trials` show how far rounding can move the oracle's `plain` ones."""
    try:
        return judge(results, case)
    except Mismatch as error:
        mismatch = error
    unperturbed = dict(zip(case.outputs, plain, strict=True))
    noises = {name: _Noise(name, case.outputs[name], unperturbed[name], tolerances) for name in mismatch.wrong}
    widened = dict(case.outputs)
    for number, trial in enumerate(islice(trials, MAX_TRIALS), 1):
        for name, values in zip(case.outputs, trial, strict=True):
            if name in noises:
                noises[name].add(values)
                if allowed := noises[name].allowed(results[name]):
                    widened[name] = allowed
                    del noises[name]
        if not noises:
            return judge(results, replace(case, outputs=widened))
        left = (2 * each.unexplained(results[name], HOPELESS) > mismatch.wrong[name] for name, each in noises.items())
        if number == FIRST_TRIALS and any(left):
            break
    if not any(each.unexplained(results[name]) or each.is_biased(results[name]) for name, each in noises.items()):
        raise Undecided(case, mismatch.problem, mismatch.wrong, **mismatch.details)
    return judge(results, replace(case, outputs=widened))


@np.errstate(all="ignore")
def _distances(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    same = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    return np.where(same, 0, np.nan_to_num(np.abs(ours.astype("float64") - theirs), nan=np.inf, posinf=np.inf))
