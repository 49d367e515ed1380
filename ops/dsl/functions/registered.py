"""Calls of registered ops, such as `l2_loss(x)` and `caffe.exp(x, scale=2)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opforge.errors import InputError
from opforge.graph import Call, Tensor
from opforge.plugin import Definition
from ops.dsl.attrs import MAX_ITEMS, is_plain
from ops.dsl.builder import Builder
from ops.dsl.operands import as_array, common_dtype, is_weak, operand
from ops.dsl.primitives import grid_over, values_of
from ops.dsl.refusals import NotStatic, Refusal
from ops.dsl.traced import Apply
from ops.dsl.values import MAX_STATIC_ITEMS, Array, static
from ops.ir.dimensions import is_static
from ops.library.calls import call_with_requirements
from ops.library.computes import holds
from ops.library.signatures import attrs_model, check_arity, complete_attrs, input_names


def whole_tensor(b: Builder, array: Array, name: str) -> Tensor:
    """A small one that is known already is a constant, as an op may need its value."""
    if not array.is_whole:
        raise NotStatic(f"{name} takes whole tensors; call it outside compute, and index its result")
    if array.body.is_known and is_static(array.size) and array.size <= MAX_STATIC_ITEMS:
        values = values_of(array.body, grid_over(array.axes))
        return Tensor.constant("constant", np.broadcast_to(values, array.shape).copy())
    return b.tensor_of(array)


def attr_value(name: str, value: Any) -> Any:
    return _plain(static(value, f'the attr "{name[:100]}"'))


def _plain(value: Any) -> Any:
    if not is_plain(value):
        raise Refusal(f"an attr must be a number, a string or a list of up to {MAX_ITEMS}; pass a tensor by position")
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value


def as_refusal(name: str, error: InputError) -> Refusal:
    return Refusal(f"{name}: {error.message.removeprefix('attrs.')}", code=error.code)


def required_call(
    definition: Definition, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any], names: Sequence[str]
) -> Call:
    """What it requires of its sizes, the function does."""
    call, requirements = call_with_requirements(definition.name, definition, inputs, attrs, names)
    holds(*requirements)
    return call


def call_definition(b: Builder, definition: Definition, values: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    b.spend(20 * len(values))
    names = input_names(definition)
    count = len(values) if names[-1].endswith("...") else len(names)
    if names[-1].endswith("...") and len(values) == 1 and isinstance(values[0], tuple | list):
        values, count = values[0], len(values[0])
    # Attrs may follow the inputs by position too.
    extra = dict(zip(attrs_model(definition).model_fields, values[count:], strict=False))
    attrs = {name: attr_value(name, value) for name, value in {**extra, **attrs}.items()}
    operands = [operand(b, value) for value in (*values[:count], *values[count + len(extra) :])]
    try:
        check_arity(definition, len(operands))
        dtype = as_array(b, operands[0]).dtype if all(map(is_weak, operands)) else common_dtype(operands)
        if dtype not in definition.dtypes:
            problem = f"{definition.name} does not take {dtype}; cast to one of {', '.join(definition.dtypes)}"
            raise Refusal(problem, code="bad_dtype")
        inputs = tuple(whole_tensor(b, as_array(b, each, dtype), definition.name) for each in operands)
        call = required_call(definition, inputs, complete_attrs(definition, attrs), ["output"])
    except InputError as error:
        raise as_refusal(definition.name, error) from None
    b.check_size(call.outputs[0].shape, call.outputs[0].dtype)
    b.add(operation := Apply((b.tensor(call.outputs[0].shape, call.outputs[0].dtype),), definition, inputs, call.attrs))
    return Array.of(operation.outputs[0])
