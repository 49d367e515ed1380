"""Check the outlines and texts that the document steps read. A run may give them itself, so they may be anything."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from opforge.errors import InputError


def check_parallel(**lists: Any) -> None:
    """Each has one item for each item of the others."""
    for name, value in lists.items():
        if not isinstance(value, list | tuple | np.ndarray):
            raise InputError("bad_config", f"{name} is not a list; check the order of this step's Inputs")
    sized: dict[str, Sized] = lists
    if len(set(map(len, sized.values()))) > 1:
        counts = ", ".join(f"{name} has {len(value)}" for name, value in sized.items())
        raise InputError("bad_config", f"the lists differ in length: {counts}; check the order of this step's Inputs")


def bounds_of(outlines: Sequence[Any], name: str) -> np.ndarray:
    """Rows of left, top, right and bottom. An outline is its points, or their x and y in turn."""
    try:
        points = [np.asarray(each, "float64").reshape(-1, 2) for each in outlines]
        if all(len(each) > 1 and np.isfinite(each).all() for each in points):
            return np.array([[*each.min(0), *each.max(0)] for each in points]).reshape(-1, 4)
    except (TypeError, ValueError):
        pass
    raise InputError("bad_config", f"{name} is not a list of boxes or outlines; check the order of this step's Inputs")


def bounds_of_lines(dt_polys: Sequence[Any], rec_text: Sequence[str]) -> np.ndarray:
    check_parallel(dt_polys=dt_polys, rec_text=rec_text)
    if not all(isinstance(text, str) for text in rec_text):
        raise InputError("bad_config", "rec_text is not a list of texts; check the order of this step's Inputs")
    return bounds_of(dt_polys, "dt_polys")
