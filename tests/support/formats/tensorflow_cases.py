"""One-node graphs, and what NumPy makes of each op's definition."""

# ruff: noqa: E501

import math

import numpy as np

from tests.support.building import values
from tests.support.formats import tensorflow_references as reference
from tests.support.formats.tensorflow_files import FLOAT, INT, LONG, Case
from tests.support.formats.tensorflow_references import adjoint, conv
from tests.support.formats.tflite_cases import bilinear, sigmoid, softmax, windows

# fmt: off
X, ROW, CUBE, IMAGE = values((3, 4), seed=1), values(4, seed=3), values((2, 3, 4), seed=2), values((2, 6, 7, 4)) / 4
POSITIVE, UNIT, WHOLE, DIVISORS = np.abs(X) + 1, X / 4.1, values((3, 4), "int32"), np.int32([7, -7, 3, -2])
FLAGS, OTHER_FLAGS = values((3, 4), "bool"), values((3, 4), "bool", 1)
HALVES, SPECIAL, TINY = np.float32([-2.5, -0.5, 0.5, 1.5, 2.6]), np.float32([0, np.inf, -np.inf, np.nan]), np.float32([1e-9, -1e-6, 0.1, 3])
ZEROS_FIRST, EDGES = np.float32([0, 0, 2, -3]), np.float32([0, np.inf, 4, 0.5])
erf = np.vectorize(math.erf)

UNARY = {
    "Abs": np.abs, "Asinh": np.arcsinh, "Atan": np.arctan, "Ceil": np.ceil, "Cos": np.cos, "Cosh": np.cosh, "Erf": erf, "Exp": np.exp,
    "Floor": np.floor, "Inv": np.reciprocal, "Neg": np.negative, "Reciprocal": np.reciprocal, "Sigmoid": sigmoid, "Sign": np.sign, "Sin": np.sin,
    "Sinh": np.sinh, "Softmax": softmax, "Square": np.square, "Tan": np.tan, "Tanh": np.tanh, "ZerosLike": np.zeros_like, "OnesLike": np.ones_like,
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)), "Erfc": lambda x: 1 - erf(x), "LogSoftmax": lambda x: np.log(softmax(x)),
    "Relu": lambda x: x.clip(0), "Selu": lambda x: 1.05070099 * np.where(x > 0, x, 1.67326324 * np.expm1(x)),
    "Softplus": lambda x: np.logaddexp(0, x), "Softsign": lambda x: x / (1 + abs(x)), "L2Loss": lambda x: (x * x).sum() / 2,
}
BINARY = {
    "AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply, "Maximum": np.maximum, "Minimum": np.minimum, "FloorDiv": np.floor_divide,
    "FloorMod": np.mod, "TruncateMod": np.fmod, "Equal": np.equal, "NotEqual": np.not_equal, "Less": np.less, "LessEqual": np.less_equal,
    "Greater": np.greater, "GreaterEqual": np.greater_equal, "SquaredDifference": lambda x, y: (x - y) ** 2,
    "TruncateDiv": lambda x, y: np.trunc(x / y).astype(x.dtype),
}
ELEMENTWISE = {
    **{op: Case(op, function(X), X) for op, function in UNARY.items()},
    **{op: Case(op, function(X, ROW), X, ROW, fed=2) for op, function in BINARY.items()},
    **{f"{op} of integers": Case(op, BINARY[op](WHOLE, DIVISORS), WHOLE, DIVISORS, fed=2) for op in ("FloorDiv", "FloorMod", "TruncateDiv", "TruncateMod")},
    **{op: Case(op, function(UNIT), UNIT) for op, function in {"Acos": np.arccos, "Asin": np.arcsin, "Atanh": np.arctanh}.items()},
    **{op: Case(op, function(POSITIVE), POSITIVE) for op, function in {"Acosh": np.arccosh, "Log": np.log, "Sqrt": np.sqrt, "Rsqrt": lambda x: x**-0.5}.items()},
    **{op: Case(op, function(SPECIAL), SPECIAL) for op, function in {"IsFinite": np.isfinite, "IsInf": np.isinf, "IsNan": np.isnan}.items()},
    "Expm1": Case("Expm1", np.expm1(TINY), TINY),
    "Log1p": Case("Log1p", np.log1p(TINY), TINY),
    "Round goes to even": Case("Round", np.float32([-2, 0, 0, 2, 3]), HALVES),
    "Relu6": Case("Relu6", (X * 3).clip(0, 6), X * 3),
    "LeakyRelu by default": Case("LeakyRelu", np.maximum(X, X * 0.2), X),
    "Pow": Case("Pow", POSITIVE**ROW, POSITIVE, ROW, fed=2),
    "RealDiv": Case("RealDiv", X / ROW, X, ROW),
    "Atan2": Case("Atan2", np.arctan2(ZEROS_FIRST[:, None], ZEROS_FIRST), ZEROS_FIRST[:, None], ZEROS_FIRST, fed=2),
    "DivNoNan": Case("DivNoNan", np.float32([0, 0, 2, -1 / 6]), EDGES, ZEROS_FIRST, fed=2),
    "MulNoNan": Case("MulNoNan", np.float32([0, 0, 8, -1.5]), EDGES, ZEROS_FIRST, fed=2),
    "Xdivy": Case("Xdivy", np.float32([0, 0, 0.5, -6]), ZEROS_FIRST, EDGES, fed=2),
    "Xlogy": Case("Xlogy", np.log([1, 1, 16, 8]), ZEROS_FIRST, EDGES, fed=2),
    "AddN": Case("AddN", X + POSITIVE + UNIT, (X, POSITIVE, UNIT), fed=2),
    "ClipByValue": Case("ClipByValue", X.clip(-1, 2), X, -1.0, 2.0),
    "Cast truncates": Case("Cast", np.int32([-2, 0, 0, 1, 2]), HALVES, DstT=INT),
    "LogicalAnd": Case("LogicalAnd", FLAGS & OTHER_FLAGS, FLAGS, OTHER_FLAGS, fed=2),
    "LogicalOr": Case("LogicalOr", FLAGS | OTHER_FLAGS, FLAGS, OTHER_FLAGS, fed=2),
    "BitwiseXor": Case("BitwiseXor", WHOLE ^ DIVISORS, WHOLE, DIVISORS),
    "LeftShift": Case("LeftShift", WHOLE << abs(DIVISORS), WHOLE, abs(DIVISORS), fed=2),
    "RightShift": Case("RightShift", WHOLE >> abs(DIVISORS), WHOLE, abs(DIVISORS), fed=2),
    "Select picks rows": Case("Select", np.stack([X[0], UNIT[1], X[2]]), [True, False, True], X, UNIT, fed=3),
    "SelectV2 of flags": Case("SelectV2", np.where(FLAGS[0], FLAGS, OTHER_FLAGS), FLAGS[0], FLAGS, OTHER_FLAGS, fed=3),
    "BiasAdd NCHW": Case("BiasAdd", CUBE + ROW[:3, None], CUBE, ROW[:3], data_format="NCHW"),
    "Bucketize": Case("Bucketize", np.int32([0, 1, 1, 2, 2]), HALVES, boundaries=[-0.5, 1.5]),
    "FakeQuant moves its range": Case("FakeQuantWithMinMaxArgs", np.float32([-1, -1, 0, 1, 2]), np.float32([-5, -0.7, 0.4, 0.6, 9]), min=-1.2, max=1.8, num_bits=2),
    "FakeQuant by channel": Case("FakeQuantWithMinMaxVarsPerChannel", np.float32([[2, -4], [1, 2]]), [[5.0, -5], [0.8, 2.9]], [-4.0, -4], [2.0, 8], num_bits=3, narrow_range=True),
    "QuantizeAndDequantize": Case("QuantizeAndDequantizeV2", np.float32([-2, 0, 0, 2, 3]), HALVES, -3.0, 3.0, num_bits=3, range_given=True),
    "QuantizeAndDequantize half up": Case("QuantizeAndDequantizeV2", np.float32([-2, 0, 1, 2, 3]), HALVES, -3.0, 3.0, num_bits=3, range_given=True, round_mode="HALF_UP"),
}

TIES = np.float32([[1, 3, 3, 0], [2, 2, 1, 2]])
SEGMENTS = np.int32([0, 0, 2])
REDUCTIONS = {
    **{op: Case(op, function(CUBE, (0, 2)), CUBE, [0, -1]) for op, function in {"Sum": np.sum, "Mean": np.mean, "Max": np.max, "Min": np.min, "Prod": np.prod}.items()},
    "Sum keeps dims": Case("Sum", CUBE.sum(1, keepdims=True), CUBE, 1, keep_dims=True),
    "Sum of no axes": Case("Sum", CUBE, CUBE, np.int32([])),
    "Mean of integers truncates": Case("Mean", np.int32([3, -1]), [[7, 0], [-3, 0]], 1),
    "Mean of nothing": Case("Mean", np.full(4, np.nan), X[:0], 0),
    "EuclideanNorm": Case("EuclideanNorm", np.linalg.norm(X, axis=1), X, 1),
    "All": Case("All", FLAGS.all(0), FLAGS, 0),
    "Any": Case("Any", FLAGS.any(0), FLAGS, 0),
    "ArgMax takes the first": Case("ArgMax", np.int64([1, 0]), TIES, -1),
    "ArgMin": Case("ArgMin", np.int32([0, 1, 1, 0]), TIES, 0, output_type=INT),
    "Cumsum": Case("Cumsum", np.float32([[6, 3, 0, 0], [5, 3, 2, 0]]), TIES, 1, exclusive=True, reverse=True),
    "Cumprod": Case("Cumprod", np.float32([[1, 1, 3, 9], [1, 2, 4, 4]]), TIES, -1, exclusive=True),
    "TopK is stable": Case("TopKV2", [[[3.0, 3], [2, 2]], [[1, 2], [0, 1]]], TIES, 2),
    "TopK of none": Case("TopKV2", [TIES[:, :0], np.zeros((2, 0), INT)], TIES, 0),
    "InTopK has every tie": Case("InTopKV2", np.array([False, True]), TIES, [0, 3], 2, fed=2),
    "UnsortedSegmentSum": Case("UnsortedSegmentSum", np.stack([ROW * 0, X[0] + X[2]]), X, [1, -1, 1], 2, fed=2),
    "SegmentMean": Case("SegmentMean", np.stack([X[:2].mean(0), ROW * 0, X[2]]), X, SEGMENTS),
    "SegmentMax": Case("SegmentMax", np.stack([X[:2].max(0), ROW * 0, X[2]]), X, SEGMENTS),
    "SparseSegmentSqrtN": Case("SparseSegmentSqrtN", np.stack([(X[2] + X[0]) / 2**0.5, ROW * 0, X[2]]), X, [2, 0, 2], SEGMENTS),
    "DenseBincount": Case("DenseBincount", np.int32([[1, 1, 0], [0, 1, 3]]), TIES.astype(INT), 3, np.int32([])),
    "DenseBincount binary": Case("DenseBincount", np.int32([0, 1, 1]), [2, 2, 1], 3, np.int32([]), binary_output=True),
    "Bincount with weights": Case("Bincount", np.float32([6, 0, 4]), SEGMENTS, 3, [1.0, 5, 4]),
    "MatMul": Case("MatMul", X.T @ UNIT, X, UNIT, transpose_a=True, fed=2),
    "BatchMatMul broadcasts": Case("BatchMatMulV2", CUBE @ X.T, CUBE, X, adj_y=True, fed=2),
    "Einsum": Case("Einsum", CUBE @ X.T, (CUBE, X), equation="...ij,...kj->...ik", fed=2),
}

PLACES, PATHS = np.int32([[2, 0], [1, 1]]), np.int32([[0, 1], [2, 3], [0, 1]])
BLOCKS = np.arange(8, dtype=FLOAT).reshape(1, 2, 4, 1)
SPREAD = np.float32([[0, 2], [1, 3], [4, 6], [5, 7]]).reshape(4, 1, 2, 1)
MOVES = {
    "StridedSlice backwards": Case("StridedSlice", CUBE[:, ::-1, 3:0:-2], CUBE, [9, 9, 3], [9, 9, 0], [1, -1, -2], begin_mask=3, end_mask=3),
    "StridedSlice masks": Case("StridedSlice", CUBE[None, ..., -1, None, 1:9], CUBE, [0, 0, -1, 0, 1], [0, 0, 0, 0, 9], [1] * 5, new_axis_mask=9, ellipsis_mask=2, shrink_axis_mask=4),
    "StridedSlice by data": Case("StridedSlice", X[1:-1, 2], X, [1, 2], [-1, 3], [1, 1], shrink_axis_mask=2, fed=3),
    "StridedSlice of nothing": Case("StridedSlice", X[:0], X, [-9], [0], [-1]),
    "TensorStridedSliceUpdate": Case("TensorStridedSliceUpdate", np.float32([0, 8, 2, 7]), [0.0, 1, 2, 3], [3], [0], [-2], [7.0, 8]),
    "Slice": Case("Slice", CUBE[1:, :2, 1:], CUBE, [1, 0, 1], [1, 2, -1]),
    "Split": Case("Split", np.split(X, 2, 1), -1, X, num_split=2, fed=[1]),
    "SplitV": Case("SplitV", np.split(X, [1], 1), X, [1, -1], 1, num_split=2),
    "Unpack": Case("Unpack", list(X.T), X, num=4, axis=-1),
    "Pack": Case("Pack", np.stack([X, UNIT], -2), (X, UNIT), axis=-2, fed=2),
    "ConcatV2": Case("ConcatV2", np.hstack([X, UNIT]), (X, UNIT), -1),
    "Reshape": Case("Reshape", CUBE.reshape(4, -1), CUBE, [4, -1]),
    "Reshape keeps a 0": Case("Reshape", np.zeros((2, 0)), X[:0], [2, 0]),
    "ExpandDims": Case("ExpandDims", X[..., None], X, -1),
    "Squeeze": Case("Squeeze", BLOCKS[0, ..., 0], BLOCKS),
    "Transpose": Case("Transpose", CUBE.transpose(2, 0, 1), CUBE, [2, 0, 1]),
    "Tile": Case("Tile", np.tile(X, (2, 1)), X, [2, 1]),
    "BroadcastTo": Case("BroadcastTo", np.broadcast_to(ROW, (2, 4)), ROW, [2, 4]),
    "ReverseV2": Case("ReverseV2", CUBE[::-1, :, ::-1], CUBE, [0, -1]),
    "ReverseSequence": Case("ReverseSequence", np.float32([[3, 1, 3, 0], [2, 1, 2, 2]]), TIES, [2, 4], seq_dim=1, fed=2),
    "Roll": Case("Roll", np.roll(X, (1, -5), (0, 1)), X, [1, -5], [0, 1], Tshift=INT),
    "PadV2": Case("PadV2", np.pad(X, [[1, 0], [0, 2]], constant_values=7), X, [[1, 0], [0, 2]], 7.0),
    **{f"MirrorPad {mode}": Case("MirrorPad", np.pad(X, [[2, 0], [1, 3]], mode.lower()), X, [[2, 0], [1, 3]], mode=mode) for mode in ("REFLECT", "SYMMETRIC")},
    "Shape": Case("Shape", np.int64([2, 3, 4]), CUBE, out_type=LONG),
    "Range": Case("Range", np.int32([7, 4, 1]), 7, 0, -3, fed=2),
    "LinSpace": Case("LinSpace", np.linspace(1, 3, 5), 1.0, 3.0, 5, fed=2),
    "GatherV2": Case("GatherV2", CUBE[:, PLACES], CUBE, PLACES, 1, fed=2),
    "GatherV2 in batches": Case("GatherV2", np.stack([CUBE[0][:, PLACES[0]], CUBE[1][:, PLACES[1]]]), CUBE, PLACES, 2, batch_dims=1, fed=2),
    "GatherNd": Case("GatherNd", X[*PATHS.T], X, PATHS, fed=2),
    "ScatterNd adds": Case("ScatterNd", np.float32([6, 0, 4]), SEGMENTS[:, None], [1.0, 5, 4], [3], fed=2),
    "TensorScatterMax": Case("TensorScatterMax", np.float32([5, 2, 9]), [2.0, 2, 9], SEGMENTS[:, None], [1.0, 5, 4], fed=3),
    "SparseToDense": Case("SparseToDense", np.int32([[-1, 5], [-1, -1]]), [[0, 1]], [2, 2], [5], -1),
    "OneHot": Case("OneHot", np.float32([[-1, -1, 2], [2, -1, -1]]), [1, -1, 0], 2, 2.0, -1.0, axis=0),
    "Where": Case("Where", np.argwhere(FLAGS), FLAGS),
    "UniqueWithCounts": Case("UniqueWithCounts", [[4, 1, 2], [0, 1, 0, 2], [2, 1, 1]], [4, 1, 4, 2]),
    "UnravelIndex": Case("UnravelIndex", np.int32(np.unravel_index([17, 5], (2, 3, 4))), [17, 5], [2, 3, 4]),
    "UpperBound": Case("UpperBound", np.int32([[3, 0]]), [[1.0, 2, 2, 5]], [[2.0, 0]], fed=2),
    "DynamicPartition": Case("DynamicPartition", [X[:2], X[:0], X[2:]], X, SEGMENTS, num_partitions=3, fed=2),
    "DynamicStitch": Case("DynamicStitch", np.float32([3, 4, 1]), ([2, 0], [0, 1]), ([1.0, 2], [3.0, 4]), fed=4),
    "SpaceToDepth": Case("SpaceToDepth", SPREAD.transpose(3, 1, 2, 0), BLOCKS, block_size=2),
    "DepthToSpace": Case("DepthToSpace", BLOCKS, SPREAD.transpose(3, 1, 2, 0), block_size=2),
    "SpaceToBatchND": Case("SpaceToBatchND", np.where(SPREAD % 4 == 0, 0, SPREAD), BLOCKS[:, :, 1:], [2, 2], [[0, 0], [1, 0]]),
    "BatchToSpaceND": Case("BatchToSpaceND", BLOCKS[:, :, 1:], SPREAD, [2, 2], [[0, 0], [1, 0]]),
    "MatrixBandPart": Case("MatrixBandPart", np.tril(CUBE, 1), CUBE, -1, 1),
    "MatrixDiag": Case("MatrixDiag", X[..., None] * np.eye(4), X),
    "MatrixDiagPart": Case("MatrixDiagPart", CUBE.diagonal(0, 1, 2), CUBE),
    "MatrixSetDiag": Case("MatrixSetDiag", np.float32([[8, 3, 3, 0], [2, 9, 1, 2]]), TIES, [8.0, 9]),
}

FILTERS, VOLUME, CUBES = values((3, 2, 4, 6), seed=4) / 8, values((1, 4, 5, 4, 2)), values((2, 3, 2, 2, 3), seed=5) / 8
STEPS, STRIDED = {"strides": [1, 2, 2, 1], "padding": "SAME"}, conv(IMAGE, FILTERS, (2, 2))
SMALL, GRADIENT, BIAS = (1, 4, 5, 4), values((1, 2, 3, 6), seed=6), values(6, seed=7)
SCALE, OFFSET, MEAN, VARIANCE = np.abs(values((4, 4), seed=8))
BATCH_MEAN, BATCH_VARIANCE = IMAGE.mean((0, 1, 2)), IMAGE.var((0, 1, 2))
LINE = np.float32([0, 16, 48, 32]).reshape(1, 1, 4, 1)
STATE, LSTM_WEIGHTS, PEEPHOLES = (values((3, 2), seed=9), values((3, 2), seed=10)), (values((6, 8)) / 4, values(8)), values((3, 2), seed=11)
LSTM_OPERANDS = (*STATE, LSTM_WEIGHTS[0], *PEEPHOLES, LSTM_WEIGHTS[1])
GRU_OPERANDS = (X, STATE[0], values((6, 4)) / 4, values((6, 2)) / 4, ROW, ROW[:2])
AUDIO, POWER = values((40, 2)) / 4, np.abs(values((1, 2, 33)))
LABELS = np.eye(3, dtype=FLOAT)[[[0, 1], [0, 2], [2, 1], [0, 1]]]
LAYERS = {
    "Conv2D pads more at the end": Case("Conv2D", STRIDED, IMAGE, FILTERS, **STEPS),
    "Conv2D dilated in groups": Case("Conv2D", conv(IMAGE, FILTERS[:, :, :2], dilations=(2, 3)), IMAGE, FILTERS[:, :, :2], strides=[1] * 4, dilations=[1, 2, 3, 1], padding="SAME"),
    "Conv2D explicit": Case("Conv2D", conv(np.pad(IMAGE, [(0, 0), (2, 0), (1, 3), (0, 0)]), FILTERS, (1, 2), "VALID"), IMAGE, FILTERS, strides=[1, 1, 2, 1], padding="EXPLICIT", explicit_paddings=[0, 0, 2, 0, 1, 3, 0, 0], fed=2),
    "Conv2D NCHW": Case("Conv2D", np.moveaxis(STRIDED, 3, 1), np.moveaxis(IMAGE, 3, 1).copy(), FILTERS, strides=[1, 1, 2, 2], padding="SAME", data_format="NCHW"),
    "Conv3D": Case("Conv3D", conv(VOLUME, CUBES, (2, 1, 3)), VOLUME, CUBES, strides=[1, 2, 1, 3, 1], padding="SAME"),
    "Depthwise": Case("DepthwiseConv2dNative", np.einsum("hwnyxc,hwcm->nyxcm", windows(IMAGE, (3, 2), (2, 2), "SAME"), FILTERS).reshape(2, 3, 4, 24), IMAGE, FILTERS, **STEPS),
    "Conv2DBackpropInput": Case("Conv2DBackpropInput", adjoint(lambda x: conv(x, FILTERS, (2, 2)), SMALL, GRADIENT), list(SMALL), FILTERS, GRADIENT, fed=3, **STEPS),
    "Conv2DBackpropInput with a rest": Case("Conv2DBackpropInput", adjoint(lambda x: conv(x, FILTERS, (2, 2), "VALID"), (1, 6, 7, 4), GRADIENT), [1, 6, 7, 4], FILTERS, GRADIENT, strides=[1, 2, 2, 1], padding="VALID", fed=[2]),
    "_FusedConv2D": Case("_FusedConv2D", (STRIDED + BIAS).clip(0), IMAGE, FILTERS, BIAS, fused_ops=["BiasAdd", "Relu"], num_args=1, **STEPS),
    "FusedPadConv2D": Case("FusedPadConv2D", conv(np.pad(IMAGE[:1], [(0, 0), (1, 2), (0, 0), (0, 0)], "reflect"), FILTERS, (2, 2)), IMAGE[:1], [[0, 0], [1, 2], [0, 0], [0, 0]], FILTERS, mode="REFLECT", **STEPS),
    "MaxPool": Case("MaxPool", windows(IMAGE - 9, (3, 2), (2, 2), "SAME", fill=-np.inf).max((0, 1)), IMAGE - 9, ksize=[1, 3, 2, 1], **STEPS),
    "MaxPool of channels": Case("MaxPool", IMAGE.reshape(2, 6, 7, 2, 2).max(-1), IMAGE, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID"),
    "MaxPoolWithArgmax": Case("MaxPoolWithArgmax", [[[[[5.0], [7]]]] * 2, np.int64([[[[5], [7]]], [[[13], [15]]]])], BLOCKS.repeat(2, 0), ksize=[1, 2, 2, 1], include_batch_in_index=True, **STEPS),
    "AvgPool leaves out the padding": Case("AvgPool", np.nanmean(windows(IMAGE, (3, 2), (2, 2), "SAME", fill=np.nan), (0, 1)), IMAGE, ksize=[1, 3, 2, 1], **STEPS),
    "ExtractImagePatches": Case("ExtractImagePatches", np.concatenate(windows(IMAGE, (2, 2), (2, 2), "SAME", (1, 3)).reshape(4, 2, 3, 4, 4), -1), IMAGE, ksizes=[1, 2, 2, 1], rates=[1, 1, 3, 1], **STEPS),
    "Dilation2D": Case("Dilation2D", (windows(IMAGE, (2, 3), (2, 2), "SAME", fill=-np.inf) + CUBE[:, :, None, None, None]).max((0, 1)), IMAGE, CUBE, rates=[1] * 4, **STEPS),
    "FusedBatchNorm": Case("FusedBatchNormV3", (IMAGE - MEAN) / np.sqrt(VARIANCE + 0.1) * SCALE + OFFSET, IMAGE, SCALE, OFFSET, MEAN, VARIANCE, epsilon=0.1, is_training=False),
    "FusedBatchNorm trains by default": Case("FusedBatchNormV3", [(IMAGE - BATCH_MEAN) / np.sqrt(BATCH_VARIANCE + 1e-4) * SCALE + OFFSET, BATCH_MEAN, IMAGE.var((0, 1, 2), ddof=1)], IMAGE, SCALE, OFFSET, MEAN[:0], MEAN[:0]),
    "LRN": Case("LRN", reference.lrn(IMAGE, 1, 1.5, 0.3, 0.6), IMAGE, depth_radius=1, bias=1.5, alpha=0.3, beta=0.6),
    "AdjustContrast": Case("AdjustContrastv2", 2 * IMAGE - IMAGE.mean((1, 2), keepdims=True), IMAGE, 2.0),
    "ResizeBilinear": Case("ResizeBilinear", bilinear(IMAGE, np.arange(4) * 1.5, np.arange(10) * 0.7), IMAGE, [4, 10]),
    "ResizeBilinear corners": Case("ResizeBilinear", bilinear(IMAGE, np.linspace(0, 5, 4), np.linspace(0, 6, 10)), IMAGE, [4, 10], align_corners=True),
    "ResizeBilinear centres": Case("ResizeBilinear", bilinear(IMAGE, np.arange(4) * 1.5 + 0.25, np.arange(10) * 0.7 - 0.15), IMAGE, [4, 10], half_pixel_centers=True, fed=2),
    "ResizeNearest doubles": Case("ResizeNearestNeighbor", IMAGE.repeat(2, 1), IMAGE, [12, 7]),
    "ResizeNearest corners": Case("ResizeNearestNeighbor", LINE[:, :, [0, 2, 3]], LINE, [1, 3], align_corners=True),
    "ResizeNearest centres": Case("ResizeNearestNeighbor", IMAGE[:, [0, 2, 3, 5]][:, :, [1, 3, 5]], IMAGE, [4, 3], half_pixel_centers=True),
    "ResizeArea": Case("ResizeArea", np.float32([4, 32, 36]).reshape(1, 1, 3, 1), LINE, [1, 3]),
    "ResizeBicubic": Case("ResizeBicubic", np.float32([0, 5, 16, 35, 48, 43, 32, 30.5]).reshape(1, 1, 8, 1), LINE, [1, 8]),
    "ScaleAndTranslate antialiases": Case("ScaleAndTranslate", np.float32([96 / 7, 256 / 7]).reshape(1, 1, 2, 1), LINE, [1, 2], [1.0, 0.5], [0.0, 0], kernel_type="triangle"),
    "CropAndResize": Case("CropAndResize", np.pad(bilinear(IMAGE[1:], [0.5, 2.25, 4], [1.5, 4.5]), [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=9), IMAGE, [[0.1, 0.25, 0.8, 1.25]], [1], [3, 3], extrapolation_value=9.0, fed=3),
    "CropAndResize nearest": Case("CropAndResize", IMAGE[:1, 2:3, 5:6], IMAGE, [[0.1, 0.6, 0.8, 1.0]], [0], [1, 1], method="nearest", fed=3),
    "LSTMBlockCell": Case("LSTMBlockCell", reference.lstm_step(X, *STATE, *LSTM_WEIGHTS, PEEPHOLES, 1.0, 0.5), X, *LSTM_OPERANDS, use_peephole=True, cell_clip=0.5, fed=3),
    "BlockLSTMV2": Case("BlockLSTMV2", reference.lstm(CUBE, *STATE, *LSTM_WEIGHTS, order="ifco"), np.int64(2), CUBE, *LSTM_OPERANDS, fed=[1]),
    "GRUBlockCell": Case("GRUBlockCell", reference.gru_step(*GRU_OPERANDS), *GRU_OPERANDS, fed=2),
    "AudioSpectrogram": Case("AudioSpectrogram", reference.spectrogram(AUDIO, 12, 5, 16), AUDIO, window_size=12, stride=5),
    "Mfcc": Case("Mfcc", reference.cepstrum(POWER, 8000, 100, 3000, 6, 4), POWER, 8000, lower_frequency_limit=100.0, upper_frequency_limit=3000.0, filterbank_channel_count=6, dct_coefficient_count=4),
    "CTCGreedyDecoder": Case("CTCGreedyDecoder", [np.int64([[0, 0], [0, 1], [1, 0]]), np.int64([0, 0, 1]), np.int64([2, 2]), [[-4.0], [-2]]], LABELS, [4, 2], merge_repeated=True, fed=2),
}
# fmt: on
