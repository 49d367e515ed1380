"""Attributes as Python values: a type is NumPy's name for it, a shape is Dims and a tensor is an array."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from workers.converters.tensorflow.messages import DATA_TYPES, REFERENCE_OFFSET
from workers.graph.types import Dims

RENAMED = {"FLOAT": "float32", "DOUBLE": "float64", "HALF": "float16"}
# The field that lists a type's values where `tensor_content` is empty.
VALUE_FIELDS = {
    **{dtype: f"{dtype}_val" for dtype in ("int64", "uint32", "uint64", "bool")},
    "float32": "float_val",
    "float64": "double_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
    **dict.fromkeys(("float16", "bfloat16"), "half_val"),
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), "int_val"),
}
# A list of values that is short of its shape is filled up, to this many at most.
MAX_FILLED_VALUES = 2**24


def dtype_of(data_type: int) -> str:
    """A quantised type is the integer that holds it."""
    name = DATA_TYPES[data_type % REFERENCE_OFFSET]
    return RENAMED.get(name, name.lower().removeprefix("q"))


def dims_of(shape: Any) -> Dims | None:
    return None if shape.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in shape.dim)


def array_of(tensor: Any) -> np.ndarray | None:
    """None for a type that NumPy lacks. Raises if the values do not fit the shape, or fill too much."""
    dtype, shape = dtype_of(tensor.dtype), [dim.size for dim in tensor.tensor_shape.dim]
    if dtype == "string":
        return np.array(list(tensor.string_val), object)
    if dtype not in VALUE_FIELDS:
        return None
    if min(shape, default=0) < 0:
        raise ValueError("a size is negative")
    if content := tensor.tensor_content:
        return np.frombuffer(content, dtype).reshape(shape)
    values = np.array(getattr(tensor, VALUE_FIELDS[dtype]))
    if dtype.startswith("complex"):
        values = values.astype("float64").view("complex128")
    values = values.astype("uint16").view(dtype) if VALUE_FIELDS[dtype] == "half_val" else values.astype(dtype)
    # The last value stands for all that follow it, and none means 0.
    if values.size <= 1:
        return np.broadcast_to(values[0] if values.size else np.zeros((), dtype), shape)
    if math.prod(shape) > max(MAX_FILLED_VALUES, 2 * values.size):
        raise OverflowError(f"a few values stand for {math.prod(shape)}, and our limit is {MAX_FILLED_VALUES}")
    if values.size < math.prod(shape):
        values = np.pad(values, (0, math.prod(shape) - values.size), "edge")
    return values.reshape(shape)


def value_of(attr: Any, functions: Mapping[str, Any]) -> Any:
    decoders: dict[str, Callable[[Any], Any]] = {
        "s": lambda text: text.decode(errors="replace"),
        "i": int,
        "f": float,
        "b": bool,
        "type": dtype_of,
        "shape": dims_of,
        "tensor": array_of,
        "func": lambda function: functions[function.name.decode()],
    }
    for field, value in attr.ListFields():
        if field.name == "list":
            return [decoders[kind.name](each) for kind, values in value.ListFields() for each in values]
        return decoders[field.name](value)
    return []
