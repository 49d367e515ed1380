"""`TableMatcherOp`"""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import takewhile
from typing import Any

import numpy as np

from opforge.errors import InputError
from workers.pipelines.registry import registry
from workers.pipelines.steps.geometry import overlaps
from workers.pipelines.steps.table_structure import CELL_STARTS, GROUPING, SPAN, is_token
from workers.pipelines.steps.text_lines import bounds_of, bounds_of_lines, check_parallel


@registry.step("TableMatcherOp", kind="connector", writes=["html"], crops="gathers")
def fill_table(
    dt_bboxes: Sequence[Any],
    structures: Sequence[str],
    dt_polys: Sequence[Any],
    rec_text: Sequence[str],
    *,
    filter_ocr_result: bool = False,
) -> dict[str, Any]:
    """A table's HTML, with each line of text in its cell. `filter_ocr_result` drops the lines above the table."""
    if not isinstance(structures, list | tuple) or not all(map(is_token, structures)):
        raise InputError("bad_config", "structures is not a table's tokens; check the order of this step's Inputs")
    cells, lines = bounds_of(dt_bboxes, "dt_bboxes"), bounds_of_lines(dt_polys, rec_text)
    check_parallel(dt_bboxes=cells, cells=[token for token in structures if token in CELL_STARTS])
    contents: list[list[str]] = [[] for _ in cells]
    for line, text in zip(lines, rec_text, strict=True):
        if len(cells) and text.strip() and not (filter_ocr_result and line[3] < cells[:, 1].min()):
            contents[_cell_of(line, cells)].append(text.strip())
    rows = "".join(_markup(structures, map(" ".join, contents)))
    return {"html": f"<html><body><table>{rows}</table></body></html>"}


def _cell_of(line: np.ndarray, cells: np.ndarray) -> int:
    """The highest IoU. Of equals, the nearest by its two corners, where the nearer corner counts twice."""
    (iou,) = overlaps(line[np.newaxis], cells)
    corners = abs(cells - line).reshape(-1, 2, 2).sum(axis=2)
    return int(np.lexsort((corners.sum(axis=1) + corners.min(axis=1), -iou))[0])


def _markup(tokens: Sequence[str], texts: Iterator[str]) -> Iterator[str]:
    """A cell is written whole at its first token. A model may leave a tag open, and no text must land inside it."""
    for place, token in enumerate(tokens):
        if token in CELL_STARTS:
            spans = "".join(takewhile(SPAN.fullmatch, tokens[place + 1 :])) if token == "<td" else ""
            yield f"<td{spans}>{escape(next(texts), quote=False)}</td>"
        elif GROUPING.fullmatch(token):
            yield token
