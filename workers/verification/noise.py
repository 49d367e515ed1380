"""Allow for a model's own rounding noise, as measured on the inputs at hand, and up to a cap."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from workers.verification.comparison import Expected, compare, has_floats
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
# Such a value must be within this many tolerances of some trial's. The trials have moved their inputs.
TIPPED_MARGIN = 8
# Unless so many trials gave a third value there that they cannot have shown all that are tied.
MANY_WAYS = 20


class Undecided(Mismatch):
    """Rounding alone changes the outputs this much, which is more than a check can allow."""


@dataclass
class _Noise:
    """Of one output: how far each of its values has moved from `plain`."""

    name: str
    expected: Expected
    plain: np.ndarray
    got: np.ndarray
    tolerances: Tolerances

    def __post_init__(self) -> None:
        self.moves, self.mean_move = np.zeros(self.expected.values.shape), 0.0
        self.changes_shape, self.can_tip = False, self.tolerances.has(self.name, "discontinuous")
        self.is_quantised = self.tolerances.is_quantised(self.name, self.plain)
        self.can_tip &= not self.is_quantised and self.got.shape == self.plain.shape == self.moves.shape
        # For each value: whether a run gave ours, and the expected one.
        self.sides = (self.got, self.expected.values) if self.can_tip else ()
        self.were_given = [~self._differs(self.plain, side) for side in self.sides]
        # And the first other value that a trial gave, and how many gave a third.
        self.second, self.thirds = self.plain, np.zeros((), "uint8")

    def add(self, trial: np.ndarray) -> None:
        self.changes_shape |= trial.shape != self.plain.shape
        if trial.shape == self.plain.shape == self.moves.shape and trial.size:
            moves = _distances(trial, self.plain)
            self.moves, self.mean_move = np.maximum(self.moves, moves), max(self.mean_move, magnitudes(moves).mean())
            if self.can_tip:
                has_tipped, is_first = self._differs(trial, self.plain), ~self._differs(self.second, self.plain)
                self.second = np.where(is_first, trial, self.second)
                self.thirds = self.thirds + (has_tipped & self._differs(trial, self.second))
                pairs = zip(self.were_given, self.sides, strict=True)
                self.were_given = [was_given | ~self._differs(trial, side) for was_given, side in pairs]

    def _differs(self, trial: np.ndarray, other: np.ndarray) -> np.ndarray:
        return _distances(trial, other) > TIPPED_MARGIN * (self.expected.rtol * magnitudes(trial) + self.expected.atol)

    def allowed(self) -> Expected | None:
        """The widened tolerance, if our values meet it."""
        cap, got = self.tolerances.noise_cap(self.name, self.expected.values, self.moves > 0), self.got
        widened = replace(self.expected, atol=self.expected.atol + np.minimum(self._allowance(), cap))
        if wrong := compare(got, widened).wrong:
            if not self.can_tip:
                return None
            is_tied = (np.logical_and(*self.were_given) & self._differs(self.second, self.plain)) | (
                self.thirds >= MANY_WAYS
            )
            widened = replace(widened, atol=np.where(is_tied, np.inf, widened.atol))
            if wrong > self._most_tipped or compare(got, widened).wrong:
                return None
        return None if self.is_biased() else widened

    def is_past_cap(self) -> bool:
        """Whether our values are further off than any number of trials could allow."""
        cap = self.tolerances.noise_cap(self.name, self.expected.values, np.ones(self.moves.shape, bool))
        wrong = compare(self.got, replace(self.expected, atol=self.expected.atol + cap)).wrong
        return wrong > self._most_tipped

    @property
    def _most_tipped(self) -> float:
        return max(TIPPED_SHARE * self.got.size, TIPPED_COUNT) if self.can_tip else 0

    def unexplained(self, margin: float = 1) -> int:
        """How many values are further off than the noise, with no cap."""
        if (got := self.got).shape != self.moves.shape:
            return 0 if self.changes_shape else max(got.size, self.moves.size)
        allowance = self._allowance() if has_floats(got) or self.is_quantised else np.where(self.moves, np.inf, 0)
        return compare(got, replace(self.expected, atol=self.expected.atol + margin * allowance)).wrong

    def _allowance(self) -> np.ndarray:
        # One flipped rounding reaches any value, so each has the noise of its neighbours.
        return QUANTISED_MARGIN * slice_maxima(magnitudes(self.moves)) if self.is_quantised else MARGIN * self.moves

    def is_biased(self) -> bool:
        """Whether the values are as a whole further off than noise leaves them, though none stands out."""
        if not self.is_quantised or not (got := self.got).size or got.shape != self.moves.shape:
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
    noises = {
        name: _Noise(name, case.outputs[name], unperturbed[name], results[name], tolerances) for name in mismatch.wrong
    }
    widened, cannot_pass = dict(case.outputs), any(each.is_past_cap() for each in noises.values())

    def is_all_noise() -> bool:
        return not any(each.unexplained() or each.is_biased() for each in noises.values())

    for number, trial in enumerate(islice(trials, MAX_TRIALS), 1):
        for name, values in zip(case.outputs, trial, strict=True):
            if name in noises:
                noises[name].add(values)
                if allowed := noises[name].allowed():
                    widened[name] = allowed
                    del noises[name]
        if not noises:
            return judge(results, replace(case, outputs=widened))
        # Noise only grows with more trials, so these would leave it undecided too.
        if cannot_pass and is_all_noise():
            break
        left = (2 * each.unexplained(HOPELESS) > mismatch.wrong[name] for name, each in noises.items())
        if number == FIRST_TRIALS and any(left):
            break
    if is_all_noise():
        raise Undecided(case, mismatch.problem, mismatch.wrong, **mismatch.details)
    return judge(results, replace(case, outputs=widened))


@np.errstate(all="ignore")
def _distances(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    same = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    return np.where(same, 0, np.nan_to_num(np.abs(ours.astype("float64") - theirs), nan=np.inf, posinf=np.inf))
