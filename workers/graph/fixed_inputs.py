"""Inputs that the request gives a `value`, and that so become constants."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from ml_dtypes import finfo

from opforge.dtypes import DType
from opforge.errors import InputError, invalid
from opforge.specs import ModelInput
from ops.requests import constant_array
from workers.graph.types import TensorType


@dataclass(frozen=True)
class FixedInputs:
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    # All the inputs with these among them: as the request orders them, and as the model's file does.
    orders: Sequence[Sequence[str]] = ()


def fixed_value(entry: ModelInput, tensor: TensorType, field: str) -> np.ndarray:
    """`tensor` has the model's dtype, and the shape that the entry gives, or else the model's."""
    subject, dtype = f'input "{entry.name}"', tensor.dtype or "float32"
    if entry.dtype not in (None, dtype):
        problem = f'{subject} is {dtype}, and so is its value; leave out "dtype", which casts only at run time'
        raise invalid("bad_dtype", f"{field}.dtype", problem)
    try:
        array = constant_array(entry.value, dtype, field)
    except InputError:
        raise invalid("bad_value", f"{field}.value", f"{subject} is {dtype}; give {_range_of(dtype)}") from None
    shape = tensor.shape
    if shape is None:
        return array
    # Nested lists cannot show the sizes that follow a 0.
    if not array.size and 0 in shape and None not in shape:
        return array.reshape([size or 0 for size in shape])
    if len(shape) != array.ndim or any(size not in (None, own) for size, own in zip(shape, array.shape, strict=True)):
        advice = "nest the lists to match" if shape else "give one number, in no list"
        problem = f"has the shape {list(array.shape)}, but {subject} has {json.dumps(shape)}; {advice}"
        raise invalid("bad_value", f"{field}.value", problem)
    return array


def _range_of(dtype: str) -> str:
    if dtype == "bool":
        return "true or false"
    if DType(dtype).is_float:
        return f"numbers within ±{float(finfo(dtype).max):.5g}"
    return f"whole numbers from {np.iinfo(dtype).min} to {np.iinfo(dtype).max}"
