"""`TrackerOP`, and its output."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from opforge.errors import InputError
from workers.pipelines.labels import LabelList
from workers.pipelines.ocsort import Tracker, TrackerSettings
from workers.pipelines.registry import registry
from workers.pipelines.steps.drawing import PLAIN, Font, colour_of, label, outline

KEYS = ("tk_bboxes", "tk_scores", "tk_ids", "tk_cls_ids", "tk_cls_names")


class Labels(BaseModel, extra="forbid"):
    label_list: Annotated[LabelList, Field(min_length=1)]


class Parser(BaseModel, extra="forbid"):
    ParserTrackerResults: Labels


@registry.step("TrackerOP", kind="connector", writes=KEYS, remembers=True, needs=["scipy"])
def track(
    memory: dict[str, Any],
    dt_bboxes: Sequence[Sequence[float]],
    dt_scores: Sequence[float],
    dt_class_ids: Sequence[int],
    *,
    type: Literal["OCSORTTracker"] = "OCSORTTracker",
    tracker_configs: TrackerSettings | None = None,
    PostProcess: tuple[Parser],
) -> dict[str, Any]:
    """Follow boxes through a video, each under an id of its own. With one label, every box has that."""
    settings, labels = tracker_configs or TrackerSettings(), PostProcess[0].ParserTrackerResults.label_list
    detections = np.column_stack([np.reshape(dt_bboxes, (-1, 4)), dt_scores, dt_class_ids]).astype("float64")
    tracker = memory.setdefault("tracker", Tracker(settings))
    tracks = [each for each in tracker.update(detections) if _is_shown(each.latest, settings)]
    classes = [int(each.latest[5]) * (len(labels) > 1) for each in tracks]
    for number in (number for number in classes if not 0 <= number < len(labels)):
        raise InputError("wrong_labels", f"label_list has no class {number}; give the detector's labels, or only one")
    found = np.reshape([each.latest for each in tracks], (-1, 6))
    values = found[:, :4], found[:, 4], [each.number for each in tracks], classes, [labels[each] for each in classes]
    return dict(zip(KEYS, values, strict=True))


def _is_shown(box: np.ndarray, settings: TrackerSettings) -> bool:
    width, height = box[2:4] - box[:2]
    return width * height > max(settings.min_box_area, 0) and not 0 < settings.vertical_ratio < width / height


@registry.step("TrackerOutput", kind="output")
def draw_tracks(
    image: np.ndarray,
    tk_bboxes: Sequence[Sequence[float]],
    tk_ids: Sequence[int],
    tk_cls_names: Sequence[str] = (),
    *,
    font_path: Font = PLAIN,
) -> np.ndarray:
    """Each box with its id, in a colour that it keeps."""
    picture = Image.fromarray(image)
    for position, (box, number) in enumerate(zip(tk_bboxes, tk_ids, strict=True)):
        name = tk_cls_names[position] if len(tk_cls_names) else ""
        outline(picture, box, colour_of(number))
        label(picture, box[0], box[1], f"{name} {number}".strip(), colour_of(number), font_path)
    return np.asarray(picture)
