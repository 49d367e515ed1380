"""The shapes and ranges that a pipeline's model is built for. Its step shows them, when it is tried on blank images."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opforge.manifest import Port
from opforge.specs import DimRange

Shapes = Sequence[Sequence[int]]
NamedShape = list[int | str | None]

# Heights and widths. The first is the typical one.
IMAGES = ((480, 640), (1021, 769), (853, 1283), (301, 211))
# Of text. It is tried last, since some steps make a huge image of it.
LINES = ((37, 911), (41, 1203))
STRIDE = 32
# Where one size of an input changes, and where several do.
MAX_LENGTH, MAX_SIDE = 8192, 2560


def ranges_for(
    ports: Sequence[Port], shapes_of: Callable[[np.ndarray], Shapes | None], given: Mapping[str, DimRange | int]
) -> tuple[list[NamedShape], dict[str, DimRange | int]]:
    """The inputs' shapes, and the `dims`. `shapes_of` gives what the step makes of an image, if it takes it."""

    def tried(images: Sequence[tuple[int, int]]) -> list[Shapes]:
        return [shapes for sides in images if (shapes := shapes_of(np.zeros((*sides, 3), "uint8")))]

    if not any(None in (port.shape or ()) for port in ports):
        return [list(port.shape or ()) for port in ports], {}
    seen = tried(IMAGES)
    seen += tried(LINES) if all(each == seen[0] for each in seen) else []
    shapes, dims, names = [], dict(given), dict[Any, str]()
    for position, port in enumerate(ports):
        shape: NamedShape = list(port.shape or ())
        own_names, changing = dict(enumerate(port.axes or ())), {}
        for axis in (axis for axis, size in enumerate(port.shape or ()) if size is None):
            sizes = tuple(each[position][axis] for each in seen)
            if own_names.get(axis) in given:
                shape[axis] = own_names[axis]
            elif len(set(sizes)) == 1 or not (sizes or axis):
                shape[axis] = sizes[0] if sizes else 1
            else:
                # Sizes that were always equal are one dimension.
                shape[axis] = name = names.setdefault(sizes or (position, axis), f"input{position}_{axis}")
                changing[name] = sizes
        dims |= {name: _range(x, MAX_SIDE if len(changing) > 1 else MAX_LENGTH) for name, x in changing.items()}
        shapes.append(shape)
    return shapes, dims


def _range(sizes: Sequence[int], largest: int) -> DimRange:
    step = STRIDE if sizes and not any(size % STRIDE for size in sizes) else 1
    return DimRange(max=largest, step=step, typical=min(sizes[0], largest) if sizes else None)
