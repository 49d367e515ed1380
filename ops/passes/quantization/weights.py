"""Quantised weights that a float op reads stay integers in the library, and are dequantised as they are packed."""

from dataclasses import replace

import numpy as np
from tvm import te

from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Definition, Registry
from ops.library.computes import Indices, PrimExpr, compute, primitive, shape_of
from ops.library.dequantized import Dequantized
from ops.passes.graph_editor import GraphEditor

# Smaller weights cost little as floats, and narrower ones have kernels that rearrange them.
MIN_ELEMENTS, MIN_COLUMNS = 1 << 12, 32


def _unpack(
    integers: te.Tensor,
    scale: te.Tensor,
    zero_point: te.Tensor,
    *,
    shape: list[int],
    order: list[int],
    blocks: list[int],
    paired: bool,
) -> te.Tensor:
    """The operands have their axes in `order`. If `paired`, a byte holds two neighbours along the last but one."""

    def element(index: Indices) -> PrimExpr:
        *outer, row, column = stored = [index[axis] for axis in order]
        step, zero = (
            x(*(i // blocks[axis] if n > 1 else 0 for i, axis, n in zip(stored, order, shape_of(x), strict=True)))
            for x in (scale, zero_point)
        )
        value = integers(*outer, row // 2 if paired else row, column).astype("int32")
        if paired:
            value = primitive("bitwise_and", primitive("right_shift", value, (row % 2 * 4).astype("int32")), 15)
        return primitive("multiply", (value - zero.astype("int32")).astype("float32"), step)

    return compute(shape, element, recomputed=True)


UNPACK = Definition("unpack_weights", _unpack)


def with_small_weights(graph: Graph, registry: Registry) -> Graph:
    g, unpacked = GraphEditor(graph, registry), dict[tuple[Tensor, tuple[int, ...]], Tensor]()
    for call in graph.calls:
        g.node, inputs = call.name, list(call.inputs)
        for position, weights in enumerate(inputs):
            if isinstance(weights, Dequantized) and (order := _order_for(call, position, weights)):
                inputs[position] = unpacked[weights, order] = unpacked.get((weights, order)) or _stored(
                    g, weights, order
                )
        g.keep(replace(call, inputs=tuple(inputs)))
    return g.finished()


def _order_for(call: Call, position: int, weights: Tensor) -> tuple[int, ...] | None:
    """With the axis last that the op's vectors lie along."""
    axes, use = tuple(range(len(weights.shape))), (call.definition.name, position)
    if use == ("onnx.Conv", 1) and call.attrs.get("group", 1) == 1:
        axes = (*axes[2:], 1, 0)
    elif use == ("onnx.Gemm", 1) and call.attrs.get("transB"):
        axes = (1, 0)
    elif use not in (("batch_matmul", 1), ("onnx.Gather", 0), ("onnx.Gemm", 1)) or len(axes) < 2:
        return None
    return axes if weights.size >= MIN_ELEMENTS and weights.shape[axes[-1]] >= MIN_COLUMNS else None


def _stored(g: GraphEditor, weights: Dequantized, order: tuple[int, ...]) -> Tensor:
    integers, scale, zero_point = (np.ascontiguousarray(each.transpose(order)) for each in weights.parts)
    least = int(integers.min())
    if paired := int(integers.max()) - least < 16:
        nibbles = np.pad(
            (integers - least).astype("uint8"), [*[(0, 0)] * (len(order) - 2), (0, integers.shape[-2] % 2), (0, 0)]
        )
        integers, zero_point = nibbles[..., ::2, :] | nibbles[..., 1::2, :] << 4, zero_point.astype("int16") - least
    attrs = {"shape": list(weights.shape), "order": list(order), "blocks": list(weights.blocks), "paired": paired}
    return g.call(UNPACK, [integers, scale, zero_point], attrs)[0]
