"""A Relax function as calls of the TIR functions that TVM's own passes make of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.relax.backend.cpu_generic.pipeline import legalize_passes, library_dispatch_passes

from ops.dsl.refusals import Refusal
from ops.library.stock import ENTRY

OPAQUE = 8


def relax_calls(
    name: str, module: Any, main: str, inputs: Sequence[te.Tensor], attrs: Mapping[str, Any]
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """A listing, as `entries` describes it, and its constants."""
    for key in attrs:
        raise Refusal(f'a Relax function takes no attrs; leave "{key}" out', code="bad_attr")
    module = _legalized(module, main, inputs)
    function, constants = module[main], list[np.ndarray]()
    bindings = [binding for block in function.body.blocks for binding in block.bindings]
    # By variable: the number of a value, or a list of such for a tuple. The constants' count is known only at the end.
    values: dict[Any, Any] = {each: ("input", number) for number, each in enumerate(function.params)}
    calls, made = list[dict[str, Any]](), 0

    def value_of(node: Any) -> Any:
        nonlocal made
        kind = type(node).__name__
        if isinstance(node, tvm.ir.Var):
            return values[node]
        if kind == "Tuple":
            return list(map(value_of, node.fields))
        if kind == "TupleGetItem":
            return value_of(node.tuple_value)[node.index]
        if kind == "GenericConst" and hasattr(node.value, "numpy"):
            constants.append(node.value.numpy())
            return "constant", len(constants) - 1
        called = getattr(getattr(node, "op", None), "name", kind)
        if called != "relax.call_tir" or len(node.args) != 2:
            raise Refusal(f"{name} uses {called}, which needs TVM's virtual machine", code="unsupported_ops")
        callee, operands = module[node.args[0]], value_of(node.args[1])
        if not all(_is_static(each) for each in callee.params):
            raise Refusal(f"{node.args[0].name_hint} has a size that only a run knows", code="dynamic_size")
        calls.append({"name": node.args[0].name_hint, "module": tvm.IRModule({ENTRY: callee}), "operands": operands})
        results = [("result", made + number) for number in range(len(callee.params) - len(operands))]
        made += len(results)
        return results if isinstance(node.ty, tvm.ir.TupleType) else results[0]

    for binding in bindings:
        values[binding.var] = value_of(binding.value)
    outputs = _flat(value_of(function.body.body))
    firsts = {"input": 0, "constant": len(function.params), "result": len(function.params) + len(constants)}
    for call in calls:
        call["operands"] = [firsts[kind] + number for kind, number in call["operands"]]
    listing = {
        "names": [each.name for each in function.params],
        "placeholders": [te.placeholder(list(x.ty.shape.values), str(x.ty.dtype)) for x in function.params],
        "calls": calls,
        "outputs": [firsts[kind] + number for kind, number in outputs],
    }
    return listing, constants


def _flat(value: Any) -> list[tuple[str, int]]:
    return [leaf for each in value for leaf in _flat(each)] if isinstance(value, list) else [value]


def _is_static(buffer: Any) -> bool:
    return isinstance(buffer.ty, tirx.BufferType) and all(isinstance(size, tirx.IntImm) for size in buffer.shape)


def _legalized(module: Any, main: str, inputs: Sequence[te.Tensor]) -> Any:
    sizes = dict[Any, int]()
    for number, parameter in enumerate(module[main].params):
        if not isinstance(parameter.ty, relax.TensorType) or parameter.ty.shape is None:
            raise Refusal(f'the parameter "{parameter.name}" must be a tensor with a shape')
        given = inputs[number].shape if number < len(inputs) else ()
        sizes |= {
            own: int(n) for own, n in zip(parameter.ty.shape.values, given, strict=False) if isinstance(own, tirx.Var)
        }
    for name, function in module.functions_items():
        # So that no other op is fused into its loops.
        if isinstance(function, tirx.PrimFunc):
            module[name] = function.with_attr("op_pattern", OPAQUE)
    passes = [relax.transform.BindSymbolicVars(sizes, main)] * bool(sizes)
    passes += [relax.transform.InlinePrivateFunctions(), relax.transform.DecomposeOpsForInference()]
    passes += [relax.transform.CanonicalizeBindings()]
    with tvm.target.Target("llvm") as cpu:
        return tvm.transform.Sequential([*passes, *library_dispatch_passes(cpu), *legalize_passes(cpu)])(module)
