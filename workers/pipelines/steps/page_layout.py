"""Turn a page upright, part its regions by class, and join them again."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import cv2
import numpy as np
from pydantic import BeforeValidator

from opforge.errors import InputError
from workers.pipelines.registry import registry
from workers.pipelines.steps.text_lines import check_parallel

# YAML reads a label such as 90 as a number.
Label = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int) else value)]
TURNS = {"90": cv2.ROTATE_90_COUNTERCLOCKWISE, "180": cv2.ROTATE_180, "270": cv2.ROTATE_90_CLOCKWISE}
JOINED = ("dt_polys", "rec_text", "dt_bboxes", "html", "cell_bbox", "structures")


class Selection(list[Any]):
    """Some items of a list, and their places in it. No key of PaddleCV's configs carries those to the join."""

    def __init__(self, whole: Sequence[Any], places: list[int]) -> None:
        super().__init__(whole[place] for place in places)
        self.places = places


@registry.step("OCRRotateOp", kind="connector", writes=["image"])
def turn_page(
    image: np.ndarray,
    label_names: Sequence[str],
    scores: Sequence[float],
    *,
    thresh: float = 0,
    rotate_map: dict[Label, Literal[0, 1, 2]] | None = None,
) -> dict[str, Any]:
    """Turn a page by its best label. In `rotate_map`, 0 is a quarter clockwise, 1 a half, 2 a quarter anticlockwise."""
    if not len(label_names):
        raise InputError("bad_config", "label_names is empty; give the classifier's Topk a class_id_map_file")
    check_parallel(label_names=label_names, scores=scores)
    if not isinstance(label_names[0], str):
        raise InputError("bad_config", "label_names is not a list of texts; check the order of this step's Inputs")
    turn = (TURNS if rotate_map is None else rotate_map).get(label_names[0])
    return {"image": cv2.rotate(image, turn) if turn is not None and scores[0] > thresh else image}


@registry.step("PPStructureFilterOp", kind="connector", writes=["image", "dt_polys", "rec_text"], crops="selects")
def select_regions(
    dt_cls_names: Sequence[str],
    image: Sequence[np.ndarray],
    dt_polys: Sequence[Any],
    rec_text: Sequence[Any],
    *,
    keep_keys: list[Label],
) -> dict[str, Any]:
    """The crops, outlines and texts of the regions whose class is in `keep_keys`."""
    lists = {"image": image, "dt_polys": dt_polys, "rec_text": rec_text}
    check_parallel(dt_cls_names=dt_cls_names, **lists)
    if not all(isinstance(name, str) for name in dt_cls_names):
        raise InputError("bad_config", "dt_cls_names is not a list of texts; check the order of this step's Inputs")
    places = [place for place, name in enumerate(dt_cls_names) if name in keep_keys]
    return {key: Selection(whole, places) for key, whole in lists.items()}


@registry.step("PPStructureResultConcatOp", kind="connector", writes=JOINED, crops="joins")
def join_regions(
    structures: Sequence[Any],
    html: Sequence[str],
    layout_bboxes: Sequence[Any],
    cell_bboxes: Sequence[Any],
    table_polys: Sequence[Any],
    table_text: Sequence[Any],
    other_polys: Sequence[Any],
    other_text: Sequence[Any],
) -> dict[str, Any]:
    """The regions of text, and then the tables. Each key has one item for each region."""
    check_parallel(other_polys=other_polys, other_text=other_text)
    check_parallel(
        structures=structures, html=html, cell_bboxes=cell_bboxes, table_polys=table_polys, table_text=table_text
    )
    outlines, nothing = [*other_polys, *table_polys], [list[Any]() for _ in other_polys]
    if isinstance(other_polys, Selection) and isinstance(table_polys, Selection):
        layout_bboxes = Selection(layout_bboxes, other_polys.places + table_polys.places)
    check_parallel(layout_bboxes=layout_bboxes, regions=outlines)
    return {
        "dt_polys": outlines,
        "rec_text": [*other_text, *table_text],
        "dt_bboxes": list(layout_bboxes),
        "html": [*("" for _ in other_polys), *html],
        "cell_bbox": [*nothing, *cell_bboxes],
        "structures": [*nothing, *structures],
    }
