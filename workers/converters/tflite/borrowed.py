"""Ops that mean what TensorFlow's do, and take the same operands and options."""

import re
from dataclasses import replace

from ops.registry import import_all
from workers.converters import tensorflow
from workers.registry import registry

# TFLite spells these in capitals, with "_" between the words.
SAME_NAME = """
    Abs AddN Atan2 BatchToSpaceND BitwiseXor BroadcastArgs BroadcastTo Bucketize Ceil ComplexAbs Cos Cumsum DepthToSpace
    Elu Equal Exp ExpandDims Fill Floor FloorDiv FloorMod GatherNd Greater GreaterEqual Imag Less LessEqual Log
    LogicalAnd LogicalNot LogicalOr LogSoftmax MatrixDiag MatrixSetDiag Maximum Mean Minimum MirrorPad Neg NotEqual
    OneHot Pack Pad Pow Range Rank Real ResizeBilinear ResizeNearestNeighbor ReverseSequence ReverseV2 RightShift Round
    Rsqrt ScatterNd SegmentSum Select SelectV2 Sign Sin Slice SpaceToBatchND SpaceToDepth SparseToDense Sqrt Square
    SquaredDifference Squeeze Sum Tanh Tile Transpose UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd
    UnsortedSegmentSum Where ZerosLike RandomStandardNormal RandomUniform
"""
TENSORFLOW_TYPES = {re.sub("(?<=[a-z])(?=[A-Z])", "_", name).upper(): name for name in SAME_NAME.split()}
TENSORFLOW_TYPES |= {f"REDUCE_{name.upper()}": name for name in ("All", "Any", "Max", "Min", "Prod")}
TENSORFLOW_TYPES |= {"LOGISTIC": "Sigmoid", "PADV2": "PadV2"}

import_all(tensorflow)
for node_type, theirs in TENSORFLOW_TYPES.items():
    registry.add(replace(registry.mappings["tensorflow", theirs], format="tflite", node_type=node_type))
