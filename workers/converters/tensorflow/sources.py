"""Nodes that hold a value or pass one on."""

from typing import Any

import numpy as np

from opforge.errors import InputError
from ops.library.onnx import unsupported
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.complex_numbers import PART_DTYPES, Complex
from workers.graph.builder import GraphBuilder, Value
from workers.graph.origins import SourceNode


@maps("Const")
def constant(g: GraphBuilder, *, value: np.ndarray | None, dtype: str) -> Value | Complex:
    if value is None or dtype == "string":
        raise unsupported(f"a constant of the type {dtype}")
    if dtype in PART_DTYPES:
        return Complex(_filled(g, value.real), _filled(g, value.imag))
    return _filled(g, value)


def _filled(g: GraphBuilder, value: np.ndarray) -> Value:
    # One value that fills a shape, of whatever size, stays one value.
    if value.size > 1 and not any(value.strides):
        return g.Expand(value[(0,) * value.ndim], list(value.shape))
    return g.constant(value)


@maps("Placeholder", ignores=["dtype", "shape"])
def placeholder(g: GraphBuilder, *, node: SourceNode) -> Value:
    """One that the model's inputs include never gets here."""
    if "unused_control_flow_input" in node.name:
        return g.constant(0, "float32")
    raise InputError("unknown_tensor", 'it is no input of the signature; name it in "inputs"')


@maps("Identity", "Snapshot", "StopGradient", "DeepCopy", "GuaranteeConst", "RefIdentity")
@maps("PlaceholderWithDefault", "EnsureShape", "ReadVariableOp", ignores=["dtype", "shape"])
@maps("CheckNumerics", "CheckNumericsV2", "PreventGradient", ignores=["message"])
def identity(g: GraphBuilder, x: Any) -> Any:
    return x


@maps("OptionalFromValue", "OptionalNone", ignores=["Toutput_types"])
@maps("Stack", "StackV2", ignores=["elem_type", "stack_name"])
def saved_for_gradients(g: GraphBuilder, *values: Any) -> Value:
    """A branch or a loop that was built for training carries these along, and only its gradient reads them."""
    return nothing(g)


@maps("NoOp")
def nothing(g: GraphBuilder) -> Value:
    """Something for the nodes that wait for it to read."""
    return g.constant(False)


maps("Print", ignores=["message", "first_n", "summarize"])(lambda g, x, *printed: x)
maps("IdentityN")(lambda g, *values: list(values) or [nothing(g)])
