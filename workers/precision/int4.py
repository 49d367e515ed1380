"""int4: weights of 4 bits in blocks, in ONNX Runtime's ops. A product rounds each block of its input to int8."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

from workers.graph.block_quantization import INT8_ACTIVATIONS, MICROSOFT, packed
from workers.graph.builder import Value
from workers.graph.model import Model
from workers.graph.types import TensorType
from workers.precision.editing import Editor
from workers.precision.layers import Layer

BITS, BLOCK_SIZE = 4, 32
ZERO_POINT = 2 ** (BITS - 1)
LAYOUT: dict[str, Any] = {"bits": BITS, "block_size": BLOCK_SIZE}
WEIGHTS_AT_A_TIME = 2**20


@np.errstate(all="ignore")
def _quantized(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A block's largest weight takes the one step that has no opposite. Then its scale is fitted by least squares."""
    blocks = np.pad(rows, [(0, 0), (0, -rows.shape[1] % BLOCK_SIZE)]).reshape(len(rows), -1, BLOCK_SIZE)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    shares = np.nan_to_num(blocks / peaks)
    steps = np.rint(shares * -ZERO_POINT).clip(-ZERO_POINT, ZERO_POINT - 1)
    scales = peaks[..., 0] * np.nan_to_num((shares * steps).sum(-1) / (steps * steps).sum(-1))
    # A library keeps them in 16 bits, if all of a layer's fit.
    halves = scales.astype("float16").astype("float32")
    return packed((steps + ZERO_POINT).astype("uint8"), BITS), np.where(
        abs(halves / scales - 1) < 2**-7, halves, scales
    )


class Int4Weights:
    """It gives the model with some layers lowered, and quantises each matrix once."""

    def __init__(self, model: Model) -> None:
        self.model, self._blocks = model, cache(self._in_blocks)

    def _in_blocks(self, name: str, is_transposed: bool) -> list[np.ndarray]:
        rows = self.model.weights[name].T if is_transposed else self.model.weights[name]
        parts = np.array_split(rows, min(-(-rows.size // WEIGHTS_AT_A_TIME), len(rows)))
        return list(map(np.concatenate, zip(*map(_quantized, parts), strict=True)))

    def __call__(self, layers: Sequence[Layer]) -> Model:
        g, results = Editor(self.model), {layer.result for layer in layers}

        def microsoft(op_type: str, *operands: Value | np.ndarray, **attrs: Any) -> Value:
            names = [(x if isinstance(x, Value) else g.constant(x)).name for x in operands]
            y = g.tensor(TensorType("float32"))
            g.nodes.append(helper.make_node(op_type, names, [y.name], y.name, domain=MICROSOFT, **LAYOUT, **attrs))
            g.origins[y.name] = g.origin
            return y

        def gather(_: Editor, table: Value, indices: Value, *, axis: int = 0) -> Value:
            blocks, scales = self._blocks(table.name, False)
            # This fails on an index outside the table, for which the other op gives zeros.
            checked = g.Gather(np.arange(len(blocks), dtype="int32"), indices)
            rows = microsoft("GatherBlockQuantized", blocks.reshape(len(blocks), -1), checked, scales)
            return g.Slice(rows, [0], [width], [-1]) if (width := table.dims[1] or 0) % BLOCK_SIZE else rows

        def product(
            _: Editor,
            x: Value,
            w: Value,
            bias: Value | None = None,
            *,
            alpha: float = 1,
            beta: float = 1,
            transA: int = 0,
            transB: int = 0,
        ) -> Value:
            depth, columns = w.dims[:: -1 if transB else 1]
            x, blocks = g.Transpose(x) if transA else x, self._blocks(w.name, not transB)
            y = microsoft("MatMulNBits", x, *blocks, K=depth, N=columns, accuracy_level=INT8_ACTIVATIONS)
            y = y if alpha == 1 else y * alpha
            return y + (bias if beta == 1 else bias * beta) if bias and beta else y

        def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
            if node.output[0] not in results:
                return [node]
            if node.op_type == "Gather":
                g.values[node.input[1]].dtype = g.operands(node)[1].dtype or "int64"
                return g.apply(gather, node)
            for name in filter(None, node.input):
                g.float32(name)
            return g.apply(product, node)

        stated = {name: TensorType("float32", g.values[name].shape) for name in results}
        lowered = g.rewrite(step)
        lowered.tensors, lowered.opsets = stated | lowered.tensors, lowered.opsets | ({MICROSOFT: 1} if layers else {})
        return lowered
