"""How far one model's outputs are from another's, over many samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opforge.manifest import Accuracy, OutputAccuracy
from opforge.specs import AccuracyGoal
from workers.graph.types import TensorType

# It stands for an infinite error, which JSON cannot hold.
HUGE = float(np.finfo("float32").max)
# A share of samples is seldom the float that the request spells.
ROUNDING = 1e-12


@dataclass
class Distance:
    """Of one tensor. Its sums run over all the samples, as if they were one vector."""

    products: float = 0
    our_squares: float = 0
    their_squares: float = 0
    error_squares: float = 0
    max_error: float = 0
    rows: int = 0
    agreeing_rows: int = 0

    def add(self, got: np.ndarray, want: np.ndarray, port: TensorType | None = None) -> float:
        """Gives this sample's largest error."""
        ours, theirs = _comparable(got, want, port or TensorType())
        if ours.ndim and ours.size:
            agree = ours.argmax(-1) == theirs.argmax(-1)
            self.rows, self.agreeing_rows = self.rows + agree.size, self.agreeing_rows + int(agree.sum())
        # A mask's infinities, where both have them, would drown all else.
        counts = (ours != theirs) | (np.abs(theirs) < HUGE)
        ours, theirs = ours[counts], theirs[counts]
        errors = np.abs(ours - theirs)
        self.products += float((ours * theirs).sum())
        self.our_squares += float(np.square(ours).sum())
        self.their_squares += float(np.square(theirs).sum())
        self.error_squares += float(np.square(errors).sum())
        self.max_error = max(self.max_error, worst := float(errors.max(initial=0)))
        return worst

    @property
    def cosine(self) -> float:
        lengths = math.sqrt(self.our_squares) * math.sqrt(self.their_squares)
        return 1.0 if not self.error_squares else min(self.products / lengths, 1.0) if lengths else 0.0

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.error_squares / self.their_squares) if self.their_squares else float(self.max_error > 0)

    def described(self, name: str) -> OutputAccuracy:
        agreement = self.agreeing_rows / self.rows if self.rows else 1.0
        return OutputAccuracy(name=name, cosine=self.cosine, max_error=self.max_error, top1_agreement=agreement)


def _comparable(got: np.ndarray, want: np.ndarray, port: TensorType) -> list[np.ndarray]:
    """As finite, real values of one shape. Where the data decides a size, what one side lacks counts as zeros."""
    shape = np.maximum(got.shape, want.shape) if got.shape != want.shape else None
    arrays = []
    for array in (got, want):
        real = (np.asarray(array, "float64") - (port.zero_point or 0)) * (port.scale or 1)
        real = np.asarray(np.nan_to_num(real, nan=HUGE).clip(-HUGE, HUGE))
        arrays.append(real if shape is None else np.pad(real, [(0, more) for more in shape - real.shape]))
    return arrays


def hits(scores: np.ndarray, labels: np.ndarray) -> float:
    """The share of one sample's rows whose largest score is at their label."""
    found = np.atleast_1d(scores).argmax(-1).ravel() if scores.size else np.zeros(0)
    return float(np.mean(found == labels.ravel())) if found.size == labels.size > 0 else 0.0


def shortfalls(accuracy: Accuracy, goal: AccuracyGoal) -> Sequence[str]:
    """How it misses the goal, if it does. With no labels, every answer that changes counts as a drop."""
    found = [
        f'the cosine of "{each.name}" is {each.cosine:.15g}, under {goal.min_cosine}'
        for each in accuracy.outputs
        if goal.min_cosine is not None and each.cosine < goal.min_cosine
    ]
    drop = 1 - accuracy.outputs[0].top1_agreement
    if accuracy.top1 is not None and accuracy.source_top1 is not None:
        drop = accuracy.source_top1 - accuracy.top1
    if goal.max_top1_drop is not None and drop > goal.max_top1_drop + ROUNDING:
        found.append(f"top-1 drops by {drop:.4g}, over {goal.max_top1_drop}")
    return found
