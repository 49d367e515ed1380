"""`KeypointOp`, the crops that it takes, and its output."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any

import cv2
import numpy as np
from pydantic import Field

from opforge.steps import Model, Sample
from workers.pipelines.registry import registry
from workers.pipelines.steps.detection import normalize_image
from workers.pipelines.steps.drawing import colour_of
from workers.pipelines.steps.pixels import Sides, check_size, pixels, single_output

KEYS = ("keypoints", "kpt_scores")
# The width of a model's input, as a share of its height.
ASPECT = 0.75
MIN_DRAWN_SCORE = 0.5
# Chains of joints, by their count: COCO's, MPII's and AI Challenger's.
LIMBS = {
    17: ([9, 7, 5, 3, 1, 0, 2, 4, 6, 8, 10], [15, 13, 11, 12, 14, 16], [11, 5, 6, 12]),
    16: ([0, 1, 2, 6, 3, 4, 5], [6, 7, 8, 9], [10, 11, 12, 8, 13, 14, 15]),
    14: ([0, 1], [4, 3, 2, 1, 5, 6, 7], [10, 9, 8, 1, 11, 12, 13]),
}


@registry.step("BboxExpandCropOp", kind="connector", writes=["crop_image", "tl_point"], crops="makes")
def crop_around_boxes(
    image: np.ndarray, dt_bboxes: Sequence[Sequence[float]], *, expand_ratio: Annotated[float, Field(gt=-1)] = 0.3
) -> dict[str, Any]:
    """A wider crop for each box, and where its top left lies. A tall one is widened to 3 by 4."""
    crops, corners, last = [], [], np.array(image.shape[1::-1]) - 1
    for box in dt_bboxes:
        start, end = np.reshape(box, (2, 2)).astype(int)
        width, height = (end - start) * (1 + expand_ratio)
        middle, half = (start + end) / 2, np.array([max(width, height * ASPECT), height]) / 2
        left, top = first = (middle - half).astype(int).clip(0, last)
        right, bottom = np.maximum(np.minimum((middle + half).astype(int), last), first + 1)
        crops.append(image[top:bottom, left:right])
        corners.append(first.tolist())
    return {"crop_image": crops, "tl_point": corners}


@registry.step("KeypointOp", kind="model", writes=KEYS)
def find_joints(model: Model, image: np.ndarray, tl_point: Sequence[float] = (0, 0)) -> dict[str, Any]:
    """The x, y and score of each joint of one person, in the whole image, and their mean score."""
    found = model(image)
    return found | {"keypoints": found["keypoints"] + np.append(tl_point, 0)}


registry.preprocess("NormalizeImage", step="KeypointOp")(normalize_image)


@registry.preprocess("TopDownEvalAffine")
def fit_width(sample: Sample, *, trainsize: Sides) -> np.ndarray:
    """To [width, height] about the middle. The widths are made equal, and the rows are cut or filled with black."""
    image, scale = pixels(sample), trainsize[0] / sample.image.shape[1]
    check_size(*trainsize)
    shift = (np.array(trainsize) - scale * np.array(image.shape[1::-1])) / 2
    sample.facts["fits_width"] = True
    return cv2.warpAffine(image, np.column_stack([scale * np.eye(2), shift]), trainsize)


@registry.postprocess("HRNetPostProcess", writes=KEYS)
def peaks(outputs: list[np.ndarray], sample: Sample, *, use_dark: bool = True) -> dict[str, Any]:
    """The peak of each joint's heat map, placed between its pixels. The maps have the layout of the model's input."""
    maps = single_output(outputs, 0, (4,), "a heat map for each joint").astype("float64")
    maps = maps if sample.facts.get("channels_first") else maps.transpose(2, 0, 1)
    scores, places = maps.max((1, 2)), []
    for heat, score in zip(maps, scores, strict=True):
        y, x = divmod(int(heat.argmax()), heat.shape[1]) if score > 0 else (0, 0)
        places.append(np.add((x, y), _dark_offset(heat, x, y) if use_dark else _quarter_offset(heat, x, y)))
    size, own = np.array(sample.original.shape[1::-1]), np.array(maps.shape[:0:-1])
    if sample.facts.get("fits_width"):
        joints = (places - own / 2) * size[0] / own[0] + np.round(size / 2)
    else:
        joints = places * size / own
    return {"keypoints": np.column_stack([joints, scores]), "kpt_scores": scores.mean()}


def _quarter_offset(heat: np.ndarray, x: int, y: int) -> np.ndarray:
    if not (1 < x < heat.shape[1] - 1 and 1 < y < heat.shape[0] - 1):
        return np.zeros(2)
    return np.sign([heat[y, x + 1] - heat[y, x - 1], heat[y + 1, x] - heat[y - 1, x]]) / 4


def _dark_offset(heat: np.ndarray, x: int, y: int) -> np.ndarray:
    """DARK (Zhang et al., 2020): one step of Newton's method on the logarithm of the smoothed map."""
    if not (1 < x < heat.shape[1] - 2 and 1 < y < heat.shape[0] - 2):
        return np.zeros(2)
    smooth = cv2.GaussianBlur(np.ascontiguousarray(heat), (3, 3), 0, borderType=cv2.BORDER_CONSTANT)
    around = np.log(np.maximum(smooth[y - 2 : y + 3, x - 2 : x + 3] * heat.max() / smooth.max(), 1e-10))
    slopes = np.gradient(around)[::-1]
    curvature = np.array([np.gradient(each)[::-1] for each in slopes])[..., 2, 2]
    return -np.linalg.solve(curvature, np.array(slopes)[:, 2, 2]) if np.linalg.det(curvature) else np.zeros(2)


@registry.step("KptOutput", kind="output")
def draw_joints(image: np.ndarray, keypoints: Any) -> np.ndarray:
    """The joints and limbs of each person."""
    picture, width = image.copy(), max(min(image.shape[:2]) // 200, 2)
    for joints in np.reshape(keypoints, (-1, *np.shape(keypoints)[-2:])) if np.size(keypoints) else ():
        shown = {n: (round(x), round(y)) for n, (x, y, score) in enumerate(joints.tolist()) if score >= MIN_DRAWN_SCORE}
        for a, b in (pair for chain in LIMBS.get(len(joints), ()) for pair in pairwise(chain)):
            if a in shown and b in shown:
                cv2.line(picture, shown[a], shown[b], colour_of(a), width, cv2.LINE_AA)
        for number, place in shown.items():
            cv2.circle(picture, place, width + 1, colour_of(number), -1, cv2.LINE_AA)
    return picture
