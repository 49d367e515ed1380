"""Resizing images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from workers.converters.paddle.operands import along, chosen, positions, size_of, vector
from workers.converters.paddle.spellings import Version, maps
from workers.converters.paddle.windows import in_any_format
from workers.graph.builder import GraphBuilder, Value
from workers.graph.origins import SourceNode

MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
INTERPOLATIONS = " ".join(f"{method}_interp" for method in MODES)
SECOND_VERSIONS = INTERPOLATIONS.replace("interp", "interp_v2")
# Up to this whole factor, every runtime's float arithmetic picks the same nearest pixel.
MAX_PLAIN_FACTOR = 32


@dataclass(frozen=True)
class _Target:
    """The sizes of the result, and where its pixels lie in the input."""

    sizes: Value
    # Only where they, and not the sizes, give the steps.
    factors: Value | None
    align_corners: bool
    # Whether a lone result lies at the first pixel, whatever the step.
    starts_when_lone: bool

    def whole_factors(self, x: Value) -> list[float] | None:
        if self.factors is not None and self.factors.value is not None:
            found = self.factors.value.tolist()
        elif self.factors is None and self.sizes.value is not None and all(x.dims[2:]):
            found = (self.sizes.value / x.dims[2:]).tolist()
        else:
            return None
        return found if all(each in range(1, MAX_PLAIN_FACTOR + 1) for each in found) else None

    def steps(self, g: GraphBuilder, x: Value) -> Value:
        """The distance between two results along each axis, in Paddle's own float32 arithmetic."""
        old, new = (g.cast(each, "float32") for each in (g.Shape(x, start=2), self.sizes))
        if self.align_corners:
            steps = (old - 1) / g.Max(new - 1, 1)
        elif self.factors is None:
            steps = old / new
        else:
            # Paddle copies an image that keeps all its sizes, whatever the factors.
            keeps_sizes = g.Equal(g.ReduceMax(g.Abs(new - old)), 0)
            steps = g.Where(keeps_sizes, 1, g.cast(1 / self.factors, "float32"))
        return g.Where(g.Greater(new, 1), steps, 0) if self.starts_when_lone else steps

    def places(self, g: GraphBuilder, x: Value, is_centred: bool) -> dict[int, Value]:
        """Those of the results along each axis, in the input's pixels."""
        steps, found = self.steps(g, x), {}
        for axis in range(2, x.rank):
            numbers, step = positions(g, g.Gather(self.sizes, axis - 2), "float32"), g.Gather(steps, axis - 2)
            found[axis] = (numbers + 0.5) * step - 0.5 if is_centred else numbers * step
        return found


def _nearest(g: GraphBuilder, x: Value, target: _Target) -> Value:
    if not target.align_corners and (whole := target.whole_factors(x)):
        plain = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return g.Resize(x, None, [1, 1, *whole], **plain)
    # Runtimes round ties differently, so the places are worked out here.
    for axis, places in target.places(g, x, is_centred=False).items():
        nearest = g.cast(places + 0.5 if target.align_corners else places, "int64")
        x = g.Gather(x, g.Min(nearest, size_of(g, x, axis) - 1), axis=axis)
    return x


def _linear(g: GraphBuilder, x: Value, target: _Target, is_centred: bool) -> Value:
    centred = "pytorch_half_pixel" if target.starts_when_lone else "half_pixel"
    coordinates = "align_corners" if target.align_corners else centred if is_centred else "asymmetric"
    mode = {"mode": "linear", "coordinate_transformation_mode": coordinates}
    if target.factors is None:
        return g.Resize(x, None, None, g.Concat(g.Shape(x, end=2), target.sizes, axis=0), **mode)
    if whole := target.whole_factors(x):
        return g.Resize(x, None, [1, 1, *whole], **mode)
    # Runtimes do not agree on the sizes and the steps that a fraction gives.
    for axis, places in target.places(g, x, is_centred).items():
        inside = g.Max(places, 0)
        share = inside - g.Floor(inside)
        x = _blended(g, x, axis, g.Floor(inside), [1 - share, share])
    return x


def _blended(g: GraphBuilder, x: Value, axis: int, first: Value, weights: list[Value]) -> Value:
    """Weighted sums of the pixels from `first` on. The edge repeats."""
    terms = []
    for tap, weight in enumerate(weights):
        inside = g.Min(g.Max(g.cast(first, "int64") + tap, 0), size_of(g, x, axis) - 1)
        terms.append(g.Gather(x, inside, axis=axis) * along(g, g.cast(weight, x.dtype), axis, x.rank))
    return sum(terms[1:], terms[0])


def _cubic(g: GraphBuilder, x: Value, target: _Target) -> Value:
    """Four taps an axis. Runtimes place a lone result differently, and ONNX Runtime fails on channels that go last."""
    for axis, places in target.places(g, x, is_centred=not target.align_corners).items():
        share = places - g.Floor(places)
        inner = [(1.25 * gap - 2.25) * gap * gap + 1 for gap in (share, 1 - share)]
        outer = [((3.75 - 0.75 * gap) * gap - 6) * gap + 3 for gap in (1 + share, 2 - share)]
        x = _blended(g, x, axis, g.Floor(places) - 1, [outer[0], *inner, outer[1]])
    return x


def _scaled_sizes(g: GraphBuilder, x: Value, factors: Value, saved_by: Version) -> Value:
    """Paddle multiplies in float32 before 3.3. With a factor such as 1.5, that is exact too."""
    is_short = factors.value is not None and not (factors.value * 64 % 1).any()
    dtype = "float64" if saved_by >= (3, 3) and not is_short else "float32"
    # OpenVINO skips a cast to integers that is cast back.
    return g.cast(g.Floor(g.cast(g.Shape(x, start=2), dtype) * g.cast(factors, dtype)), "int64")


@maps(INTERPOLATIONS, f"{INTERPOLATIONS} {SECOND_VERSIONS}", inputs="X OutSize SizeTensor* Scale")
@in_any_format
def interpolate(
    g: GraphBuilder,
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
    saved_by: Version,
) -> Value:
    mode = chosen(MODES, "interp_method", interp_method)
    rank, listed = x.rank - 2, list(scale) if isinstance(scale, Sequence) else [scale]
    sizes, factors = vector(g, size_tensor or out_size or [out_d, out_h, out_w][-rank:]), None
    if not size_tensor and not out_size and (scale_tensor or min(listed, default=0) > 0):
        factors = g.Expand(scale_tensor or g.constant(listed, "float64"), [rank])
        sizes = _scaled_sizes(g, x, factors, saved_by)
    if sizes.value is not None and tuple(sizes.value) == x.dims[2:]:
        return x
    starts_when_lone = saved_by < (3, 3) or interp_method not in ("linear", "trilinear")
    target = _Target(sizes, factors, align_corners, starts_when_lone)
    # The first version of these ops takes its step from the sizes, even where a scale gave those.
    is_first_version = node.type in INTERPOLATIONS.split()
    if (align_corners or is_first_version) and not target.whole_factors(x):
        target = replace(target, factors=None)
    if mode == "linear":
        return _linear(g, x, target, is_centred=align_mode == 0)
    return (_nearest if mode == "nearest" else _cubic)(g, x, target)
