"""Apply a definition to tensors, and choose the kernel that runs the call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te

from opforge.errors import InputError
from opforge.graph import Call, Tensor
from opforge.manifest import Candidate, KernelChoice
from opforge.plugin import Declined, Definition, Kernel, Registry, Target
from opforge.specs import Limits
from ops.expr import constant, dtype_of, placeholder, shape_of

ONLY_REFERENCE = "the request asks for the reference kernels"


@dataclass(frozen=True, eq=False, kw_only=True)
class Widened(Tensor):
    """A float32 constant that a device may store as the float16 `source`, which has the same values."""

    source: Tensor

    @classmethod
    def of(cls, source: Tensor) -> "Widened":
        return cls(source.name, source.shape, "float32", np.asarray(source.value, "float32"), source=source)


def as_te(tensor: Tensor) -> te.Tensor:
    return placeholder(tensor.shape, tensor.dtype) if tensor.value is None else constant(tensor.value)


def run_compute(compute: Callable[..., Any], inputs: Sequence[Any], attrs: Mapping[str, Any]) -> list[te.Tensor]:
    result = compute(*inputs, **attrs)
    return [result] if isinstance(result, te.Tensor) else list(result)


def make_call(
    name: str, definition: Definition, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any], names: Sequence[str]
) -> Call:
    """A call whose outputs take these names, and the shapes and dtypes that the definition computes."""
    results = run_compute(definition.compute, [tensor and as_te(tensor) for tensor in inputs], attrs)
    if any(names[len(results) :]):
        raise InputError("unsupported_ops", f"only its first {len(results)} of {len(names)} outputs can be built")
    outputs = tuple(Tensor(out, shape_of(each), dtype_of(each)) for out, each in zip(names, results, strict=False))
    return Call(name, definition, tuple(inputs), attrs, outputs)


def check_size(tensor: Tensor, field: str, limits: Limits) -> None:
    if tensor.nbytes > limits.max_tensor_bytes:
        raise InputError(
            "tensor_too_large",
            f"{field}: {tensor.dtype}{list(tensor.shape)} takes {tensor.nbytes} bytes, and the limit is "
            f"{limits.max_tensor_bytes}; use a smaller shape, or raise OPFORGE_MAX_TENSOR_BYTES",
            {"field": field, "limit": limits.max_tensor_bytes},
        )


def choose_kernel(registry: Registry, call: Call, target: Target, plain_only: bool) -> tuple[Kernel, KernelChoice]:
    candidates = candidates_for(registry, call, target, plain_only)
    if choice := best_of(call, candidates):
        return registry.kernels[choice.kernel], choice
    reasons = "; ".join(f"{each.kernel}: {each.declined}" for each in candidates)
    raise InputError("unsupported_ops", f'no kernel runs "{call.name}" on {target.name} ({reasons})')


def candidates_for(registry: Registry, call: Call, target: Target, plain_only: bool) -> list[Candidate]:
    candidates = []
    for kernel in registry.kernels_for(call.definition, target.device):
        forced_out = plain_only and not kernel.plain
        verdict = Declined(ONLY_REFERENCE) if forced_out else kernel.score(call, target)
        if isinstance(verdict, Declined):
            candidates.append(Candidate(kernel=kernel.name, declined=verdict.reason))
        else:
            candidates.append(Candidate(kernel=kernel.name, score=verdict))
    return candidates


def best_of(call: Call, candidates: list[Candidate]) -> KernelChoice | None:
    scores = {each.kernel: each.score for each in candidates if each.score is not None}
    if not scores:
        return None
    best = min(scores, key=lambda name: (-scores[name], name))
    others = [each for each in candidates if each.kernel != best]
    return KernelChoice(node=call.name, op=call.definition.name, kernel=best, score=scores[best], others=others)
