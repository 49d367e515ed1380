"""In a source's own process: turn its entry into the one form that the build reads back.

That is a map of TVM's objects. It has the inputs' `names` and TE `placeholders`, and then either TE's `results`,
or `calls` of TIR functions and the numbers of the `outputs`. Values are numbered: the inputs, the constants, and then
each call's outputs. A call has its function's `name` and `module`, the same `unscheduled`, and its `operands`.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, s_tir, te, tirx
from tvm_ffi import structural_equal, structural_walk

from ops.dsl.refusals import Refusal
from ops.library.stock import ENTRY
from workers.tvm_code import huawei
from workers.tvm_code.relax_calls import relax_calls

Listing = dict[str, Any]
# Huawei's operator functions have these, and take shapes in place of tensors.
OPERATOR_PARAMETERS = {"kernel_name", "need_build"}


class Schedules:
    """Remembers what each `s_tir.Schedule` started from, which is the computation that it must keep."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, Any]] = []
        start = s_tir.Schedule.__init__

        def remembering(schedule: Any, *arguments: Any, **keywords: Any) -> None:
            start(schedule, *arguments, **keywords)
            self._made.append((schedule, dict(schedule.mod.functions_items())))

        s_tir.Schedule.__init__ = remembering

    def unscheduled(self, function: Any) -> Any:
        for schedule, originals in reversed(self._made):
            for name, original in originals.items():
                if _is_same(schedule.mod[name.name_hint], function) and _has_same_buffers(original, function):
                    function = original
        return function


def _is_same(first: Any, second: Any) -> bool:
    return isinstance(first, tirx.PrimFunc) and structural_equal(*([x.params, x.body] for x in (first, second)), True)


def _has_same_buffers(first: Any, second: Any) -> bool:
    return bool(structural_equal(*([each.ty for each in x.params] for x in (first, second)), map_free_vars=True))


def listing_of(
    name: str,
    entry: Any,
    inputs: Sequence[te.Tensor | None],
    attrs: Mapping[str, Any],
    schedules: Schedules,
    is_huawei: bool,
) -> tuple[Listing, list[np.ndarray]]:
    """With its constants."""
    present, names = [each for each in inputs if each is not None], list[str]()
    if not isinstance(entry, tvm.runtime.Object | tvm.IRModule) and callable(entry):
        signature = inspect.signature(entry)
        if is_huawei and (not inputs or OPERATOR_PARAMETERS & signature.parameters.keys()):
            return _of_build_call(huawei.run_operator(entry, attrs, present)), []
        names = _input_names(name, signature, inputs, attrs)
        entry, attrs = entry(*inputs, **attrs), {}
    results = list(entry) if isinstance(entry, list | tuple | tvm.ir.Array) else [entry]
    if results and all(isinstance(each, te.Tensor) for each in results):
        return {"names": names, "placeholders": present, "results": results}, []
    module = entry.mod if isinstance(entry, s_tir.Schedule) else entry
    if isinstance(module, tirx.PrimFunc | relax.Function):
        module = tvm.IRModule({ENTRY: module.with_attr("global_symbol", ENTRY)})
    if not isinstance(module, tvm.IRModule):
        wanted = "tensors, an s_tir.Schedule, a PrimFunc or an IRModule"
        raise Refusal(f"{name} gives {'nothing' if entry is None else f'a {type(entry).__name__}'}; return {wanted}")
    main = _main_of(name, module)
    if any(not isinstance(size, tirx.IntImm) for each in present for size in each.shape):
        raise Refusal(f"{name} has loops of its own, so it needs fixed sizes; fix them", code="dynamic_size")
    if isinstance(module[main], relax.Function):
        listing, constants = relax_calls(name, module, main, present, attrs)
    else:
        listing, constants = _one_call(name, module, main, present, attrs, schedules), []
    for call in listing["calls"]:
        call.setdefault("unscheduled", schedules.unscheduled(call["module"][ENTRY]))
    return listing | ({"names": names} if names else {}), constants


def _input_names(
    name: str, signature: inspect.Signature, inputs: Sequence[te.Tensor | None], attrs: Mapping[str, Any]
) -> list[str]:
    try:
        bound = signature.bind(*inputs, **attrs).arguments
    except TypeError as error:
        given = f"{len(inputs)} input{'s' * (len(inputs) != 1)} and the attrs ({', '.join(attrs)})"
        fix = 'give it what it takes, or name another function in "entry"'
        raise Refusal(f"{name}{signature} cannot take {given}: {error}; {fix}", code="wrong_arity") from None
    names = list[str]()
    for key, value in bound.items():
        names += [f"{key}{number}" for number in range(len(value))] if isinstance(value, tuple) else [key]
    return [each for each, tensor in zip(names, inputs, strict=False) if tensor is not None]


def _of_build_call(tensors: Sequence[te.Tensor]) -> Listing:
    placeholders = [each for each in tensors if isinstance(each.op, te.PlaceholderOp)]
    results = [each for each in tensors if not isinstance(each.op, te.PlaceholderOp)]
    return {"names": [each.op.name for each in placeholders], "placeholders": placeholders, "results": results}


def _main_of(name: str, module: Any) -> str:
    functions = {key.name_hint: each for key, each in module.functions_items()}
    public = [key for key, each in functions.items() if "global_symbol" in each.attrs]
    graphs = [key for key, each in functions.items() if isinstance(each, relax.Function)]
    for candidates in (
        [ENTRY] * (ENTRY in functions),
        [x for x in graphs if x in public],
        graphs,
        public,
        [*functions],
    ):
        if len(candidates) == 1:
            return str(candidates[0])
    raise Refusal(f'{name} has the functions ({", ".join(functions)}); call the one to build "{ENTRY}"')


def _one_call(
    name: str, module: Any, main: str, inputs: Sequence[te.Tensor], attrs: Mapping[str, Any], schedules: Schedules
) -> Listing:
    function = module[main]
    plain = _specialized(name, schedules.unscheduled(function), inputs, attrs)
    function = _specialized(name, function, inputs, attrs)
    count = len(inputs) or _leading_inputs(function)
    if count >= len(function.params):
        raise Refusal(f"{name} has {len(function.params)} buffers, so none is left for an output", code="wrong_arity")
    helpers = {key: each for key, each in module.functions_items() if key.name_hint not in (main, ENTRY)}
    own = tvm.IRModule({ENTRY: function, **_called(function, helpers)})
    call = {"name": name, "module": own, "unscheduled": plain, "operands": list(range(count))}
    names = [each.name for each in function.params[:count]]
    placeholders = [te.placeholder(each.shape, each.dtype) for each in function.params[:count]]
    outputs = list(range(count, len(function.params)))
    return {"names": names, "placeholders": placeholders, "calls": [call], "outputs": outputs}


def _called(function: Any, helpers: Mapping[Any, Any]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}

    def note(call: Any) -> None:
        if call.op in helpers and call.op not in found:
            found[call.op] = helpers[call.op]
            structural_walk(found[call.op].body, (tvm.ir.Call, note))

    structural_walk(function.body, (tvm.ir.Call, note))
    return found


def _leading_inputs(function: Any) -> int:
    """Where the request lists no inputs, they are the buffers before the first that it writes."""
    written = set[Any]()
    structural_walk(function.body, (tirx.BufferStore, lambda store: written.add(store.buffer)))
    return next((n for n, each in enumerate(function.params) if each in written), len(function.params) - 1)


def _specialized(name: str, function: Any, inputs: Sequence[te.Tensor], attrs: Mapping[str, Any]) -> Any:
    """With the attrs for its scalars, and the inputs' sizes for its symbols."""
    scalars = {each.name: each for each in function.params if not isinstance(each.ty, tirx.BufferType)}
    buffers = [each for each in function.params if isinstance(each.ty, tirx.BufferType)]
    for key in attrs.keys() - scalars.keys():
        raise Refusal(f'{name} has no scalar parameter "{key}"; leave that attr out', code="bad_attr")
    values = {scalars[key]: tirx.const(value, str(scalars[key].ty.dtype)) for key, value in attrs.items()}
    for buffer, given in zip(buffers, inputs, strict=False):
        if len(buffer.shape) == given.ndim and any(isinstance(size, tirx.Var) for size in buffer.shape):
            pairs = zip(buffer.shape, given.shape, strict=True)
            shape = [
                tirx.const(int(size), str(own.ty.dtype)) if isinstance(own, tirx.Var) else own for own, size in pairs
            ]
            values[buffer] = tirx.decl_buffer(shape, buffer.dtype, buffer.name)
    function = function.specialize(values) if values else function
    for each in function.params:
        if not isinstance(each.ty, tirx.BufferType):
            raise Refusal(f'the parameter "{each.name}" of {name} is no buffer; give it in "attrs"', code="bad_attr")
        if any(not isinstance(size, tirx.IntImm) for size in each.shape):
            raise Refusal(f'no input gives the shape of "{each.name}" in {name}; list the inputs', code="bad_shape")
    return function
