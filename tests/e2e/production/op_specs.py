"""Hypothesis strategies for the specs of every op that has a NumPy reference."""

import math

from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from ops.library.elementwise import BINARY, UNARY
from ops.plugins import load_registry
from tests.support.building import RUNNABLE_TARGETS, values

# Around the widths of vectors and tiles.
SIZES = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 130, 0])
FEW, FLAGS = st.integers(1, 3), st.booleans()
FACTORS = st.sampled_from([1.0, -1.0, 0.0, 0.5, 2.0, 3.0, -2.5, 1e-3])
MAX_ELEMENTS, MAX_CONSTANT_ELEMENTS = 100_000, 2000


def shapes(least=0, most=4):
    return st.lists(SIZES, min_size=least, max_size=most).filter(lambda shape: math.prod(shape) <= MAX_ELEMENTS)


def axis_of(shape):
    return st.integers(-len(shape), len(shape) - 1)


def _unary(draw):
    return [draw(shapes())], {}


def _binary(draw):
    whole = draw(shapes())
    part = [draw(st.sampled_from([size, 1])) for size in whole][draw(st.integers(0, len(whole))) :]
    other = [draw(st.sampled_from([size, size, 1])) for size in whole]
    return draw(st.permutations([other, part])), {}


def _matmul(draw):
    batches = draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=2, max_side=3)).input_shapes
    rows, depth, columns, adj_x, adj_y = draw(st.tuples(SIZES, SIZES, SIZES, FLAGS, FLAGS))
    x, y = [rows, depth][:: -1 if adj_x else 1], [depth, columns][:: -1 if adj_y else 1]
    return [[*batches[0], *x], [*batches[1], *y]], {"adj_x": adj_x, "adj_y": adj_y}


def _along_an_axis(**attrs):
    def make(draw):
        shape = draw(shapes(1))
        return [shape], draw(st.fixed_dictionaries({"axis": axis_of(shape), **attrs}))

    return make


def _affine(**attrs):
    return lambda draw: ([draw(shapes())], draw(st.fixed_dictionaries({"scale": FACTORS, "shift": FACTORS, **attrs})))


def _tile(draw):
    shape = draw(shapes(0, 3))
    return [shape], {"multiples": [draw(FEW | st.just(0)) for _ in shape]}


def _concat(draw):
    shape = draw(shapes(1, 3))
    axis = draw(axis_of(shape))
    sizes = draw(st.lists(SIZES, min_size=1, max_size=4))
    return [[new if n == axis % len(shape) else old for n, old in enumerate(shape)] for new in sizes], {"axis": axis}


def _upsample(draw):
    layout = draw(st.sampled_from(["channels_first", "channels_last"]))
    return [draw(shapes(4))], {"scale": draw(FEW), "data_format": layout}


def _spatial_transformer(draw):
    batch, channels, height, width = draw(st.tuples(FEW, FEW, SIZES.filter(bool), SIZES.filter(bool)))
    return [[batch, channels, height, width], [batch, 6]], {"output_h": draw(SIZES), "output_w": draw(SIZES)}


def _box_coder(draw):
    priors, others, axis, encodes = draw(st.tuples(SIZES, SIZES, st.integers(0, 1), FLAGS))
    target = [others, 4] if encodes else [*[others, priors][:: -1 if axis else 1], 4]
    attrs = {"code_type": f"{'en' if encodes else 'de'}code_center_size", "axis": axis, "box_normalized": draw(FLAGS)}
    if draw(FLAGS):
        return [[priors, 4], target, [priors, 4]], attrs
    return [[priors, 4], target], attrs | {"variance": draw(st.sampled_from([[], [0.1, 0.1, 0.2, 0.2]]))}


def _pixel_nms(draw):
    rows, boxes = draw(st.tuples(FEW, SIZES))
    return [[rows, boxes, 4], [rows, boxes]], {"limit": draw(st.integers(-1, 3))}


BASES = st.sampled_from([-1.0, 2.0, 10.0, 0.5])
# Each draws the inputs' shapes and the attrs.
CALLS = dict.fromkeys([*UNARY, "l2_loss"], _unary) | dict.fromkeys(BINARY, _binary)
CALLS |= {
    "batch_matmul": _matmul,
    "cumprod": _along_an_axis(exclusive=FLAGS, reverse=FLAGS),
    "tile": _tile,
    "caffe.concat": _concat,
    "caffe.exp": _affine(base=BASES),
    "caffe.log": _affine(base=BASES),
    "caffe.power": _affine(power=FACTORS),
    "caffe.reduction": _along_an_axis(operation=st.sampled_from(["SUM", "ASUM", "SUMSQ", "MEAN"]), coeff=FACTORS),
    "caffe.tile": _along_an_axis(tiles=FEW),
    "caffe.upsample": _upsample,
    "caffe.spatial_transformer": _spatial_transformer,
    "paddle.box_coder": _box_coder,
    "paddle.pixel_nms": _pixel_nms,
}


@st.composite
def valid_specs(draw, op):
    dtype = draw(st.sampled_from(load_registry().definition(op).dtypes))
    input_shapes, attrs = CALLS[op](draw)
    inputs = [{"shape": list(shape), "dtype": dtype} for shape in input_shapes]
    constant = draw(st.none() | st.sampled_from(inputs)) if len(inputs) > 1 else None
    if constant and 0 < math.prod(constant["shape"]) <= MAX_CONSTANT_ELEMENTS:
        constant["value"] = values(constant["shape"], dtype, draw(st.integers(0, 99))).tolist()
    kernels = draw(st.sampled_from(["tuned", "tuned", "tuned", "reference"]))
    return {
        "op": op,
        "inputs": inputs,
        "attrs": attrs,
        "kernels": kernels,
        "target": draw(st.sampled_from(RUNNABLE_TARGETS)),
    }


NUMBERS = st.sampled_from([-1, 0, 2**31, 2**63, -(2**63), 10**400, 1e39, 1e-320, -1e308]) | st.integers() | st.floats()
JSON = st.recursive(
    NUMBERS | st.none() | FLAGS | st.text(max_size=4), lambda inner: st.lists(inner, max_size=4), max_leaves=4
)


@st.composite
def spoilt_specs(draw):
    """A valid spec with one thing changed, which may or may not leave it valid."""
    spec = draw(st.sampled_from(sorted(CALLS)).flatmap(valid_specs))
    one = draw(st.sampled_from(spec["inputs"]))
    changes = [
        (one, "shape", shapes() | st.lists(SIZES | NUMBERS, max_size=3)),
        (one, "dtype", st.sampled_from(["bool", "uint8", "int64", "float16", "complex64", "f4", "U3", "O", ""])),
        (one, "value", JSON),
        (spec, "op", st.sampled_from(sorted(CALLS))),
        (spec, "inputs", st.lists(st.sampled_from([one, None]), max_size=4)),
        *((spec["attrs"], name, JSON) for name in spec["attrs"]),
    ]
    place, key, new = changes[draw(st.integers(0, len(changes) - 1))]
    place[key] = draw(new)
    return spec
