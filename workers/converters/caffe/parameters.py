"""How a layer's mapping is declared. Its annotations are the schema of its parameters, as the prototxt has none."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, validate_call

from opforge.errors import InputError
from opforge.plugin import Function
from ops.library.onnx import unsupported
from workers.graph.builder import GraphBuilder, Value
from workers.registry import registry

Item = TypeVar("Item")
Repeated = Annotated[Sequence[Item], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]

AxisCount = Annotated[int, Field(ge=-1)]
CONFIG = ConfigDict(arbitrary_types_allowed=True, defer_build=True)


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
