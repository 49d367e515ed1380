"""The outputs for tables, pages and forms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from opforge.steps import Drawing
from workers.pipelines.registry import registry
from workers.pipelines.steps.drawing import PLAIN, Font, Typeface, colour_of, font_of
from workers.pipelines.steps.spreadsheets import workbook_of
from workers.pipelines.steps.text_lines import bounds_of

REGION, LINE, CELL = map(colour_of, range(3))
HEAD, TAIL, LINK = map(colour_of, range(1, 4))


@registry.step("OCRTableOutput", kind="output", needs=["openpyxl"])
def draw_table(image: np.ndarray, dt_bboxes: Sequence[Any], html: str = "") -> Drawing:
    """The box of each cell, and the table as a spreadsheet."""
    picture = Image.fromarray(image)
    _outline(picture, dt_bboxes, CELL)
    return Drawing(np.asarray(picture), _spreadsheet([html]))


@registry.step("PPStructureOutput", kind="output", needs=["openpyxl"])
def draw_page(
    image: np.ndarray,
    dt_bboxes: Sequence[Any],
    dt_polys: Sequence[Any] = (),
    cell_bbox: Sequence[Any] = (),
    html: Sequence[str] = (),
) -> Drawing:
    """Each region with its lines and cells, and a spreadsheet with a sheet for each table."""
    picture = Image.fromarray(image)
    # Where BboxCropOp starts each crop.
    corners = bounds_of(dt_bboxes, "dt_bboxes")[:, :2].clip(0).astype(int)
    for regions, colour in ((dt_polys, LINE), (cell_bbox, CELL)):
        for corner, outlines in zip(corners, regions, strict=False):
            _outline(picture, [np.reshape(each, (-1, 2)) + corner for each in outlines], colour)
    _outline(picture, dt_bboxes, REGION)
    return Drawing(np.asarray(picture), _spreadsheet(html))


@registry.step("PPStructureSerOutput", kind="output")
def draw_fields(
    image: np.ndarray,
    pred_id: Sequence[int],
    pred: Sequence[str],
    dt_polys: Sequence[Any],
    rec_text: Sequence[str],
    *,
    font_path: Font = PLAIN,
) -> np.ndarray:
    """Each line that has a class, with that class and its text."""
    picture = Image.fromarray(image)
    for number, name, box, text in zip(pred_id, pred, bounds_of(dt_polys, "dt_polys"), rec_text, strict=True):
        if number:
            _mark(picture, box, f"{name}: {text}", colour_of(number), font_path)
    return np.asarray(picture)


@registry.step("PPStructureReOutput", kind="output")
def draw_links(
    image: np.ndarray, head: Sequence[Mapping[str, Any]], tail: Sequence[Mapping[str, Any]], *, font_path: Font = PLAIN
) -> np.ndarray:
    """A line from each question to its answer."""
    picture = Image.fromarray(image)
    for pair in zip(head, tail, strict=True):
        boxes = bounds_of([line["dt_polys"] for line in pair], "dt_polys")
        ImageDraw.Draw(picture).line(((boxes[:, :2] + boxes[:, 2:]) / 2).ravel().tolist(), LINK, _stroke(picture))
        for line, box, colour in zip(pair, boxes, (HEAD, TAIL), strict=True):
            _mark(picture, box, line["rec_text"], colour, font_path)
    return np.asarray(picture)


def _spreadsheet(html: Sequence[str]) -> dict[str, bytes]:
    tables = {f"Table {number}": each for number, each in enumerate(filter(None, html), 1)}
    return {".xlsx": workbook_of(tables)} if tables else {}


def _stroke(picture: Image.Image) -> int:
    return max(min(picture.size) // 500, 1)


def _outline(picture: Image.Image, outlines: Sequence[Any], colour: tuple[int, ...]) -> None:
    """Two points are a box."""
    draw = ImageDraw.Draw(picture)
    for outline in outlines:
        points = np.reshape(outline, (-1, 2)).tolist()
        if len(points) == 2:
            (left, top), (right, bottom) = points
            points = [[left, top], [right, top], [right, bottom], [left, bottom]]
        draw.line([(x, y) for x, y in (*points, points[0])], colour, _stroke(picture))


def _mark(picture: Image.Image, box: np.ndarray, text: str, colour: tuple[int, ...], typeface: Typeface) -> None:
    """The text is smaller than its line and lies above it, since a form's lines are close."""
    _outline(picture, [box], colour)
    draw, size = ImageDraw.Draw(picture), int(np.clip((box[3] - box[1]) / 2, 10, 32))
    font, place = font_of(typeface, size), (box[0], max(box[1] - size - 2, 0))
    draw.rectangle(draw.textbbox(place, text, font), colour)
    draw.text(place, text, "white", font)
