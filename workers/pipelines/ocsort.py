"""OC-SORT (Cao et al., 2023), with PaddleCV's constants. A detection is its corners, score and class."""

from collections.abc import Iterable
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from workers.pipelines.steps.geometry import overlaps

# The filter's state is a box's middle, area and aspect, and the speeds of the first three.
MOTION = np.eye(7) + np.eye(7, k=4)
MOTION_NOISE = np.diag([1, 1, 1, 1, 1e-2, 1e-2, 1e-4])
DETECTION_NOISE = np.diag([1.0, 1, 10, 10])
FIRST_COVARIANCE = np.diag([10.0] * 4 + [1e4] * 3)
# With `use_byte`, detections from this score up may continue a track, and start none.
WEAK_SCORE = 0.1
TINY = 1e-6


class TrackerSettings(BaseModel, extra="forbid", allow_inf_nan=False):
    det_thresh: float = 0.6
    max_age: Annotated[int, Field(ge=0, le=10_000)] = 30
    min_hits: NonNegativeInt = 3
    iou_threshold: float = 0.3
    delta_t: Annotated[int, Field(ge=0, le=10_000)] = 3
    inertia: float = 0.2
    vertical_ratio: float = -1
    min_box_area: float = 0
    use_byte: bool = False


def _middle(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., :2] + boxes[..., 2:4]) / 2


def _heading(start: np.ndarray, ends: np.ndarray) -> np.ndarray:
    way = _middle(ends) - _middle(start)
    return way / (np.linalg.norm(way, axis=-1, keepdims=True) + TINY)


def _measured(box: np.ndarray) -> np.ndarray:
    width, height = box[2:4] - box[:2]
    return np.array([*_middle(box), width * height, width / (height + TINY)])


class Track:
    def __init__(self, number: int, detection: np.ndarray, window: int) -> None:
        self.number, self.latest, self.missed, self.streak = number, detection, 0, 0
        self._state, self._covariance = np.append(_measured(detection), np.zeros(3)), FIRST_COVARIANCE
        self._window, self._age, self._heading = window, 0, np.zeros(2)
        # By age: those of the last `window` frames, or else the latest. The one that began the track is not among them.
        self._seen: dict[int, np.ndarray] = {}

    @property
    def is_confirmed(self) -> bool:
        return bool(self._seen)

    def predict(self) -> np.ndarray:
        """Its box in the next frame."""
        self._state[6] *= self._state[2] + self._state[6] > 0
        self._state, self._covariance = MOTION @ self._state, MOTION @ self._covariance @ MOTION.T + MOTION_NOISE
        self._age, self.streak, self.missed = self._age + 1, self.streak * (not self.missed), self.missed + 1
        recent = {age: box for age, box in self._seen.items() if age >= self._age - self._window}
        self._seen = recent or dict(list(self._seen.items())[-1:])
        with np.errstate(invalid="ignore", divide="ignore"):
            width = np.sqrt(self._state[2] * self._state[3])
            half = np.array([width, self._state[2] / width]) / 2
        return np.append(self._state[:2] - half, self._state[:2] + half)

    def agreement(self, detections: np.ndarray) -> np.ndarray:
        """From 0.5 for one that lies straight ahead, to -0.5 for one behind."""
        if not self._seen:
            return np.zeros(len(detections))
        cosines = _heading(self._seen[min(self._seen)], detections) @ self._heading
        return 0.5 - np.arccos(cosines.clip(-1, 1)) / np.pi

    def observe(self, detection: np.ndarray) -> None:
        if self._seen:
            self._heading = _heading(self._seen[min(self._seen)], detection)
        self.latest, self._seen[self._age], self.missed, self.streak = detection, detection, 0, self.streak + 1
        gain = self._covariance[:, :4] @ np.linalg.inv(self._covariance[:4, :4] + DETECTION_NOISE)
        self._state = self._state + gain @ (_measured(detection) - self._state[:4])
        self._covariance = self._covariance - gain @ self._covariance[:4]


class Tracker:
    def __init__(self, settings: TrackerSettings) -> None:
        self._settings, self._tracks, self._frames, self._started = settings, list[Track](), 0, 0

    def update(self, detections: np.ndarray) -> list[Track]:
        """Those that this frame shows, the newest first."""
        settings, scores = self._settings, detections[:, 4]
        self._frames += 1
        predicted = {track: box for track in self._tracks if np.isfinite(box := track.predict()).all()}
        left = self._match_ahead(predicted, detections[scores > settings.det_thresh])
        if settings.use_byte:
            weak = detections[(scores > WEAK_SCORE) & (scores < settings.det_thresh)]
            self._match({track: box for track, box in predicted.items() if track.missed}, weak)
        # What stopped or turned is still near the place where it was last seen.
        left = self._match({each: each.latest[:4] for each in predicted if each.missed and each.is_confirmed}, left)
        new = [Track(self._started + count, each, settings.delta_t) for count, each in enumerate(left, 1)]
        self._started += len(new)
        self._tracks = [each for each in (*predicted, *new) if each.missed <= settings.max_age]
        least = 0 if self._frames <= settings.min_hits else settings.min_hits
        return [each for each in reversed(self._tracks) if not each.missed and each.streak >= least]

    def _match_ahead(self, boxes: dict[Track, np.ndarray], detections: np.ndarray) -> np.ndarray:
        """The detections that are left. Where overlaps alone do not decide, a track's heading counts."""
        if not (boxes and len(detections)):
            return detections
        shares = overlaps(detections, np.array(list(boxes.values())))
        near = shares > self._settings.iou_threshold
        if near.sum(0).max() == near.sum(1).max() == 1:
            return self._observe(list(boxes), detections, shares, np.argwhere(near))
        ahead = np.transpose([track.agreement(detections) for track in boxes]) * detections[:, 4:5]
        return self._observe(list(boxes), detections, shares, _best_pairs(shares + self._settings.inertia * ahead))

    def _match(self, boxes: dict[Track, np.ndarray], detections: np.ndarray) -> np.ndarray:
        shares = overlaps(detections, np.reshape(list(boxes.values()), (-1, 4)))
        if not (shares > self._settings.iou_threshold).any():
            return detections
        return self._observe(list(boxes), detections, shares, _best_pairs(shares))

    def _observe(
        self, tracks: list[Track], detections: np.ndarray, shares: np.ndarray, pairs: Iterable[np.ndarray]
    ) -> np.ndarray:
        taken = []
        for found, track in (pair for pair in pairs if shares[*pair] >= self._settings.iou_threshold):
            tracks[track].observe(detections[found])
            taken.append(found)
        return np.delete(detections, taken, axis=0)


def _best_pairs(gains: np.ndarray) -> np.ndarray:
    from scipy.optimize import linear_sum_assignment

    return np.transpose(linear_sum_assignment(gains, maximize=True))
