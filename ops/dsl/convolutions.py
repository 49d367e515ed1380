"""Find the convolution in a sum of products, so that it gets the kernels and the layout of the built-in one."""

from dataclasses import dataclass

from opforge.graph import Tensor
from ops.dsl.bounds import linear
from ops.dsl.traced import Compute
from ops.ir.dimensions import is_static
from ops.ir.expressions import Expr
from ops.ir.indices import Axis


@dataclass(frozen=True)
class Window:
    """An image is read at `stride * position + dilation * tap`."""

    position: Axis
    tap: Axis
    stride: int
    dilation: int


@dataclass(frozen=True)
class Convolution:
    """Each tensor has a label for each of its dimensions: an axis, or None for a size of 1.

    The lists of axes are those that merge into one dimension of ONNX's Conv.
    """

    image: Tensor
    image_labels: list[Axis | None]
    filters: Tensor
    filter_labels: list[Axis | None]
    batch: list[Axis]
    groups: list[Axis]
    channels: list[Axis]
    features: list[Axis]
    windows: list[Window]


def as_convolution(operation: Compute) -> Convolution | None:
    factors = operation.body.args
    if not operation.output.dtype.is_float or any(each.op != "read" for each in factors):
        return None
    if not is_static(*(size for each in (operation.output, *operation.inputs) for size in each.shape)):
        return None
    return _matched(operation, *factors) or _matched(operation, *factors[::-1])


def _matched(operation: Compute, image: Expr, filters: Expr) -> Convolution | None:
    free = [axis for axis in operation.axes if axis.extent != 1]
    summed = [axis for axis in operation.reduced if axis.extent != 1]
    windows = list[Window]()
    labels: list[list[Axis | None]] = [[], []]
    for own, factor in zip(labels, (image, filters), strict=True):
        for index, size in zip(factor.args, factor.data.shape, strict=True):
            if index.op == "axis" and index.data.extent == size:
                own.append(index.data)
            elif factor is image and (window := _window(index, size, free, summed)):
                windows.append(window)
                own.append(window.position)
            elif size == 1:
                own.append(None)
            else:
                return None
    in_image, in_filters = ([axis for axis in own if axis] for own in labels)
    positions, taps = [each.position for each in windows], [each.tap for each in windows]
    others = [axis for axis in free if axis not in positions]
    found = Convolution(
        image.data,
        labels[0],
        filters.data,
        labels[1],
        batch=[axis for axis in others if axis not in in_filters],
        groups=[axis for axis in others if axis in in_image and axis in in_filters],
        channels=[axis for axis in summed if axis not in taps],
        features=[axis for axis in others if axis not in in_image],
        windows=windows,
    )
    wanted = (
        [*found.batch, *found.groups, *found.channels, *positions],
        [*found.groups, *found.features, *found.channels, *taps],
    )
    has_each_once = all(
        len(own) == len(set(own)) == len(each) and set(own) == set(each)
        for own, each in zip((in_image, in_filters), wanted, strict=True)
    )
    return found if has_each_once and 0 < len(windows) <= 3 else None


def _window(index: Expr, size: int, free: list[Axis], summed: list[Axis]) -> Window | None:
    form = linear(index)
    steps = {atom.data: step for atom, step in form.parts if atom.op == "axis" and step > 0}
    positions, taps = ([axis for axis in axes if axis in steps] for axes in (free, summed))
    if form.offset or len(form.parts) != 2 or len(positions) != 1 or len(taps) != 1:
        return None
    window = Window(positions[0], taps[0], steps[positions[0]], steps[taps[0]])
    places = (size - 1 - window.dilation * (window.tap.extent - 1)) // window.stride + 1
    return window if places == window.position.extent else None
