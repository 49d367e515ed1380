"""One-op TFLite models, and what NumPy makes of each op's definition."""

# ruff: noqa: E501

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from tests.support.building import values
from tests.support.formats.tflite_files import Graph, Tensor, fed, files, like

IMAGE, MATRIX, CUBE = values((2, 6, 7, 4)), values((3, 4), seed=1), values((2, 3, 4), seed=2)
ROW, WHOLE = values(4, seed=3), values((3, 4), "int32")
POSITIVE, FLAGS, OTHER_FLAGS = np.abs(MATRIX) + 0.1, values((3, 4), "bool"), values((3, 4), "bool", 1)
DIVISORS = np.int32([7, -7, 3, -2])


@dataclass
class Case:
    graph: Graph
    want: list
    subgraphs: tuple = ()

    @property
    def files(self):
        return files(self.graph, *self.subgraphs)

    @property
    def inputs(self):
        return [tensor.value for tensor in self.graph.inputs]

    def check(self, forge, **options):
        got = forge.files(self.files, **options)(*self.inputs)
        for ours, want in zip(got if isinstance(got, list) else [got], self.want, strict=True):
            np.testing.assert_allclose(ours, want, rtol=1e-5, atol=1e-5, strict=True)


def case(op_type, want, *operands, **options):
    """The first operand is fed to the model, unless others are marked so."""
    if not any(isinstance(each, Tensor) and each.is_input for each in operands):
        operands = (fed(operands[0]), *operands[1:])
    arrays = [np.asarray(each) for each in (want if isinstance(want, list) else [want])]
    arrays = [each.astype("float32") if each.dtype == "float64" else each for each in arrays]
    graph = Graph()
    return Case(graph.giving(*graph.op(op_type, *operands, out=[like(each) for each in arrays], **options)), arrays)


def windows(x, kernel, strides, padding, dilations=None, fill=0.0):
    """[*kernel, batch, *places, channels]"""
    dilations = dilations or [1] * len(kernel)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    sizes, pads = [], []
    for size, span, stride in zip(x.shape[1:-1], spans, strides, strict=True):
        sizes.append(math.ceil((size if padding == "SAME" else size - span + 1) / stride))
        total = max((sizes[-1] - 1) * stride + span - size, 0)
        pads.append((total // 2, total - total // 2))
    padded = np.pad(x.astype("float64"), [(0, 0), *pads, (0, 0)], constant_values=fill)
    taps = []
    for place in product(*map(range, kernel)):
        picks = (at * d + s * np.arange(n) for at, d, s, n in zip(place, dilations, strides, sizes, strict=True))
        taps.append(padded[:, *np.ix_(*picks)])
    return np.reshape(taps, (*kernel, *taps[0].shape))


def conv(x, filters, strides=(1, 1), padding="SAME", dilations=None):
    return np.einsum("hwnyxi,ohwi->nyxo", windows(x, filters.shape[1:3], strides, padding, dilations), filters)


def depthwise(x, filters, strides=(1, 1), padding="SAME", dilations=None):
    taps = windows(x, filters.shape[1:3], strides, padding, dilations).repeat(filters.shape[3] // x.shape[3], -1)
    return np.einsum("hwnyxc,hwc->nyxc", taps, filters[0])


def spread(x, filters, strides, starts, sizes):
    """A transposed convolution with filters [out, *kernel, in], cropped to `sizes` from `starts`."""
    whole = np.zeros((len(x), *(size + 8 for size in sizes), len(filters)))
    for place in product(*map(range, filters.shape[1:-1])):
        picks = (at + s * np.arange(n) for at, s, n in zip(place, strides, x.shape[1:-1], strict=True))
        whole[:, *np.ix_(*picks)] += x @ filters[:, *place].T
    return whole[:, *(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))]


def window(stride_h=1, stride_w=1, padding="SAME", activation="NONE", **others):
    steps = {"stride_h": stride_h, "stride_w": stride_w}
    return {"padding": padding, "fused_activation_function": activation, **steps, **others}


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def bilinear(x, rows, columns):
    """At these coordinates."""
    for axis, places in ((1, rows), (2, columns)):
        x = np.apply_along_axis(lambda line, at=places: np.interp(at, np.arange(len(line)), line), axis, x)
    return x


FILTERS, BIAS = values((6, 3, 2, 4), seed=4) / 8, values(6, seed=5)
PLANES, VOLUME, FILTERS_3D = values((1, 3, 2, 8)) / 4, values((1, 4, 5, 6, 2)), values((2, 3, 2, 2, 6)) / 8
POOL = window(2, 3, filter_height=3, filter_width=2)
POOLED = windows(IMAGE, (3, 2), (2, 3), "SAME", fill=np.nan)
WEIGHTS = values((6, 4), seed=6)
ERF = np.vectorize(math.erf)(MATRIX / np.sqrt(2.0))
LOCAL_SQUARES = sum(np.pad(IMAGE**2, [(0, 0)] * 3 + [(1, 1)])[..., at : at + 4] for at in range(3))

# fmt: off
LAYERS = {
    "conv": case("CONV_2D", conv(IMAGE, FILTERS) + BIAS, IMAGE, FILTERS, BIAS, **window()),
    "conv strided": case("CONV_2D", np.clip(conv(IMAGE, FILTERS, (2, 3)) + BIAS, 0, 6), IMAGE, FILTERS, BIAS, **window(2, 3, "SAME", "RELU6")),
    "conv dilated": case("CONV_2D", np.clip(conv(IMAGE, FILTERS, (1, 1), "VALID", (2, 3)) + BIAS, -1, 1), IMAGE, FILTERS, BIAS, **window(1, 1, "VALID", "RELU_N1_TO_1", dilation_h_factor=2, dilation_w_factor=3)),
    "conv grouped": case("CONV_2D", np.concatenate([conv(IMAGE[..., :2], FILTERS[:3, ..., :2]), conv(IMAGE[..., 2:], FILTERS[3:, ..., :2])], 3) + BIAS, IMAGE, FILTERS[..., :2], BIAS, **window()),
    "depthwise": case("DEPTHWISE_CONV_2D", np.maximum(depthwise(IMAGE, PLANES, (2, 1), "SAME", (1, 2)) + 1, 0), IMAGE, PLANES, [1.0] * 8, **window(2, 1, "SAME", "RELU", depth_multiplier=2, dilation_w_factor=2)),
    "conv 3d": case("CONV_3D", np.einsum("dhwnzyxi,dhwio->nzyxo", windows(VOLUME, (2, 3, 2), (1, 2, 3), "SAME", (2, 1, 1)), FILTERS_3D) + BIAS, VOLUME, FILTERS_3D, BIAS, **window(2, 3, stride_d=1, dilation_d_factor=2)),
    "transposed same": case("TRANSPOSE_CONV", np.maximum(spread(IMAGE, FILTERS, (2, 3), (1, 0), (11, 21)) + BIAS, 0), [2, 11, 21, 6], FILTERS, fed(IMAGE), BIAS, **window(2, 3, "SAME", "RELU")),
    "transposed valid": case("TRANSPOSE_CONV", spread(IMAGE, FILTERS, (2, 2), (0, 0), (14, 14)), [2, 14, 14, 6], FILTERS, fed(IMAGE), **window(2, 2, "VALID")),
    "transposed 3d": case("CONV_3D_TRANSPOSE", spread(VOLUME, FILTERS_3D.transpose(4, 0, 1, 2, 3), (2, 1, 2), (0, 1, 0), (8, 5, 12)) + BIAS, [1, 8, 5, 12, 6], FILTERS_3D.swapaxes(3, 4), fed(VOLUME), BIAS, **window(1, 2, stride_d=2)),
    "mediapipe upsampling": case("Convolution2DTransposeBias", spread(IMAGE, FILTERS, (2, 1), (0, 0), (12, 7)) + BIAS, IMAGE, FILTERS, BIAS, raw=np.int32([1, 1, 2]).tobytes()),
    "average pool": case("AVERAGE_POOL_2D", np.nanmean(POOLED, (0, 1)), IMAGE, **POOL),
    "max pool": case("MAX_POOL_2D", np.clip(np.nanmax(POOLED, (0, 1)), -1, 1), IMAGE, **POOL | {"fused_activation_function": "RELU_N1_TO_1"}),
    "l2 pool": case("L2_POOL_2D", np.sqrt(np.nanmean(POOLED**2, (0, 1))), IMAGE, **POOL),
    "dense": case("FULLY_CONNECTED", np.maximum(MATRIX @ WEIGHTS.T + BIAS, 0), MATRIX, WEIGHTS, BIAS, fused_activation_function="RELU"),
    "dense flattens": case("FULLY_CONNECTED", CUBE.reshape(4, 6) @ WEIGHTS, CUBE, WEIGHTS.T, None),
    "dense keeps dims": case("FULLY_CONNECTED", CUBE @ WEIGHTS.T + BIAS, CUBE, WEIGHTS, BIAS, keep_num_dims=True),
    "matmul": case("BATCH_MATMUL", CUBE @ WEIGHTS.T, CUBE, WEIGHTS, adj_y=True),
    "matmul adjoint": case("BATCH_MATMUL", CUBE.swapaxes(1, 2) @ MATRIX, fed(CUBE), fed(MATRIX), adj_x=True),
    "embedding": case("EMBEDDING_LOOKUP", WEIGHTS[[5, 0, 5]], [5, 0, 5], WEIGHTS),
    "softmax": case("SOFTMAX", softmax(CUBE * 0.5), CUBE, beta=0.5),
    "log softmax": case("LOG_SOFTMAX", np.log(softmax(CUBE)), CUBE),
    "l2 norm": case("L2_NORMALIZATION", [np.array([[0.6, 0.8], [0, 0], [0.1, 0]])], [[3.0, 4], [0, 0], [1e-7, 0]]),
    "lrn": case("LOCAL_RESPONSE_NORMALIZATION", IMAGE / (2 + 0.3 * LOCAL_SQUARES) ** 0.6, IMAGE, radius=1, bias=2.0, alpha=0.3, beta=0.6),
    "bilinear": case("RESIZE_BILINEAR", bilinear(IMAGE, np.arange(9) * 6 / 9, np.arange(4) * 7 / 4), IMAGE, [9, 4]),
    "bilinear corners": case("RESIZE_BILINEAR", bilinear(IMAGE, np.linspace(0, 5, 9), np.linspace(0, 6, 4)), IMAGE, [9, 4], align_corners=True),
    "bilinear centres": case("RESIZE_BILINEAR", bilinear(IMAGE, np.arange(0.5, 9) * 6 / 9 - 0.5, np.arange(0.5, 4) * 7 / 4 - 0.5), IMAGE, [9, 4], half_pixel_centers=True),
    "nearest": case("RESIZE_NEAREST_NEIGHBOR", IMAGE.repeat(2, 1).repeat(3, 2), IMAGE, [12, 21], half_pixel_centers=True),
    "nearest corners": case("RESIZE_NEAREST_NEIGHBOR", IMAGE[:, [0, 3, 5]][:, :, [0, 2, 3, 5, 6]], IMAGE, [3, 5], align_corners=True),
}

ELEMENTWISE = {
    **{name: case(name, function(MATRIX), MATRIX) for name, function in {
        "ABS": np.abs, "CEIL": np.ceil, "COS": np.cos, "EXP": np.exp, "FLOOR": np.floor, "LOGISTIC": sigmoid, "NEG": np.negative,
        "SIGN": np.sign, "SIN": np.sin, "SQUARE": np.square, "TANH": np.tanh, "ZEROS_LIKE": np.zeros_like,
        "ELU": lambda x: np.where(x > 0, x, np.expm1(x)), "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
        "RELU": lambda x: x.clip(0), "RELU_N1_TO_1": lambda x: x.clip(-1, 1), "RELU_0_TO_1": lambda x: x.clip(0, 1),
    }.items()},
    **{name: case(name, function(POSITIVE), POSITIVE) for name, function in {"LOG": np.log, "SQRT": np.sqrt, "RSQRT": lambda x: x**-0.5}.items()},
    **{name: case(name, function(MATRIX, MATRIX[1]), fed(MATRIX), fed(MATRIX[1])) for name, function in {
        "ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "DIV": np.divide, "MAXIMUM": np.maximum, "MINIMUM": np.minimum,
        "EQUAL": np.equal, "NOT_EQUAL": np.not_equal, "LESS": np.less, "LESS_EQUAL": np.less_equal, "GREATER": np.greater,
        "GREATER_EQUAL": np.greater_equal, "FLOOR_DIV": np.floor_divide, "FLOOR_MOD": np.mod,
        "SQUARED_DIFFERENCE": lambda a, b: (a - b) ** 2, "PRELU": lambda x, slope: np.where(x < 0, x * slope, x),
    }.items()},
    "atan2": case("ATAN2", np.arctan2(MATRIX, CUBE[0]), fed(MATRIX), fed(CUBE[0])),
    "prelu of a square": case("PRELU", np.where(WEIGHTS[:4] < 0, WEIGHTS[:4] * ROW, WEIGHTS[:4]), WEIGHTS[:4], ROW),
    "relu6": case("RELU6", [np.array([0.0, 2, 6])], [-1.0, 2, 7]),
    "round": case("ROUND", [np.array([-2.0, 0, 2, 2, 3])], [-1.5, 0.5, 1.5, 2.5, 2.6]),
    "pow": case("POW", POSITIVE**ROW, POSITIVE, ROW),
    "leaky relu": case("LEAKY_RELU", np.where(MATRIX < 0, MATRIX * 0.3, MATRIX), MATRIX, alpha=0.3),
    "gelu": case("GELU", MATRIX * (1 + ERF) / 2, MATRIX),
    "gelu by tanh": case("GELU", MATRIX * (1 + np.tanh(np.sqrt(2 / np.pi) * (MATRIX + 0.044715 * MATRIX**3))) / 2, MATRIX, approximate=True),
    "add fused": case("ADD", np.maximum(MATRIX + ROW, 0), MATRIX, ROW, fused_activation_function="RELU"),
    "integer sub fused": case("SUB", np.maximum(WHOLE - DIVISORS, 0), WHOLE, DIVISORS, fused_activation_function="RELU"),
    "integer div": case("DIV", np.trunc(WHOLE / DIVISORS).astype("int32"), WHOLE, DIVISORS),
    "integer floor div": case("FLOOR_DIV", WHOLE // DIVISORS, WHOLE, DIVISORS),
    "integer floor mod": case("FLOOR_MOD", WHOLE % DIVISORS, WHOLE, DIVISORS),
    "add n": case("ADD_N", MATRIX + POSITIVE + CUBE[0], MATRIX, POSITIVE, CUBE[0]),
    "and": case("LOGICAL_AND", FLAGS & OTHER_FLAGS, FLAGS, OTHER_FLAGS),
    "or": case("LOGICAL_OR", FLAGS | OTHER_FLAGS, FLAGS, OTHER_FLAGS),
    "not": case("LOGICAL_NOT", ~FLAGS, FLAGS),
    "xor": case("BITWISE_XOR", WHOLE ^ DIVISORS, WHOLE, DIVISORS),
    "right shift": case("RIGHT_SHIFT", WHOLE >> np.int32([0, 1, 2, 5]), WHOLE, [0, 1, 2, 5]),
    "select rows": case("SELECT", np.where(FLAGS[:, :1], MATRIX, POSITIVE), FLAGS[:, 0], MATRIX, POSITIVE),
    "select broadcast": case("SELECT_V2", np.where(FLAGS[0], MATRIX, 0), FLAGS[0], MATRIX, 0.0),
    "cast": case("CAST", MATRIX.astype("int32"), MATRIX),
    "fake quant": case("FAKE_QUANT", np.floor(MATRIX.clip(-1, 2.5) * 2 + 0.5) / 2, MATRIX, min=-1.1, max=2.4, num_bits=3),
}

REDUCTIONS = {
    **{name: case(name, function(CUBE, (0, 2)), CUBE, [-1, 0, 2]) for name, function in {
        "MEAN": np.mean, "SUM": np.sum, "REDUCE_PROD": np.prod, "REDUCE_MAX": np.max, "REDUCE_MIN": np.min,
    }.items()},
    "mean keeps dims": case("MEAN", IMAGE.mean((1, 2), keepdims=True), IMAGE, [1, 2], keep_dims=True),
    "sum of no axes": case("SUM", CUBE, CUBE, np.int32([])),
    "any": case("REDUCE_ANY", FLAGS.any(0), FLAGS, 0),
    "all": case("REDUCE_ALL", FLAGS.all(0), FLAGS, 0),
    "arg max": case("ARG_MAX", CUBE.argmax(1), CUBE, [1], output_type=4),
    "arg min": case("ARG_MIN", CUBE.argmin(-1).astype("int32"), CUBE, -1, output_type=2),
    "segment sum": case("SEGMENT_SUM", np.stack([MATRIX[0] + MATRIX[1], 0 * ROW, MATRIX[2]]), MATRIX, [0, 0, 2]),
    **{name: case(name, np.stack([MATRIX[1], function(MATRIX[::2], 0)]), MATRIX, [1, 0, 1], 2) for name, function in {
        "UNSORTED_SEGMENT_SUM": np.sum, "UNSORTED_SEGMENT_PROD": np.prod, "UNSORTED_SEGMENT_MAX": np.max, "UNSORTED_SEGMENT_MIN": np.min,
    }.items()},
    "cumsum": case("CUMSUM", CUBE[:, ::-1].cumsum(1)[:, ::-1] - CUBE, CUBE, 1, exclusive=True, reverse=True),
    "top k": case("TOPK_V2", [-np.sort(-MATRIX)[:, :2], np.argsort(-MATRIX)[:, :2].astype("int32")], MATRIX, 2),
}

PICKS = np.int32([[2, 0], [1, 1]])
MOVES = {
    "reshape": case("RESHAPE", CUBE.reshape(4, 6), CUBE, [-1, 6]),
    "reshape by option": case("RESHAPE", CUBE.reshape(8, 3), CUBE, new_shape=[8, -1]),
    "reshape to an old scalar": case("RESHAPE", np.float32(2), [2.0], new_shape=[0]),
    "squeeze": case("SQUEEZE", PLANES[0, :, :1], PLANES[:, :, :1], squeeze_dims=[-4]),
    "squeeze all": case("SQUEEZE", PLANES[0, :, 0], PLANES[:, :, :1]),
    "expand dims": case("EXPAND_DIMS", MATRIX[..., None], MATRIX, -1),
    "transpose": case("TRANSPOSE", CUBE.transpose(2, 0, 1), CUBE, [2, 0, 1]),
    "concatenation": case("CONCATENATION", np.hstack([MATRIX, POSITIVE]), MATRIX, POSITIVE, axis=-1),
    "pack": case("PACK", np.stack([MATRIX, POSITIVE], 1), MATRIX, POSITIVE, axis=1, values_count=2),
    "unpack": case("UNPACK", list(CUBE.swapaxes(0, 1)), CUBE, axis=1, num=3),
    "split": case("SPLIT", np.split(CUBE, 2, 2), -1, fed(CUBE), num_splits=2),
    "split by sizes": case("SPLIT_V", np.split(CUBE, [1], 2), CUBE, [1, -1], 2, num_splits=2),
    "slice": case("SLICE", CUBE[1:, :2, 1:], CUBE, [1, 0, 1], [1, 2, -1]),
    "strided slice": case("STRIDED_SLICE", CUBE[1, ::-1, 1::2], CUBE, [1, 0, 1], [2, 0, 0], [1, -1, 2], begin_mask=2, end_mask=6, shrink_axis_mask=1),
    "strided slice with ellipsis": case("STRIDED_SLICE", CUBE[..., None, :2], CUBE, [0, 0, 0], [0, 0, 2], [1, 1, 1], ellipsis_mask=1, new_axis_mask=2),
    "strided slice by offset": case("STRIDED_SLICE", MATRIX[1:3, 2:3], MATRIX, [1, 2], [2, 1], [1, 1], offset=True),
    "pad": case("PAD", np.pad(MATRIX, [(1, 0), (2, 3)]), MATRIX, [[1, 0], [2, 3]]),
    "pad with a value": case("PADV2", np.pad(MATRIX, [(1, 0), (2, 3)], constant_values=7), MATRIX, [[1, 0], [2, 3]], [7.0]),
    "reflect": case("MIRROR_PAD", np.pad(MATRIX, [(1, 0), (2, 3)], "reflect"), MATRIX, [[1, 0], [2, 3]], mode="REFLECT"),
    "mirror": case("MIRROR_PAD", np.pad(MATRIX, [(1, 0), (2, 3)], "symmetric"), MATRIX, [[1, 0], [2, 3]], mode="SYMMETRIC"),
    "tile": case("TILE", np.tile(MATRIX, (2, 3)), MATRIX, [2, 3]),
    "broadcast": case("BROADCAST_TO", np.stack([ROW] * 3), ROW, [3, 4]),
    "broadcast shapes": case("BROADCAST_ARGS", np.int32([2, 3, 4]), [3, 1], [2, 1, 4]),
    "fill": case("FILL", np.full((2, 3), 1.5), [2, 3], fed(1.5)),
    "shape": case("SHAPE", np.int64([2, 3, 4]), CUBE, out_type=4),
    "rank": case("RANK", np.int32(3), CUBE),
    "reverse": case("REVERSE_V2", CUBE[:, ::-1], CUBE, [1]),
    "reverse sequence": case("REVERSE_SEQUENCE", np.stack([CUBE[0, [1, 0, 2]], CUBE[1, ::-1]]), CUBE, [2, 3], seq_dim=1, batch_dim=0),
    "depth to space": case("DEPTH_TO_SPACE", PLANES.reshape(1, 3, 2, 2, 2, 2).swapaxes(2, 3).reshape(1, 6, 4, 2), PLANES, block_size=2),
    "space to depth": case("SPACE_TO_DEPTH", IMAGE[:, :, :6].reshape(2, 3, 2, 3, 2, 4).swapaxes(2, 3).reshape(2, 3, 3, 16), IMAGE[:, :, :6], block_size=2),
    "space to batch": case("SPACE_TO_BATCH_ND", np.vstack([np.pad(CUBE, [(0, 0), (1, 0), (0, 0)])[:, at::2] for at in (0, 1)]), CUBE, [2], [[1, 0]]),
    "batch to space": case("BATCH_TO_SPACE_ND", CUBE.swapaxes(0, 1).reshape(1, 6, 4)[:, 1:], CUBE, [2], [[1, 0]]),
    "gather": case("GATHER", CUBE[:, PICKS], fed(CUBE), fed(PICKS), axis=1),
    "gather in batches": case("GATHER", np.stack([CUBE[0][:, [2, 0]], CUBE[1][:, [1, 1]]]), fed(CUBE), fed(PICKS), axis=2, batch_dims=1),
    "gather nd": case("GATHER_ND", MATRIX[[2, 1], [0, 1]], MATRIX, PICKS),
    "scatter nd": case("SCATTER_ND", np.array([0, ROW[1], ROW[0] + ROW[2]]), [[2], [1], [2]], fed(ROW[:3]), [3]),
    "one hot": case("ONE_HOT", np.array([[-1.0, -1], [-1, -1], [5, -1]]), [2, -1], 3, 5.0, -1.0, axis=0),
    "sparse to dense": case("SPARSE_TO_DENSE", np.array([[9, ROW[0]], [ROW[1], 9]]), [[0, 1], [1, 0]], [2, 2], fed(ROW[:2]), 9.0),
    "update slice": case("DYNAMIC_UPDATE_SLICE", np.block([[MATRIX[:1]], [MATRIX[1:, :2], PICKS]]), MATRIX, PICKS.astype("float32"), [1, 3]),
    "update slice anywhere": case("DYNAMIC_UPDATE_SLICE", np.block([[MATRIX[:2, :1], PICKS, MATRIX[:2, 3:]], [MATRIX[2:]]]), fed(MATRIX), PICKS.astype("float32"), fed([-1, 1])),
    "where": case("WHERE", np.argwhere(FLAGS), FLAGS),
}
# fmt: on
