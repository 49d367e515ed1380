"""Print a traced function."""

from ops.dsl.traced import Apply, Compute, OnnxNode, TracedFunction
from ops.ir.expression_printer import ExpressionPrinter
from ops.ir.names import Names
from ops.ir.printer import REDUCTIONS, declared, indented, joined, listed


def traced_text(traced: TracedFunction) -> str:
    names = Names()
    lines = [f"input {declared(names, each)}" for each in traced.inputs]
    for each in traced.operations:
        kind = each.definition.name if isinstance(each, Apply) else type(each).__name__.lower()
        kind = f"onnx.{each.node.op_type}" if isinstance(each, OnnxNode) else kind
        lines.append(f"{', '.join(declared(names, t) for t in each.outputs)} = {kind}({listed(names, each.inputs)})")
        if isinstance(each, Compute):
            axes = {axis: f"i{number}" for number, axis in enumerate(each.axes + each.reduced)}
            value = (printer := ExpressionPrinter(names, axes, each.body)).text(each.body)
            ranges = ", ".join(f"{axes[axis]} < {axis.extent}" for axis in each.reduced)
            value = f"{REDUCTIONS[each.combine]}({value} for {ranges})" if each.combine else value
            lines += indented([*printer.lets, f"[{', '.join(map(axes.__getitem__, each.axes))}] = {value}"])
    return joined([*lines, f"return {listed(names, traced.outputs)}"])
