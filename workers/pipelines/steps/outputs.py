"""The last step of a pipeline. Its `Inputs` become the record, and its function draws the picture."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw

from workers.pipelines.registry import registry
from workers.pipelines.steps.drawing import PALETTE, PLAIN, Font, Typeface, colour_of, font_of, label, outline
from workers.pipelines.steps.geometry import UPRIGHT_RATIO, corners_around, sides_of, upright_corners

# Text that the model is less sure of is in the record, and not in the picture.
MIN_DRAWN_SCORE = 0.5


@registry.step("ClasOutput", kind="output")
def draw_classes(
    image: np.ndarray,
    class_ids: Sequence[int],
    scores: Sequence[float],
    label_names: Sequence[str] = (),
    *,
    font_path: Font = PLAIN,
) -> np.ndarray:
    """The classes and their scores, in a corner."""
    picture, y, names = Image.fromarray(image), 0.0, np.ravel(label_names).tolist()
    for position, (number, score) in enumerate(zip(np.ravel(class_ids).tolist(), np.ravel(scores), strict=True)):
        y = label(picture, 0, y, f"{names[position] if names else number} {score:.3f}", colour_of(number), font_path)
    return np.asarray(picture)


@registry.step("DetOutput", kind="output")
def draw_boxes(
    image: np.ndarray,
    dt_bboxes: Sequence[Sequence[float]],
    dt_scores: Sequence[float] = (),
    dt_cls_names: Sequence[str] = (),
    *,
    font_path: Font = PLAIN,
) -> np.ndarray:
    """Each box, with its label and score."""
    picture = Image.fromarray(image)
    for position, (left, top, right, bottom) in reversed(list(enumerate(dt_bboxes))):
        name = dt_cls_names[position] if len(dt_cls_names) else ""
        # By the name, so that a class keeps its colour from frame to frame.
        outline(picture, (left, top, right, bottom), colour := colour_of(sum(name.encode())))
        if text := f"{name} {dt_scores[position]:.2f}".strip() if len(dt_scores) else name:
            label(picture, left, top, text, colour, font_path)
    return np.asarray(picture)


@registry.step("OCROutput", kind="output")
def draw_text(
    image: np.ndarray,
    dt_polys: Sequence[np.ndarray],
    rec_text: Sequence[str] | None = None,
    rec_score: Sequence[float] | None = None,
    *,
    font_path: Font = PLAIN,
) -> np.ndarray:
    """The lines on the page, and beside it a blank page with what was read in their places."""
    tinted, page = image.copy(), np.full_like(image, 255)
    for position, line in enumerate(dt_polys):
        if rec_score is None or rec_score[position] >= MIN_DRAWN_SCORE:
            points = np.asarray(line, "int32")
            cv2.fillPoly(tinted, [points], colour_of(position))
            if rec_text and rec_text[position].strip():
                _write_within(page, rec_text[position], corners_around(points), font_path)
            cv2.polylines(page, [points], True, colour_of(position), 1, cv2.LINE_AA)
    tinted = cv2.addWeighted(image, 0.7, tinted, 0.3, 0)
    return tinted if rec_text is None else np.hstack([tinted, page])


def _write_within(page: np.ndarray, text: str, corners: np.ndarray, typeface: Typeface) -> None:
    width, height = sides_of(corners)
    if height >= UPRIGHT_RATIO * width:
        corners, width, height = np.roll(corners, -1, axis=0), height, width
    rows = round(min(max(height, 10), 128))
    font = font_of(typeface, rows * 3 // 4)
    # At least as long as its box, in proportion, so that it is squeezed and never stretched.
    columns = math.ceil(max(font.getlength(text) + 2, rows * width / max(height, 1)))
    ink = Image.new("L", (columns, rows), 255)
    ImageDraw.Draw(ink).text((1, rows / 2), text, 0, font, "lm")
    (left, top), (right, bottom) = np.clip([corners.min(0), corners.max(0)], 0, page.shape[1::-1]).astype(int)
    if right > left and bottom > top:
        warp = cv2.getPerspectiveTransform(upright_corners(columns, rows), (corners - (left, top)).astype("float32"))
        warped = cv2.warpPerspective(np.asarray(ink), warp, (right - left, bottom - top), borderValue=255)
        area = page[top:bottom, left:right]
        area[...] = cv2.min(area, cv2.cvtColor(warped, cv2.COLOR_GRAY2RGB))


@registry.step("SegOutput", kind="output")
def draw_segments(image: np.ndarray, seg_map: np.ndarray) -> np.ndarray:
    """A colour for each class over the image. Of scores it takes the best, and one plane of them is cut at 0.5."""
    planes = _planes(seg_map)
    classes = planes[0] if len(planes) == 1 else planes.argmax(axis=0)
    classes = classes if classes.dtype.kind in "iu" else classes.round()
    colours = cv2.resize(PALETTE[classes.astype(int) % 256], image.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    return cv2.addWeighted(image, 0.5, colours, 0.5, 0)


def _planes(seg_map: np.ndarray) -> np.ndarray:
    planes = np.asarray(seg_map)
    return planes[np.newaxis] if planes.ndim == 2 else np.moveaxis(planes, -(planes.shape[-1] < planes.shape[0]), 0)


def _matte(image: np.ndarray, seg_map: np.ndarray) -> np.ndarray:
    """Of several planes, the second is the person."""
    planes = _planes(seg_map)
    alpha = cv2.resize(planes[min(len(planes) - 1, 1)].astype("float32"), image.shape[1::-1])
    return (alpha.clip(0, 1) * 255).astype("uint8")


@registry.step("HumanSegOutput", kind="output")
def cut_out(image: np.ndarray, seg_map: np.ndarray) -> np.ndarray:
    """The image, transparent where there is no person."""
    return np.dstack([image, _matte(image, seg_map)])


@registry.step("MattingOutput", kind="output")
def draw_matte(image: np.ndarray, seg_map: np.ndarray) -> np.ndarray:
    """The matte in grey, at the image's size."""
    return _matte(image, seg_map)
