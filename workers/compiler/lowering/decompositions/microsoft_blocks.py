"""ONNX Runtime's ops for weights that are quantised in blocks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.ir.dimensions import ceil_divide
from ops.library.onnx import unsupported
from ops.library.panel_weights import PANEL_MATMUL, PANEL_ROWS, Panels
from workers.compiler.lowering.decompositions.blocks import cast, in_shape, plus
from workers.compiler.lowering.nodes import Lowering
from workers.graph.block_quantization import INT8_ACTIVATIONS, packed, unpacked
from workers.registry import registry

MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = 16, 256


def _known(x: Tensor, role: str) -> np.ndarray:
    if x.value is None:
        raise InputError("not_constant", f'"{role}" must be a constant in a native build; give it a value')
    return x.value


def _in_shape(values: np.ndarray, role: str, *shape: int) -> np.ndarray:
    if values.size != np.prod(shape):
        raise InputError("bad_shape", f'"{role}" has the shape {list(values.shape)}, and should have {list(shape)}')
    return values.reshape(shape)


def _require_layout(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise unsupported(f"a weight of {bits} bits")
    if not MIN_BLOCK_SIZE <= block_size <= MAX_BLOCK_SIZE or block_size & (block_size - 1):
        raise unsupported(f"a block of {block_size} weights")


def _panels(blocks: np.ndarray, scales: np.ndarray, zero_points: np.ndarray, bits: int) -> Panels:
    if bits == 2:
        blocks, bits = packed(unpacked(blocks, 2), 4), 4
    return Panels.of_blocks(blocks, scales, zero_points, bits)


def _zero_points(given: Tensor | None, bits: int, columns: int, blocks: int) -> np.ndarray:
    if given is None:
        return np.array(2 ** (bits - 1))
    if given.dtype != "uint8":
        return _in_shape(_known(given, "zero_points"), "zero_points", columns, blocks)
    rows = _in_shape(_known(given, "zero_points"), "zero_points", columns, -(-blocks * bits // 8))
    return unpacked(rows, bits)[:, :blocks]


def _call(g: Lowering, definition: Any, first: Tensor, panels: Panels, **attrs: Any) -> Tensor:
    tables = [None if each is None else g.constant(each) for each in panels.arrays]
    return g.add_call(definition, [first, *tables], panels.attrs | attrs, [g.new_name()])[0]


@registry.maps("onnx", "com.microsoft.MatMulNBits")
def matmul_n_bits(
    g: Lowering,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    _require_layout(bits, block_size)
    if weight_prepacked:
        raise unsupported("a weight that is packed for CUDA")
    if g_idx and not np.array_equal(_known(g_idx, "g_idx")[:K], np.arange(K) // block_size):
        raise unsupported('a "g_idx" that reorders the weights')
    if not (b.size and a.shape):
        raise unsupported("an empty weight, or a scalar input,")
    blocks = int(ceil_divide(K, block_size))
    panels = _panels(
        _in_shape(_known(b, "B"), "B", N, blocks, block_size * bits // 8),
        _in_shape(_known(scales, "scales"), "scales", N, blocks),
        _zero_points(zero_points, bits, N, blocks),
        bits,
    )
    x = cast(g, in_shape(g, a, "A", *a.shape[:-1], K), "float32")
    x = g.op("Pad", x, [0, -K % block_size], None, [-1]) if K % block_size else x
    y = _call(g, PANEL_MATMUL, x, panels, rounds=accuracy_level == INT8_ACTIVATIONS)
    y = y if y.shape[-1] == N else g.op("Slice", y, [0], [N], [-1])
    return cast(g, plus(g, y, bias and cast(g, bias, "float32")), a.dtype)


@registry.maps("onnx", "com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    g: Lowering,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    table, is_packed = _known(data, "data"), data.dtype == "uint8"
    if data.dtype not in ("uint8", "uint4", "int4"):
        raise unsupported(f"a table of {data.dtype}")
    if table.ndim != 2 or gather_axis not in (0, -2) or quantize_axis not in (1, -1):
        raise unsupported("a table other than a matrix whose rows are looked up and quantised")
    _require_layout(bits := bits if is_packed else 4, block_size)
    shape = len(table), table.shape[1] * (8 // bits if is_packed else 1)
    blocks = int(ceil_divide(shape[1], block_size))
    if is_packed:
        zeros = _zero_points(zero_points, bits, len(table), blocks)
    else:
        shift = 8 * (data.dtype == "int4")
        table = packed((table.astype("int8") + shift).view("uint8"), 4)
        zeros = np.array(shift) + (_known(zero_points, "zero_points").astype("int8") if zero_points else 0)
    rows = _padded(table, blocks * block_size * bits // 8).reshape(len(table), blocks, -1)
    panels = _panels(rows, _in_shape(_known(scales, "scales"), "scales", len(table), blocks), zeros, bits)
    return cast(g, _call(g, PANEL_ROWS, indices, panels, shape=shape, is_checked=False), scales.dtype)


def _padded(rows: np.ndarray, width: int) -> np.ndarray:
    spare: Sequence[tuple[int, int]] = [(0, 0), (0, width - rows.shape[1])]
    return rows if rows.shape[1] == width else np.pad(rows, spare)
