"""Apply a definition to tensors, and choose the kernel that runs the call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te

from opforge.dtypes import DType
from opforge.errors import InputError, invalid
from opforge.graph import Call, Tensor
from opforge.plugin import Definition
from opforge.specs import Limits
from ops.ir.dimensions import Dim, is_static, most
from ops.ir.size_scope import size_scope
from ops.ir.sizes import SizeTensor
from ops.library.computes import compute, constant, dtype_of, number, placeholder, shape_of
from ops.paging import spilled


@dataclass(frozen=True, eq=False, kw_only=True)
class Widened(Tensor):
    """A float32 constant that a device may store as the float16 or bfloat16 `source`, which has the same values."""

    source: Tensor

    @classmethod
    def of(cls, source: Tensor) -> "Widened":
        value = spilled(np.asarray(source.value, "float32"))
        return cls(source.name, source.shape, DType("float32"), value, source=source)


class StageDefinition(Definition):
    """Its compute takes stages and gives one, in place of TE tensors."""


def as_te(tensor: Tensor) -> te.Tensor:
    if isinstance(tensor, SizeTensor):
        return compute(tensor.shape, lambda _: number(0, tensor.dtype), sizes=tensor)
    return placeholder(tensor.shape, tensor.dtype) if tensor.value is None else constant(tensor.value)


def run_compute(compute: Callable[..., Any], inputs: Sequence[Any], attrs: Mapping[str, Any]) -> list[te.Tensor]:
    result = compute(*inputs, **attrs)
    return [result] if isinstance(result, te.Tensor) else list(result)


def make_call(
    name: str, definition: Definition, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any], names: Sequence[str]
) -> Call:
    """A call whose outputs take these names, and the shapes and dtypes that the definition computes."""
    return call_with_requirements(name, definition, inputs, attrs, names)[0]


def call_with_requirements(
    name: str, definition: Definition, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any], names: Sequence[str]
) -> tuple[Call, dict[Dim, int]]:
    """With what must hold of its symbolic sizes before it runs, and the error code of each."""
    with size_scope() as scope:
        results = run_compute(definition.compute, [tensor and as_te(tensor) for tensor in inputs], attrs)
        outputs = tuple(Tensor(out, shape_of(each), dtype_of(each)) for out, each in zip(names, results, strict=False))
    if any(names[len(results) :]):
        raise InputError("unsupported_ops", f"only its first {len(results)} of {len(names)} outputs can be built")
    return Call(name, definition, tuple(inputs), attrs, outputs), scope.requirements


def make_bfloat16_call(
    name: str, definition: Definition, inputs: Sequence[Tensor], attrs: Mapping[str, Any], names: Sequence[str]
) -> Call:
    """No compute sees bfloat16. Lowering makes this a float32 call between casts."""
    wide = [Tensor(x.name, x.shape, "float32") if x.value is None else Widened.of(x) for x in inputs]
    results = make_call(name, definition, wide, attrs, names).outputs
    outputs = tuple(Tensor(y.name, y.shape, "bfloat16") if y.dtype == "float32" else y for y in results)
    return Call(name, definition, tuple(inputs), attrs, outputs)


def check_size(tensor: Tensor, field: str, limits: Limits) -> None:
    if (size := most(tensor.nbytes)) > limits.max_tensor_bytes:
        limit, is_fixed = limits.max_tensor_bytes, is_static(*tensor.shape)
        taken = f"{tensor.dtype}{list(map(most, tensor.shape))}{'' if is_fixed else ', at its largest,'} takes {size}"
        advice = "use a smaller shape" if is_fixed else 'lower a "max" in "dims" or "max_dynamic_size"'
        problem = f"{taken} bytes, and the limit is {limit}; {advice}, or raise OPFORGE_MAX_TENSOR_BYTES"
        raise invalid("tensor_too_large", field, problem, limit=limit)
