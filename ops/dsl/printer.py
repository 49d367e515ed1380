"""Print a traced function."""

from ops.dsl.traced import Apply, Compute, OnnxNode, TracedFunction
from ops.ir.names import Names
from ops.ir.printer import declared, joined, listed


def traced_text(traced: TracedFunction) -> str:
    names = Names()
    lines = [f"input {declared(names, each)}" for each in traced.inputs]
    for each in traced.operations:
        kind = (
            each.definition.name if isinstance(each, Apply) else "compute" if isinstance(each, Compute) else "reshape"
        )
        kind = f"onnx.{each.node.op_type}" if isinstance(each, OnnxNode) else kind
        lines.append(f"{', '.join(declared(names, t) for t in each.outputs)} = {kind}({listed(names, each.inputs)})")
    return joined([*lines, f"return {listed(names, traced.outputs)}"])
