"""The 36 ops, each with the quickest way that we know to say it in NumPy and in ONNX."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

RANDOM = np.random.default_rng(0)


@dataclass
class Case:
    op: str
    inputs: list[np.ndarray]
    out: np.ndarray
    # Takes the inputs and `out`.
    numpy: Callable[..., object]
    onnx: str | None
    attrs: dict[str, Any] = field(default_factory=dict)


def floats(*shape: int, low: float = -4, high: float = 4) -> np.ndarray:
    return RANDOM.uniform(low, high, shape).astype("float32")


def _empty(*shape: int, dtype: str = "float32") -> np.ndarray:
    return np.empty(shape, dtype)


def _constants(**values: float | list[int]) -> str:
    kinds = {name: "value_ints" if isinstance(value, list) else "value_float" for name, value in values.items()}
    return "".join(f"{name} = Constant<{kinds[name]} = {value}>() " for name, value in values.items())


def cases(side: int) -> Iterator[Case]:
    """Each on `side * side` values: of the output or, where that is smaller, of the input."""
    yield from _elementwise(side)
    yield from _whole_tensor(side)
    yield from _caffe(side)


def _elementwise(side: int) -> Iterator[Case]:
    x, y, positive = floats(side, side), floats(side, side), floats(side, side, low=0.1)
    p, q, out, mask = x > 0, y > 0, _empty(side, side), _empty(side, side, dtype="bool")
    for op, inputs, function, body in (
        ("abs", [x], np.abs, "out = Abs(x)"),
        ("ceil", [x], np.ceil, "out = Ceil(x)"),
        ("exp", [x], np.exp, "out = Exp(x)"),
        # ONNX's Exp then Sub, or Add then Log, would not be accurate near 0.
        ("expm1", [x], np.expm1, None),
        ("floor", [x], np.floor, "out = Floor(x)"),
        ("log", [positive], np.log, "out = Log(x)"),
        ("log1p", [positive], np.log1p, None),
        ("negative", [x], np.negative, "out = Neg(x)"),
        ("rint", [x], np.rint, "out = Round(x)"),
        ("round", [x], np.rint, "out = Round(x)"),
        ("sign", [x], np.sign, "out = Sign(x)"),
        ("sqrt", [positive], np.sqrt, "out = Sqrt(x)"),
        ("square", [x], np.square, "out = Mul(x, x)"),
        ("maximum", [x, y], np.maximum, "out = Max(x, y)"),
        ("minimum", [x, y], np.minimum, "out = Min(x, y)"),
        ("pow", [positive, y], np.power, "out = Pow(x, y)"),
        ("subtract", [x, y], np.subtract, "out = Sub(x, y)"),
        ("mod", [x, positive], np.mod, None),
        ("truncatemod", [x, positive], np.fmod, "out = Mod<fmod = 1>(x, y)"),
    ):
        yield Case(op, inputs, out, function, body)
    yield Case(
        "squared_difference",
        [x, y],
        out,
        lambda x, y, out: np.square(np.subtract(x, y, out), out),
        "d = Sub(x, y) out = Mul(d, d)",
    )
    yield Case("equal", [x, y], mask, np.equal, "out = Equal(x, y)")
    yield Case("greater_equal", [x, y], mask, np.greater_equal, "out = GreaterOrEqual(x, y)")
    yield Case("logical_and", [p, q], mask, np.logical_and, "out = And(x, y)")
    yield Case("logical_not", [p], mask, np.logical_not, "out = Not(x)")


def _whole_tensor(side: int) -> Iterator[Case]:
    x, out, half = floats(side, side), _empty(side, side), side // 2
    yield Case("batch_matmul", [x, floats(side, side)], out, np.matmul, "out = MatMul(x, y)")
    near_one = floats(side, side, low=0.99, high=1.01)
    yield Case(
        "cumprod",
        [near_one],
        out,
        lambda x, out: np.multiply.accumulate(x, 0, out=out),
        "a = Constant<value_int = 0>() out = CumProd(x, a)",
    )
    halve = _constants(h=0.5) + "s = ReduceSumSquare<keepdims = 0>(x) out = Mul(s, h)"
    yield Case("l2_loss", [x], _empty(), lambda x, out: np.multiply(np.vdot(x, x), 0.5, out=out), halve)
    yield Case(
        "tile",
        [floats(half, half)],
        out,
        lambda x, out: np.copyto(out.reshape(2, half, 2, half), x[:, None]),
        _constants(r=[2, 2]) + "out = Tile(x, r)",
        {"multiples": [2, 2]},
    )


def _caffe(side: int) -> Iterator[Case]:
    x, out, half = floats(side, side, low=0.1), _empty(side, side), side // 2
    halves = [floats(side, half), floats(side, half)]
    yield Case(
        "caffe.concat", halves, out, lambda x, y, out: np.concatenate((x, y), 1, out), "out = Concat<axis = 1>(x, y)"
    )

    def affine(x: np.ndarray, out: np.ndarray) -> np.ndarray:
        return np.add(np.multiply(x, 0.5, out), 0.25, out)

    attrs, t = {"scale": 0.5, "shift": 0.25}, _constants(a=0.5, b=0.25) + "s = Mul(x, a) t = Add(s, b) "
    yield Case("caffe.exp", [x], out, lambda x, out: np.exp(affine(x, out), out), t + "out = Exp(t)", attrs)
    yield Case("caffe.log", [x], out, lambda x, out: np.log(affine(x, out), out), t + "out = Log(t)", attrs)
    raised = t + _constants(p=1.5) + "out = Pow(t, p)"
    yield Case(
        "caffe.power", [x], out, lambda x, out: np.power(affine(x, out), 1.5, out), raised, attrs | {"power": 1.5}
    )
    row_sums = _constants(a=[1]) + "out = ReduceSum<keepdims = 0>(x, a)"
    yield Case("caffe.reduction", [x], _empty(side), lambda x, out: np.add.reduce(x, 1, out=out), row_sums, {"axis": 1})
    yield Case(
        "caffe.tile",
        halves[:1],
        out,
        lambda x, out: np.copyto(out.reshape(side, 2, half), x[:, None]),
        _constants(r=[1, 2]) + "out = Tile(x, r)",
        {"tiles": 2},
    )
    quarter = side // 4
    yield Case(
        "caffe.upsample",
        [floats(1, 4, quarter, quarter)],
        _empty(1, 4, half, half),
        lambda x, out: np.copyto(out.reshape(4, quarter, 2, quarter, 2), x[0, :, :, None, :, None]),
        "s = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>() "
        'out = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , s)',
        {"scale": 2},
    )
    yield _spatial_transformer(half)


def _spatial_transformer(side: int) -> Case:
    """A grid that stays inside the image, where ONNX's GridSample means the same."""
    theta = np.array([[0.7, 0.1, 0.05, -0.1, 0.7, 0.02]], "float32")
    line = np.linspace(-1, 1, side, dtype="float32")
    points = np.stack([*np.meshgrid(line, line), np.ones((side, side), "float32")]).reshape(3, -1)

    def sample(x: np.ndarray, theta: np.ndarray, out: np.ndarray) -> None:
        (right, down), (left, top) = np.modf((theta.reshape(2, 3) @ points + 1) * (side / 2))
        corner, planes = top.astype(int) * side + left.astype(int), x.reshape(4, -1)
        upper, lower = (
            planes.take(corner + row, 1) * (1 - right) + planes.take(corner + row + 1, 1) * right for row in (0, side)
        )
        np.add(upper * (1 - down), lower * down, out.reshape(4, -1))

    body = _constants(m=[1, 2, 3], size=[1, 4, side, side], shift=1 / side)
    body += (
        "t = Reshape(y, m) g = AffineGrid<align_corners = 1>(t, size) moved = Add(g, shift) out = GridSample(x, moved)"
    )
    return Case(
        "caffe.spatial_transformer",
        [floats(1, 4, side, side, low=0, high=1), theta],
        _empty(1, 4, side, side),
        sample,
        body,
    )
