"""The ops that ONNX's reference computes with code that depends on the CPU, and ours for them that does not."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper

from ops.library import reproducible

# These are left to run in the library.
NOT_REPRODUCIBLE = {"AffineGrid", "Attention", "Celu", "CausalConvWithState", "Conv", "DeformConv", "Det", "DFT", "Elu"}
NOT_REPRODUCIBLE |= {"GeGLU", "Gelu", "GlobalLpPool", "GroupedMatMul", "GRU", "LinearAttention", "LogCumSumExp", "LRN"}
NOT_REPRODUCIBLE |= {"LpNormalization", "LSTM", "Mish", "ReduceLogSum", "ReduceLogSumExp", "RNN", "Selu", "STFT"}
NOT_REPRODUCIBLE |= {"BlackmanWindow", "HammingWindow", "HannWindow", "SoftmaxCrossEntropyLoss", "SwiGLU", "Swish"}
FUNCTIONS = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Sigmoid Sin Sinh Softplus Tan Tanh"


def _gemm(
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> np.ndarray:
    product = reproducible.matmul(a.T if transA else a, b.T if transB else b) * alpha
    return (product if c is None or not beta else product + c * beta).astype(a.dtype)


def _mel_weight_matrix(*operands: np.ndarray, output_datatype: int = TensorProto.FLOAT) -> np.ndarray:
    bands, dft_length, sample_rate, *edges = (each.item() for each in operands)
    lowest, highest = reproducible.log1p(np.divide(edges, 700))
    hertz = 700 * reproducible.expm1(lowest + np.arange(bands + 2) * ((highest - lowest) / (bands + 2)))
    corners, bins = (dft_length + 1) * hertz // sample_rate, np.arange(dft_length // 2 + 1)[:, None]
    if corners.max() > len(bins):
        raise ValueError("upper_edge_hertz is past half the sample rate")
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    return np.where(bins == centre, 1, slopes.clip(min=0)).astype(helper.tensor_dtype_to_np_dtype(output_datatype))


def _einsum(*operands: np.ndarray, equation: str) -> np.ndarray:
    return reproducible.einsum(equation.replace(" ", ""), *operands)


# Each takes a node's inputs by position and its attributes by keyword, where one of the inputs is a float.
FLOAT_FOLDS: dict[str, Callable[..., np.ndarray]] = {
    **{op_type: reproducible.FUNCTIONS[op_type.lower()] for op_type in FUNCTIONS.split()},
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": reproducible.matmul,
    "MelWeightMatrix": _mel_weight_matrix,
    "Pow": lambda x, y: reproducible.FUNCTIONS["power"](x, y).astype(x.dtype),
}
