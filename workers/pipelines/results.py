"""Run a pipeline on a run's frames. Each record and picture goes to the disk at once, so memory does not grow."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Any

import cv2
import numpy as np
from pydantic_core import to_json

from opforge.errors import InputError
from opforge.steps import Drawing
from workers.pipelines.given import Given
from workers.pipelines.images import Frame
from workers.pipelines.pipeline import Pipeline

MAX_JPEG_SIDE = 65_500
PROGRESS_EVERY = 100
MAX_WARNINGS = 20

log = logging.getLogger(__name__)


def write_results(pipeline: Pipeline, frames: Iterable[Frame], path: Path, given: Given) -> None:
    """The pictures go beside the records."""
    pipeline.check_given(given.keys)
    path.parent.mkdir()
    totals: Counter[str] = Counter()
    with closing(Pictures(path.parent)) as pictures, path.open("wb") as file:
        file.write(b"[")
        for position, frame in enumerate(frames):
            record = _record(pipeline, frame, given, pictures)
            file.write(b",\n" if position else b"\n")
            file.write(to_json(record, inf_nan_mode="null", fallback=lambda array: array.tolist()))
            totals.update(records=1, failed="error" in record)
            if totals["records"] % PROGRESS_EVERY == 0:
                log.info("%d records so far", totals["records"])
        file.write(b"\n]\n")
    for place in given.unused()[:MAX_WARNINGS]:
        log.warning("inputs: the entry with %s matches no image; check it against the records", json.dumps(place))
    log.info("%d records, of which %d failed", totals["records"], totals["failed"])


def _record(pipeline: Pipeline, frame: Frame, given: Given, pictures: "Pictures") -> dict[str, Any]:
    start = {"fn": frame.name} | ({} if frame.number is None else {"frame_id": frame.number})
    if not frame.number:
        pipeline.forget()
        pictures.close()
    own = given.of(frame)
    try:
        if isinstance(frame.content, InputError):
            raise frame.content
        values, drawing = pipeline.run(frame, own)
    except InputError as error:
        return start | {"error": error.as_json()}
    return start | values | pictures.add(frame, drawing)


class Pictures:
    """A file for each image, and one video for each video. Their names are safe in a header and on any disk."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._taken = folder, Counter[str]()
        self._video: tuple[cv2.VideoWriter, str, tuple[int, int]] | None = None

    def add(self, frame: Frame, drawing: Drawing) -> dict[str, Any]:
        """What the record says of it."""
        files = {self._new_name(frame.name, ending): content for ending, content in drawing.files.items()}
        for name, content in files.items():
            (self._folder / name).write_bytes(content)
        picture = {} if drawing.picture is None else {"picture": self._add_picture(frame, drawing.picture)}
        return picture | ({"files": list(files)} if files else {})

    def _add_picture(self, frame: Frame, picture: np.ndarray) -> str:
        """It is RGB, or else a matte or a cut-out, which stays exact. A video has those over black."""
        is_rgb, has_alpha = picture.shape[2:] == (3,), picture.shape[2:] == (4,)
        if has_alpha and not frame.frames_a_second:
            picture = cv2.cvtColor(picture, cv2.COLOR_RGBA2BGRA)
        elif has_alpha:
            picture = cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGBA2mRGBA), cv2.COLOR_RGBA2BGR)
        elif is_rgb or frame.frames_a_second:
            picture = cv2.cvtColor(picture, cv2.COLOR_RGB2BGR if is_rgb else cv2.COLOR_GRAY2BGR)
        if frame.frames_a_second:
            return self._add_to_video(frame, frame.frames_a_second, picture)
        suffix = ".jpg" if is_rgb and frame.is_photo and max(picture.shape) <= MAX_JPEG_SIDE else ".png"
        name = self._new_name(frame.name, suffix)
        (self._folder / name).write_bytes(cv2.imencode(suffix, picture)[1].data)
        return name

    def _add_to_video(self, frame: Frame, rate: float, picture: np.ndarray) -> str:
        if not self._video:
            # The codec needs even sides.
            width, height = (side + side % 2 for side in picture.shape[1::-1])
            name, codec = self._new_name(frame.name, ".mp4"), cv2.VideoWriter.fourcc(*"mp4v")
            writer = cv2.VideoWriter(str(self._folder / name), codec, rate, (width, height))
            self._video = writer, name, (width, height)
        writer, name, size = self._video
        writer.write(cv2.resize(picture, size))
        return name

    def _new_name(self, source: str, suffix: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", PurePosixPath(source).stem)[:80].strip("_-") or "picture"
        self._taken[key := (stem + suffix).lower()] += 1
        # No stem has a dot, so this clashes with none.
        return stem + (f".{self._taken[key]}" if self._taken[key] > 1 else "") + suffix

    def close(self) -> None:
        """Ends the video that is being written. The next frame starts another."""
        if self._video:
            self._video[0].release()
            self._video = None
