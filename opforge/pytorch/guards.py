"""Check what a trace assumed of its sizes. torch.export proves a guard on one dimension, but not one on several."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence

import torch

from opforge.errors import invalid
from opforge.pytorch.dimensions import LEAST_TRACED, Dimension, Dimensions

INPUT_SIZE = re.compile(r"L\['tensors'\]\[(\d+)\]\.size\(\)\[(\d+)\]")
# An artifact's inputs are dense, as the examples were.
ON_LAYOUT = re.compile(r"\.(stride|storage_offset)\(\)")
MAX_TRIES = 2**18
# Stands for the max of a dimension that has none.
OPEN_SIZE = 2**16


def check_guards(guards: Iterable[str], dimensions: Dimensions, module_name: str) -> None:
    """`guards` are Python expressions that PyTorch wrote."""
    for guard in (guard for guard in guards if not ON_LAYOUT.search(guard)):
        axes = {found[0]: dimensions.of_axis(int(found[1]), int(found[2])) for found in INPUT_SIZE.finditer(guard)}
        varying = list(dict.fromkeys(each for each in axes.values() if isinstance(each, Dimension)))
        code = shown = guard
        for text, each in axes.items():
            code = code.replace(text, f"sizes[{varying.index(each)}]" if isinstance(each, Dimension) else str(each))
            shown = shown.replace(text, each.name if isinstance(each, Dimension) else str(each))
        holds = eval(f"lambda sizes: {code}", {"math": math, "torch": torch})
        for sizes in itertools.product(*(_to_try(each, varying) for each in varying)):
            try:
                if holds(sizes):
                    continue
                outcome = "is false when " + " and ".join(
                    f"{x.name} is {n}" for x, n in zip(varying, sizes, strict=True)
                )
            except (ArithmeticError, NameError):
                outcome = "cannot be checked"
            problem = f"the trace of {module_name} assumes that {shown}, which {outcome}"
            raise invalid("export_failed", "options.dims", f"{problem}; narrow a range, or fix a size")


def _to_try(dimension: Dimension, varying: Sequence[Dimension]) -> Sequence[int]:
    """All of its sizes if that is quick. Otherwise the ends of its range and of the others', and some between."""
    least = max(dimension.min, LEAST_TRACED * dimension.step)
    sizes = range(least, (dimension.max or max(OPEN_SIZE, least)) + 1, dimension.step)
    if len(sizes) <= (count := max(round(MAX_TRIES ** (1 / len(varying))), 3)):
        return sizes
    ends = (size for each in varying for size in (each.min, each.max or 0) if size in sizes)
    part = count // 3
    return sorted({*sizes[:part], *sizes[:: len(sizes) // part | 1], *sizes[-part:], *ends})
