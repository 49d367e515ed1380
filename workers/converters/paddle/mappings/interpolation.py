"""Resizing images."""

from collections.abc import Sequence
from functools import partial

from workers.converters.emitter import Emitter, Value
from workers.converters.paddle.operands import (
    along,
    channels_first,
    chosen,
    in_format,
    positions,
    size_of,
    vector,
)
from workers.converters.paddle.spellings import maps
from workers.converters.source import SourceNode

MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
INTERPOLATIONS = " ".join(f"{method}_interp" for method in MODES)
# Up to this whole factor, every runtime's float arithmetic picks the same nearest pixel.
MAX_PLAIN_FACTOR = 32


def _whole_factors(x: Value, sizes: Value, factors: Value | None) -> list[float] | None:
    if factors is not None and factors.value is not None:
        found = factors.value.tolist()
    elif factors is None and sizes.value is not None and all(x.dims[2:]):
        found = (sizes.value / x.dims[2:]).tolist()
    else:
        return None
    return found if all(each in range(1, MAX_PLAIN_FACTOR + 1) for each in found) else None


def _step(g: Emitter, x: Value, axis: int, sizes: Value, factors: Value | None, align_corners: bool) -> Value:
    """The distance between two results, in Paddle's own float32 arithmetic. A lone result has none."""
    old, new = (g.cast(each, "float32") for each in (size_of(g, x, axis), g.Gather(sizes, axis - 2)))
    if align_corners:
        step = (old - 1) / g.Max(new - 1, 1)
    else:
        step = old / new if factors is None else g.cast(1 / g.Gather(factors, axis - 2), "float32")
    return g.Where(g.Greater(new, 1), step, 0)


def _nearest(g: Emitter, x: Value, sizes: Value, factors: Value | None, align_corners: bool) -> Value:
    if not align_corners and (whole := _whole_factors(x, sizes, factors)):
        plain = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return g.Resize(x, None, [1, 1, *whole], **plain)
    # Runtimes round ties differently, so the places are worked out here.
    for axis in range(2, x.rank):
        places = positions(g, g.Gather(sizes, axis - 2), "float32") * _step(g, x, axis, sizes, factors, align_corners)
        nearest = g.cast(places + 0.5 if align_corners else places, "int64")
        x = g.Gather(x, g.Min(nearest, size_of(g, x, axis) - 1), axis=axis)
    return x


def _linear(g: Emitter, x: Value, sizes: Value, factors: Value | None, align_corners: bool, is_centred: bool) -> Value:
    coordinates = "align_corners" if align_corners else "pytorch_half_pixel" if is_centred else "asymmetric"
    mode = {"mode": "linear", "coordinate_transformation_mode": coordinates}
    if factors is None:
        return g.Resize(x, None, None, g.Concat(g.Shape(x, end=2), sizes, axis=0), **mode)
    if whole := _whole_factors(x, sizes, factors):
        return g.Resize(x, None, [1, 1, *whole], **mode)
    # Runtimes do not agree on the sizes and the steps that a fraction gives.
    for axis in range(2, x.rank):
        step, shift = _step(g, x, axis, sizes, factors, align_corners), 0.5 if is_centred else 0
        places = g.Max((positions(g, g.Gather(sizes, axis - 2), "float32") + shift) * step - shift, 0)
        share = places - g.Floor(places)
        x = _blended(g, x, axis, g.Floor(places), [1 - share, share])
    return x


def _blended(g: Emitter, x: Value, axis: int, first: Value, weights: list[Value]) -> Value:
    """Weighted sums of the pixels from `first` on. The edge repeats."""
    terms = []
    for tap, weight in enumerate(weights):
        inside = g.Min(g.Max(g.cast(first, "int64") + tap, 0), size_of(g, x, axis) - 1)
        terms.append(g.Gather(x, inside, axis=axis) * along(g, g.cast(weight, x.dtype), axis, x.rank))
    return sum(terms[1:], terms[0])


def _cubic(g: Emitter, x: Value, sizes: Value, factors: Value | None, align_corners: bool) -> Value:
    """Four taps an axis. Runtimes place a lone result differently, and ONNX Runtime fails on channels that go last."""
    for axis in range(2, x.rank):
        step, shift = _step(g, x, axis, sizes, factors, align_corners), 0 if align_corners else 0.5
        places = (positions(g, g.Gather(sizes, axis - 2), "float32") + shift) * step - shift
        share = places - g.Floor(places)
        inner = [(1.25 * gap - 2.25) * gap * gap + 1 for gap in (share, 1 - share)]
        outer = [((3.75 - 0.75 * gap) * gap - 6) * gap + 3 for gap in (1 + share, 2 - share)]
        x = _blended(g, x, axis, g.Floor(places) - 1, [outer[0], *inner, outer[1]])
    return x


def _scaled_sizes(g: Emitter, x: Value, factors: Value) -> Value:
    """Paddle multiplies in float32, until the version that saves a factor with more digits."""
    is_narrow = factors.value is None or (factors.value.astype("float32") == factors.value).all()
    dtype = "float32" if is_narrow else "float64"
    return g.cast(g.cast(g.Shape(x, start=2), dtype) * g.cast(factors, dtype), "int64")


@maps(
    INTERPOLATIONS,
    INTERPOLATIONS + " " + INTERPOLATIONS.replace("interp", "interp_v2"),
    inputs="X OutSize SizeTensor* Scale",
)
def interpolate(
    g: Emitter,
    x: Value,
    out_size: Value | None = None,
    size_tensor: list[Value] | None = None,
    scale_tensor: Value | None = None,
    *,
    node: SourceNode,
    scale: Sequence[float] | float = (),
    out_d: int = 0,
    out_h: int = 0,
    out_w: int = 0,
    interp_method: str = "bilinear",
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
) -> Value:
    mode, x = chosen(MODES, "interp_method", interp_method), channels_first(g, x, data_format)
    rank, listed = x.rank - 2, list(scale) if isinstance(scale, Sequence) else [scale]
    sizes, factors = vector(g, size_tensor or out_size or [out_d, out_h, out_w][-rank:]), None
    if not size_tensor and not out_size and (scale_tensor or min(listed, default=0) > 0):
        factors = g.Expand(scale_tensor or g.constant(listed, "float64"), [rank])
        sizes = _scaled_sizes(g, x, factors)
    if sizes.value is not None and tuple(sizes.value) == x.dims[2:]:
        return in_format(g, x, data_format)
    # The first version of these ops takes its step from the sizes, even where a scale gave those.
    is_first_version = node.type in INTERPOLATIONS.split()
    if factors is not None and (align_corners or is_first_version) and not _whole_factors(x, sizes, factors):
        factors = None
    resize = {"nearest": _nearest, "cubic": _cubic}.get(mode, partial(_linear, is_centred=align_mode == 0))
    return in_format(g, resize(g, x, sizes, factors, align_corners), data_format)
