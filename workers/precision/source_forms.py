"""Restate a model that comes in low precision in the forms that every output and every oracle takes."""

from ops.opsets import DEFAULT_OPSET
from workers.compiler.lowering.decompositions.microsoft_quantized import is_quantized_contrib_op
from workers.exporters.opsets import in_opset
from workers.graph.bfloat16 import with_bfloat16_widened
from workers.graph.model import Model, every_node


def in_standard_forms(model: Model) -> Model:
    """The model itself, if it has no bfloat16 arithmetic and none of ONNX Runtime's own quantised ops."""
    if not model.refused and any(map(is_quantized_contrib_op, every_node(model.nodes))):
        model = in_opset(model, max(model.opsets[""], DEFAULT_OPSET))
    return with_bfloat16_widened(model)
