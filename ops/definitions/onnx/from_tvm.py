"""The rarer ONNX ops, by TVM's converters. Their Relax ops become TE stages, which are then built like our own.

TVM's importer is silently wrong on some ops, so only those that pass all of ONNX's node tests are listed.
"""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, te
from tvm.relax.frontend.onnx import onnx_frontend

from ops.definitions.onnx import onnx_op, unsupported
from ops.expr import constant, dtype_of, notes_of, shape_of

# Each with the attributes that its converter honours. It would ignore any other.
OP_TYPES = {
    "AffineGrid": {"align_corners"},
    "DepthToSpace": {"blocksize", "mode"},
    "GlobalLpPool": {"p"},
    "GridSample": {"align_corners", "mode", "padding_mode"},
    "LpPool": {"auto_pad", "ceil_mode", "dilations", "kernel_shape", "p", "pads", "strides"},
    "Shrink": {"bias", "lambd"},
    "Softsign": set(),
    "SpaceToDepth": {"blocksize"},
    "ThresholdedRelu": {"alpha"},
    "Trilu": {"upper"},
}


class _Interpreter:
    """Evaluates Relax to TE tensors. It stands in for the block builder that TVM's legalisers call."""

    def __init__(self, values: dict[Any, Any], builder: relax.BlockBuilder) -> None:
        self._values, self._builder = values, builder

    def evaluate(self, expr: Any) -> Any:
        if isinstance(expr, relax.Var):
            return (
                self._values[expr]
                if expr in self._values
                else self._values.setdefault(expr, self.evaluate(self._builder.lookup_binding(expr)))
            )
        if isinstance(expr, tvm.ir.GenericConst):
            return constant(expr.value.numpy())
        if isinstance(expr, relax.Tuple | list | tuple):
            return [self.evaluate(each) for each in expr]
        if isinstance(expr, relax.TupleGetItem):
            return self.evaluate(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return list(expr.values)
        if isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op) and expr.op.name.startswith("relax."):
            legalize = expr.op.get_attr("FLegalize")
            result = legalize(self, expr) if legalize else expr
            if result is expr or (isinstance(result, relax.Call) and result.same_as(expr)):
                raise unsupported(f"TVM's {expr.op.name}")
            return self.evaluate(result)
        return expr

    def call_te(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        keywords = {name: self.evaluate(value) for name, value in keywords.items() if not name.startswith("primfunc_")}
        return function(*self.evaluate(arguments), **keywords)


def _converted(op_type: str) -> Callable[..., Any]:
    def compute(*inputs: te.Tensor | None, opset: int, output_count: int, **attrs: Any) -> Any:
        if ignored := sorted(set(attrs) - OP_TYPES[op_type]):
            raise unsupported(f'the attribute "{ignored[0]}"')
        arguments, variables = onnx_frontend.onnx_input(), {}
        for tensor in inputs:
            value = None if tensor is None else notes_of(tensor).value
            if tensor is None or value is not None:
                arguments.append(None if value is None else relax.const(value))
            else:
                arguments.append(variable := relax.Var("x", relax.TensorType(shape_of(tensor), dtype_of(tensor))))
                variables[variable] = tensor
        attrs = {name: value.encode() if isinstance(value, str) else value for name, value in attrs.items()}
        attrs["tvm_custom"] = {"name": op_type, "num_outputs": output_count}
        convert = onnx_frontend._get_convert_map()[op_type].get_converter(opset)
        builder = relax.BlockBuilder()
        with builder.function("main", list(variables)):
            result = builder.emit(convert(builder, arguments, attrs, [{}, {}]))
            tensors = _Interpreter(variables, builder).evaluate(result)
            builder.emit_func_output(result)
        return tensors

    return compute


for op_type in OP_TYPES:
    onnx_op(op_type)(_converted(op_type))
