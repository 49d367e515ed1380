"""What a name means where the source does not define it: a built-in function, or a registered op."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opforge.plugin import Registry
from ops.dsl.builder import Builder
from ops.dsl.functions import creation, maths, pieces, products, python, reductions, shapes  # noqa: F401
from ops.dsl.functions.onnx_ops import call_onnx
from ops.dsl.functions.registered import call_definition
from ops.dsl.functions.table import BUILTINS
from ops.dsl.operands import as_array, broadcast_axes
from ops.dsl.refusals import Refusal, suggestion
from ops.dsl.traced import in_order, position
from ops.dsl.values import Array, Builtin, Namespace
from ops.opsets import standard_onnx_ops

MODULES = {"np", "numpy", "math", "torch", "te", "tvm", "topi", "tf", "jnp", "F"}
STEPS_A_CALL = 200


def op_names(registry: Registry) -> set[str]:
    own = (each for each in registry.definitions.values() if each.reference is not None)
    return {name for each in own for name in (each.name, *each.aliases)} | standard_onnx_ops()


def registered(registry: Registry, name: str) -> Builtin | Namespace | None:
    """An op, or the part of ops' names before a dot."""
    if name in standard_onnx_ops():
        return Builtin(name, partial(_call, registry.is_elementwise(name), partial(call_onnx, name)))
    if registry.knows(name) and (definition := registry.definition(name)).reference is not None:
        call = partial(_call, definition.elementwise, lambda b, *given: call_definition(b, definition, *given))
        return Builtin(name, call)
    members = {each.removeprefix(f"{name}.") for each in op_names(registry) if each.startswith(f"{name}.")}

    def member(last: str) -> Any:
        if found := registered(registry, f"{name}.{last}"):
            return found
        fix = suggestion(last, members, "see GET /ops for those that there are")
        raise Refusal(f'there is no op "{name}.{last[:100]}"; {fix}', code="unknown_op")

    return Namespace(name, member) if members else None


def named(registry: Registry, name: str, own_names: Callable[[], set[str]]) -> Any:
    if name in BUILTINS:
        return BUILTINS[name]
    if found := registered(registry, name):
        return found
    if name in MODULES:
        raise Refusal(f'there are no modules here; leave out "{name}.", as exp, where, pi and the rest are built in')
    known = own_names() | BUILTINS.keys() | {each.partition(".")[0] for each in op_names(registry)}
    fix = suggestion(name, known, "define it first, or use a function from docs/custom-ops.md")
    raise Refusal(f'"{name[:100]}" is not defined; {fix}')


def _call(is_elementwise: bool, call: Callable[..., Any], b: Builder, /, *values: Any, **attrs: Any) -> Any:
    """An elementwise op can be called on one element, inside a compute."""
    b.spend(STEPS_A_CALL)
    arrays = [value for value in values if isinstance(value, Array)]
    if not is_elementwise or all(array.is_whole for array in arrays):
        return call(b, values, attrs)
    # The op runs once, over all the indices that its operands vary with.
    own = broadcast_axes(arrays)
    axes = (*in_order(frozenset().union(*(array.body.axes - set(array.axes) for array in arrays))), *own)
    wholes = [Array(axes, as_array(b, each).broadcast_at(own)) if isinstance(each, Array) else each for each in values]
    return b.view(own, call(b, wholes, attrs).at([position(axis) for axis in axes]))
