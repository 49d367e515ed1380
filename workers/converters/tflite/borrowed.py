"""Ops that mean what TensorFlow's do, and take the same operands and options."""

import re
from dataclasses import replace

from workers.converters.tensorflow import (  # noqa: F401  They register the mappings.
    blocks,
    diagonals,
    elementwise,
    indexing,
    products,
    reductions,
    resizing,
    segments,
    shapes,
    slicing,
    spectra,
)
from workers.registry import registry

# TFLite spells these in capitals, with "_" between the words.
SAME_NAME = """
    Abs AddN Atan2 BatchToSpaceND BitwiseXor BroadcastArgs BroadcastTo Bucketize Ceil ComplexAbs Cos Cumsum DepthToSpace
    Elu Equal Exp ExpandDims Fill Floor FloorDiv FloorMod GatherNd Greater GreaterEqual Imag Less LessEqual Log
    LogicalAnd LogicalNot LogicalOr LogSoftmax MatrixDiag MatrixSetDiag Maximum Mean Minimum MirrorPad Neg NotEqual
    OneHot Pack Pad Pow Range Rank Real ResizeBilinear ResizeNearestNeighbor ReverseSequence ReverseV2 RightShift Round
    Rsqrt ScatterNd SegmentSum Select SelectV2 Sign Sin Slice SpaceToBatchND SpaceToDepth SparseToDense Sqrt Square
    SquaredDifference Squeeze Sum Tanh Tile Transpose UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd
    UnsortedSegmentSum Where ZerosLike
"""
TENSORFLOW_TYPES = {re.sub("(?<=[a-z])(?=[A-Z])", "_", name).upper(): name for name in SAME_NAME.split()} | {
    "LOGISTIC": "Sigmoid",
    "PADV2": "PadV2",
    "REDUCE_ALL": "All",
    "REDUCE_ANY": "Any",
    "REDUCE_MAX": "Max",
    "REDUCE_MIN": "Min",
    "REDUCE_PROD": "Prod",
}

for node_type, theirs in TENSORFLOW_TYPES.items():
    registry.add(replace(registry.mappings["tensorflow", theirs], format="tflite", node_type=node_type))
