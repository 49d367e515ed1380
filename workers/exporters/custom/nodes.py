"""Write a custom node out in standard ops."""

from typing import Any

import onnx

from opforge.errors import InputError
from ops.ir.dimensions import is_static
from workers.exporters.custom.script import Script, inexpressible
from workers.exporters.custom.traces import write_function
from workers.graph.builder import GraphBuilder, Value
from workers.graph.custom.open_sizes import trace_openly
from workers.graph.custom.uses import Use, check_output_count
from workers.graph.refusals import without_advice
from workers.graph.rewriting import Rewriter


def written_out(g: Rewriter, node: onnx.NodeProto, use: Use) -> list[onnx.NodeProto]:
    """In the default opset."""

    def rule(g: GraphBuilder, *operands: Value, **_: Any) -> list[Value]:
        try:
            found = trace_openly(use, operands)
        except InputError as error:
            if not any(None in each.dims for each in operands):
                raise
            problem = f"an export cannot leave its input's sizes open ({without_advice(error.message)})"
            raise InputError("open_shape", f'{problem}; give the model\'s shapes in "inputs"') from None
        check_output_count(use, len(found.traced.outputs), node.output)
        script = Script(g, dict(zip(found.shapes, operands, strict=True)))
        results = write_function(
            script, found.traced.unscheduled or found.traced, [each for each in operands if each.value is None]
        )
        if script.most_bytes > use.limits.max_tensor_bytes:
            raise inexpressible(f"as whole tensors, one step would hold {script.most_bytes} bytes at once")
        for result, tensor in zip(results, found.traced.outputs, strict=True):
            result.shape = tuple(size if is_static(size) else None for size in tensor.shape)
        return results

    return g.apply(rule, node)
