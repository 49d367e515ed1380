"""`KeyFrameExtractionOp`"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, Literal

import cv2
import numpy as np
from pydantic import BaseModel, Field, PositiveInt, model_validator

from opforge.errors import InputError
from workers.pipelines.registry import registry

# The key frames of a video are in memory at once.
MAX_KEY_FRAME_BYTES = 2**31


class Rules(BaseModel, extra="forbid", allow_inf_nan=False):
    """A frame is kept if any of them picks it."""

    thresh: float | None = None
    use_top_order: bool = False
    num_top_frames: PositiveInt | None = None
    use_local_maxima: bool | None = False
    window_len: int | None = Field(None, ge=3)

    @model_validator(mode="after")
    def _has_a_window(self) -> "Rules":
        if self.use_local_maxima and not self.window_len:
            raise ValueError("use_local_maxima needs window_len; add it")
        return self

    def pick(self, changes: np.ndarray) -> set[int]:
        """`changes[n]` is from frame n to frame n + 1."""
        picked = list(np.argsort(-changes, kind="stable")[: self.num_top_frames] + 1) if self.use_top_order else []
        if self.thresh is not None:
            rises = np.diff(changes) / np.maximum(changes[:-1], changes[1:]).clip(np.finfo(float).tiny)
            picked += list(np.flatnonzero(rises >= self.thresh) + 2)
        if self.use_local_maxima and len(changes) > 3:
            smooth = _smoothed(changes, min(self.window_len or 0, len(changes) - 1))
            picked += list(np.flatnonzero((smooth[1:-1] > smooth[:-2]) & (smooth[1:-1] > smooth[2:])) + 1)
        return set(map(int, picked))


def _smoothed(values: np.ndarray, width: int) -> np.ndarray:
    """By a Hann window. Each end is continued by its mirror image through the last point, as PaddleCV places that."""
    before, after = 2 * values[0] - values[2 : width + 1][::-1], 2 * values[-1] - values[1 - width :][::-1]
    window = np.hanning(width)
    return np.convolve(np.concatenate([before, values, after]), window / window.sum(), "same")[width - 1 : 1 - width]


@registry.step("KeyFrameExtractionOp", kind="connector", writes=["key_frames", "key_frames_id"], crops="makes")
def key_frames(
    video_path: Iterable[np.ndarray], *, algo: Literal["luv_diff"] = "luv_diff", params: Rules
) -> dict[str, Any]:
    """The frames at which a video changes most, by its colours in CIELUV."""
    changes, size = [], 0
    for before, after in pairwise(cv2.cvtColor(frame, cv2.COLOR_RGB2Luv) for frame in video_path):
        changes.append(cv2.norm(before, after, cv2.NORM_L1) / (after.size / 3))
        size = after.nbytes
    picked = params.pick(np.array(changes))
    if len(picked) * size > MAX_KEY_FRAME_BYTES:
        problem = f"the video has {len(picked)} key frames, which take over {MAX_KEY_FRAME_BYTES} bytes"
        raise InputError("too_large", f"{problem}; pick fewer, or send it in parts")
    return {
        "key_frames": [x for number, x in enumerate(video_path) if number in picked],
        "key_frames_id": sorted(picked),
    }
