"""How a layer's mapping is declared. Its annotations are the schema of its parameters, as the prototxt has none."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, validate_call

from opforge.errors import InputError
from opforge.plugin import Function
from ops.library.onnx import unsupported
from workers.graph.builder import GraphBuilder, Value
from workers.graph.types import Dims
from workers.registry import registry

Item = TypeVar("Item")
Repeated = Annotated[Sequence[Item], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]

CONFIG = ConfigDict(arbitrary_types_allowed=True, defer_build=True)
MAX_MADE_SIZE = 2**25


class Fields(BaseModel):
    """A message inside a prototxt."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


class BlobShape(Fields):
    dim: Repeated[int] = ()


def numbered(*names: str, first: int = 0) -> BeforeValidator:
    """Lets an enum's value be given by its number too."""
    by_number = dict(enumerate(names, first))
    return BeforeValidator(lambda value: by_number.get(value, value) if isinstance(value, int) else value)


def layer(*types: str, ignores: Iterable[str] = ()) -> Callable[[Function], Function]:
    """Register the decorated function as the mapping of these layer types. It is given `blobs` if it names them."""

    def register(function: Function) -> Function:
        validated = validate_call(config=CONFIG)(function)

        @wraps(function)
        def mapping(g: GraphBuilder, *bottoms: Value, **parameters: Any) -> Any:
            try:
                return validated(g, *bottoms, **parameters)
            except ValidationError as error:
                raise _refusal(error, len(bottoms)) from None

        registry.maps("caffe", *types, ignores=ignores)(mapping)
        return function

    return register


def _refusal(error: ValidationError, bottom_count: int) -> InputError:
    fault = error.errors()[0]
    if fault["type"] == "extra_forbidden":
        return unsupported(f'the attribute "{fault["loc"][-1]}"')
    if fault["type"] in ("missing_argument", "unexpected_positional_argument"):
        return unsupported(f"this layer type with {bottom_count} bottom{'s' * (bottom_count != 1)}")
    return malformed(first_fault(error))


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    field = ".".join(part for part in fault["loc"] if isinstance(part, str))
    if fault["type"].startswith("missing"):
        return f'"{field}" is missing'
    if fault["type"] == "extra_forbidden":
        return f'the field "{field[:100]}" is unknown'
    return f'"{field}" cannot be {str(fault["input"])[:60]} ({fault["msg"]})'


def malformed(problem: str) -> InputError:
    return InputError("bad_attr", f"{problem}; correct the layer in the prototxt")


def misshapen(problem: str) -> InputError:
    return InputError("bad_shape", f"{problem}; check the input shapes and the layer in the prototxt")


def axis_of(x: Value, axis: int) -> int:
    if not -x.rank <= axis < x.rank:
        raise misshapen(f"its bottom {list(x.dims)} has no axis {axis}")
    return axis % x.rank


def sizes_of(x: Value, start: int, end: int | None = None) -> list[int]:
    """Sizes that the mapping cannot do without."""
    return [x.dim(axis) for axis in range(x.rank)[start:end]]


def check_images(x: Value) -> None:
    if x.rank != 4:
        raise misshapen(f"its bottom {list(x.dims)} is no batch of images, which has four axes")


def check_made_size(shape: Sequence[int]) -> None:
    """For a constant that a few numbers in the prototxt would have us allocate."""
    if math.prod(shape) > MAX_MADE_SIZE:
        problem = f"it needs a table of {list(shape)}, over {MAX_MADE_SIZE} numbers; use smaller shapes"
        raise InputError("tensor_too_large", problem)


def same_shape(first: Dims, second: Dims) -> bool:
    """As far as the dynamic dimensions let us tell."""
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in zip(first, second, strict=True))


def along(g: GraphBuilder, operand: Any, x: Value, axis: int) -> Value:
    """A Value or an array, shaped to broadcast over `x` from `axis` on."""
    value = operand if isinstance(operand, Value) else g.constant(operand)
    missing = x.rank - axis - value.rank
    return g.Unsqueeze(value, list(range(-missing, 0))) if missing and value.rank else value
