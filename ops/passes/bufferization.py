"""Give each stored stage a buffer. The outputs' are the caller's, and so row-major and apart."""

from opforge.graph import Tensor
from ops.ir.module import Module
from ops.ir.stages import Stage, copy_of, storage_order


def separate_outputs(module: Module) -> None:
    """Give each output a row-major stage of its own, by a copy where it has none."""
    separate: dict[Stage, None] = {}
    for stage in module.outputs:
        reordered = storage_order(stage) != sorted(storage_order(stage))
        if stage.buffer or stage in separate or stage in module.effects or reordered:
            stage.stored |= reordered and not stage.is_view
            stage = copy_of(stage)
            module.stages.append(stage)
        stage.stored = True
        separate[stage] = None
    module.outputs = list(separate)


def bufferize(module: Module) -> None:
    graph = module.graph
    real_shapes = module.outputs[len(graph.outputs) :]
    for stage in (*module.roots, *real_shapes):
        stage.buffer = module.effects.get(stage) or Tensor(stage.node, stage.shape, stage.dtype)
    # An output that a call makes is its own buffer, by which later parts of the graph know it.
    unclaimed = {tensor: tensor for call in graph.calls for tensor in call.outputs if not tensor.real_shape}
    for stage, tensor in zip(module.outputs, graph.outputs, strict=False):
        real_shape = real_shapes.pop(0).buffer if tensor.real_shape else None
        stage.buffer = unclaimed.pop(tensor, Tensor(tensor.name, tensor.shape, tensor.dtype, real_shape=real_shape))
