"""Bring a request to its one canonical form, so that equal requests have equal keys, and check it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx.defs

from opforge.dtypes import DType
from opforge.errors import InputError, invalid
from opforge.graph import Graph, Tensor
from opforge.plugin import DTYPES, Registry
from opforge.specs import (
    DEFAULT_DYNAMIC_SIZE,
    MAX_RANK,
    MIN_PRECISION_OPSET,
    NATIVE_KEYS,
    PRECISIONS,
    BuildOptions,
    ConvertOptions,
    DimRange,
    Limits,
    ModelInput,
    OpInput,
    OpSpec,
    Preprocess,
    Verify,
    is_library,
)
from ops.dimension_ranges import canonical_dims, dimensions_of, names_in, require_used, with_fixed_sizes, without_max
from ops.dsl.attrs import NON_FINITE, as_json
from ops.dsl.source import parse
from ops.dsl.traced import TracedFunction
from ops.dsl.tracing import trace
from ops.formats import formats_named_by, model_stem
from ops.ir.sizes import Dimension
from ops.library.calls import check_size, make_bfloat16_call, make_call
from ops.library.signatures import check_arity, complete_attrs, input_names
from ops.names import checked_name, default_name
from ops.opsets import DEFAULT_OPSET, first_opset_with, standard_onnx_ops
from ops.target_names import canonical_target
from ops.tvm_code.source import parse_tvm


def canonical_op_spec(spec: OpSpec, registry: Registry, host: str) -> OpSpec:
    """Cheap enough for every cache hit. `op_graph` does the checks that need the op's compute."""
    _check_opset(spec.opset, "opset")
    if spec.source is not None and spec.language:
        own = _tvm_fields(spec, spec.source)
    elif "inputs" not in spec.model_fields_set:
        raise invalid("bad_request", "inputs", 'is missing; give a list such as [{"shape": [1, 3]}]')
    elif spec.source is not None:
        own = _custom_fields(spec, spec.source)
    else:
        own = _onnx_fields(spec.op, spec.opset) if is_built_as_onnx(spec.op, registry) else _own_fields(spec, registry)
    inputs = [entry and _canonical_input(entry, f"inputs[{position}]") for position, entry in enumerate(spec.inputs)]
    shared = _canonical_options(spec, registry, host, default_name(own["op"], "op"))
    names, dims = names_in(entry.shape for entry in inputs if entry), shared["dims"] or {}
    require_used(dims, names, "dims")
    if missing := [name for name in names if name not in dims]:
        raise without_max(missing, dims)
    inputs = [
        entry and entry.model_copy(update={"shape": with_fixed_sizes(entry.shape or (), dims)}) for entry in inputs
    ]
    shared["dims"] = {name: each for name, each in dims.items() if isinstance(each, DimRange)} or None
    return spec.model_copy(update=shared | own | {"inputs": inputs})


def spec_dimensions(spec: OpSpec) -> list[Dimension]:
    return dimensions_of(names_in(entry.shape for entry in spec.inputs if entry), spec.dims)


def is_built_as_onnx(op: str, registry: Registry) -> bool:
    """As a model of one node. Any standard op may be asked for, since any folds when its inputs are constants."""
    if registry.knows(op):
        return registry.definition(op).reference is None
    return op in standard_onnx_ops()


def _onnx_fields(op: str, opset: int | None) -> dict[str, Any]:
    return {"op": op, "opset": opset or first_opset_with(op.removeprefix("onnx."))}


def _custom_fields(spec: OpSpec, text: str) -> dict[str, Any]:
    """Its `op` is the function's name. It has an opset if it calls ONNX ops."""
    source = parse(text)
    function = source.op
    if spec.op not in ("", function.name):
        raise invalid("bad_request", "op", 'a source\'s op is its last function; give "op" or "source", not both')
    if spec.outputs is not None:
        raise invalid("bad_request", "outputs", f"what {function.name} returns decides this; leave this key out")
    for position, entry in enumerate(spec.inputs):
        if entry is None and not "".join(function.inputs[position : position + 1]).endswith("?"):
            raise invalid("bad_request", f"inputs[{position}]", "is not optional; give a shape or a value here")
    function.input_names(len(spec.inputs))
    attrs = {name: as_json(value) for name, value in function.complete(spec.attrs).items()}
    opset = (spec.opset or DEFAULT_OPSET) if source.uses_onnx else None
    return {"op": function.name, "source": source.text, "attrs": attrs, "opset": opset}


def _tvm_fields(spec: OpSpec, text: str) -> dict[str, Any]:
    """From its syntax alone. Its `op` is its entry's name."""
    source = parse_tvm(text, entry=spec.entry)
    if spec.op not in ("", source.op.name):
        raise invalid("bad_request", "op", 'name what to build in "entry"; give "op" or "source", not both')
    for key in (key for key in ("outputs", "opset") if getattr(spec, key) is not None):
        raise invalid("bad_request", key, "means nothing for TVM code; leave this key out")
    attrs = {name: as_json(value) for name, value in sorted(source.op.complete(spec.attrs).items())}
    return {"op": source.op.name, "entry": source.op.name, "source": source.text, "attrs": attrs}


def _own_fields(spec: OpSpec, registry: Registry) -> dict[str, Any]:
    definition = registry.definition(spec.op)
    if spec.opset is not None and not spec.op.startswith("onnx."):
        raise invalid("bad_opset", "opset", f"{definition.name} is no ONNX op; leave the opset out")
    if spec.outputs not in (None, 1):
        raise invalid("bad_request", "outputs", f"{definition.name} has one output; leave this key out")
    if None in spec.inputs:
        problem = f"only ONNX ops take null; give {definition.name} a shape or a value here"
        raise invalid("bad_request", f"inputs[{spec.inputs.index(None)}]", problem)
    check_arity(definition, len(spec.inputs))
    return {"op": definition.name, "attrs": complete_attrs(definition, spec.attrs), "opset": None, "outputs": None}


def canonical_convert_options(
    options: ConvertOptions, file_names: list[str], registry: Registry, host: str
) -> ConvertOptions:
    if options.format is not None and options.format not in registry.formats:
        problem = f'there is no format "{options.format[:100]}"; use one of {", ".join(registry.formats)}'
        raise invalid("unsupported_format", "options.format", problem)
    for side, names in (("inputs", [entry.name for entry in options.inputs]), ("outputs", options.outputs)):
        if len(set(names)) < len(names):
            raise invalid("bad_request", f"options.{side}", "a tensor is named twice; name each once")
    _check_opset(options.opset, "options.opset")
    inputs = [_canonical_port(entry, f"options.inputs[{position}]") for position, entry in enumerate(options.inputs)]
    casts = options.output_dtype
    if isinstance(casts, dict):
        casts = {name: _dtype(dtype, "options.output_dtype") for name, dtype in sorted(casts.items())} or None
    elif casts is not None:
        casts = _dtype(casts, "options.output_dtype")
    named = [registry.formats[options.format]] if options.format else formats_named_by(file_names, registry)
    # Otherwise the build tells the format, as it can look into the files.
    has_zip = any(name.lower().endswith(".zip") for name in file_names)
    kind = named[0] if len(named) == 1 and (options.format or not has_zip) else None
    shared = _canonical_options(options, registry, host, default_name(model_stem(file_names, kind), "model"))
    # A key that means nothing for this output must not make a cache miss.
    if not is_library(options.to):
        for key in (key for key in NATIVE_KEYS if getattr(options, key)):
            raise invalid(
                "bad_request", f"options.{key}", 'only a native build has kernels and passes; use "to": "native"'
            )
        if isinstance(options.state, list) and options.to != "check":
            problem = (
                'an export keeps these ports, for its runtime to feed back; leave this key out, or use "to": "native"'
            )
            raise invalid("bad_request", "options.state", problem)
        shared |= {"target": "host", "kernels": "tuned", "fallback": True}
    opset = (options.opset or DEFAULT_OPSET) if options.to in ("onnx", "check") else None
    own = {"format": kind and kind.name, "inputs": inputs, "output_dtype": casts, "opset": opset}
    if not is_library(options.to):
        own["max_dynamic_size"] = None
        own["weights"] = options.weights if options.to == "onnx" else "auto"
    return options.model_copy(update=shared | own | _precision_fields(options, opset))


def _precision_fields(options: ConvertOptions, opset: int | None) -> dict[str, Any]:
    if options.precision not in (None, *PRECISIONS):
        problem = f'"{str(options.precision)[:100]}" is not supported; use {", ".join(PRECISIONS)}'
        raise invalid("unsupported_precision", "options.precision", f"{problem}, or leave it out for the model's own")
    if options.to == "check":
        return {"precision": None, "accuracy": None}
    if options.precision and opset and opset < MIN_PRECISION_OPSET:
        problem = f"{options.precision} needs opset {MIN_PRECISION_OPSET}; use that or a newer one"
        raise invalid("bad_opset", "options.opset", problem)
    return {}


def _check_opset(opset: int | None, field: str) -> None:
    if opset is not None and opset > onnx.defs.onnx_opset_version():
        raise invalid("bad_opset", field, f"the newest is {onnx.defs.onnx_opset_version()}; use that or an older one")


def _canonical_port(entry: ModelInput, field: str) -> ModelInput:
    steps = entry.preprocess
    if steps is not None and steps.dtype is not None:
        steps = steps.model_copy(update={"dtype": _dtype(steps.dtype, f"{field}.preprocess.dtype")})
    dtype = None if entry.dtype is None else _dtype(entry.dtype, f"{field}.dtype")
    port = entry.model_copy(update={"dtype": dtype, "preprocess": None if steps == Preprocess() else steps})
    return port if port.value is None else _canonical_value(port, field)


def _canonical_value(entry: ModelInput, field: str) -> ModelInput:
    """Only the build knows the input's dtype, so whole numbers stay exact here."""
    if entry.preprocess:
        raise invalid("bad_request", field, 'an input with a "value" is a constant; leave out "preprocess"')
    array = constant_array(entry.value, entry.dtype or "float64", f"{field}.value", is_default=not entry.dtype)
    _check_nesting(array, entry.shape, f"{field}.value")
    exact, array = np.array(entry.value, dtype=object), array.astype("float64")
    return entry.model_copy(update={"value": np.where(np.isfinite(array), exact, array.astype(str)).tolist()})


def _canonical_options(options: BuildOptions, registry: Registry, host: str, name: str) -> dict[str, Any]:
    target = canonical_target(options.target, registry, host)
    accelerator = registry.accelerator(registry.target(target))
    if accelerator and (options.tune or options.profile):
        key = "tune" if options.tune else "profile"
        problem = f"single kernels cannot be timed on {accelerator.name}; leave this key out, or use a CPU target"
        raise invalid("bad_request", key, problem)
    if options.tune and options.kernels == "reference":
        raise invalid("bad_request", "tune", 'the reference kernels have one schedule; leave out "tune" or "kernels"')
    if options.to == "tvm" and registry.target(target).system == "wasi":
        problem = f'tvm_ffi loads shared libraries, and {target} has none; use "to": "native", or another target'
        raise invalid("unsupported_target", "target", problem)
    dims, device = canonical_dims(options), registry.target(target).device if is_library(options.to) else "cpu"
    if device != "cpu" and (ranged := [name for name, each in (dims or {}).items() if isinstance(each, DimRange)]):
        problem = (
            f'{target} builds only static shapes, and "{ranged[0]}" is dynamic; give it one size, or use a CPU target'
        )
        raise invalid("unsupported_target", "dims", problem)
    return {
        "dims": dims,
        "max_dynamic_size": None if options.max_dynamic_size == DEFAULT_DYNAMIC_SIZE else options.max_dynamic_size,
        "target": target,
        "fallback": options.fallback or not accelerator,
        "tune": float(options.tune),
        "name": name if options.name is None else checked_name(options.name),
        "verify": Verify() if options.verify is True else options.verify,
    }


def _dtype(name: str, field: str) -> str:
    # NumPy's other names, such as "half" and "double".
    resolved = name if name in DTYPES else np.dtype(np.sctypeDict[name]).name if name in np.sctypeDict else None
    if resolved not in DTYPES:
        raise invalid("bad_dtype", field, f'there is no dtype "{name[:100]}" here; use one of {", ".join(DTYPES)}')
    return resolved


def _canonical_input(entry: OpInput, field: str) -> OpInput:
    dtype = _dtype(entry.dtype, f"{field}.dtype")
    if entry.value is None:
        if entry.shape is None:
            raise invalid("bad_shape", f"{field}.shape", 'is missing; give a list such as [1, 3], or a "value"')
        return entry if dtype == entry.dtype else entry.model_copy(update={"dtype": dtype})
    array = constant_array(entry.value, dtype, f"{field}.value")
    _check_nesting(array, entry.shape, f"{field}.value")
    array = array.astype("float32") if dtype == "bfloat16" else array
    value = np.where(np.isfinite(array), array.astype(object), array.astype(str)) if DType(dtype).is_float else array
    return OpInput(shape=list(array.shape) if entry.shape is None else entry.shape, dtype=dtype, value=value.tolist())


def _check_nesting(array: np.ndarray, shape: Sequence[int | str | None] | None, field: str) -> None:
    # Nested lists cannot show the sizes that follow a 0.
    if shape is None or (not array.size and 0 in shape and None not in shape):
        return
    if names_in([shape]):
        raise invalid("bad_value", field, "is a constant, so its shape can name no dimension; leave the shape out")
    if len(shape) != array.ndim or any(size not in (None, own) for size, own in zip(shape, array.shape, strict=True)):
        shapes = f"{list(array.shape)}, not {json.dumps(shape)}"
        raise invalid("bad_value", field, f"has the shape {shapes}; nest the lists to match, or leave the shape out")


def constant_array(value: Any, dtype: str, field: str, is_default: bool = False) -> np.ndarray:
    """The numbers of a `value`. An error does not name a dtype that `is_default`."""
    is_float = DType(dtype).is_float
    try:
        items = np.array(value, dtype=object)
        if items.ndim > MAX_RANK or not all(
            isinstance(n, int | float) or (is_float and n in NON_FINITE) for n in items.flat
        ):
            raise ValueError
        with np.errstate(over="raise"):
            array = items.astype("float64").astype(dtype) if is_float else items.astype(dtype)
        # ml_dtypes overflows in silence.
        is_held = np.isinf(array) == np.isinf(items.astype("float64")) if is_float else array.astype(object) == items
        if np.all(is_held):
            return array
    except (ValueError, ArithmeticError):
        pass
    numbers = "a number, or numbers" if is_default else f"numbers that {dtype} can hold,"
    raise invalid("bad_value", field, f"must be {numbers} in evenly nested lists")


def input_tensors(spec: OpSpec, names: list[str], limits: Limits) -> list[Tensor]:
    """Those that are present."""
    entries = enumerate(zip(names, spec.inputs, strict=True))
    sizes = {each.name: each.size for each in spec_dimensions(spec)}
    return [_tensor(name, entry, f"inputs[{at}]", limits, sizes) for at, (name, entry) in entries if entry]


def attr_tensor(entry: OpInput, field: str, limits: Limits) -> Tensor:
    """An attr that is written like an input."""
    return _tensor(field, _canonical_input(entry, field), field, limits, {})


def _tensor(name: str, entry: OpInput, field: str, limits: Limits, sizes: Mapping[str, Any]) -> Tensor:
    if any(name not in sizes for name in names_in([entry.shape])):
        raise invalid("bad_shape", f"{field}.shape", "can name no dimension; give numbers")
    shape = tuple(sizes[size] if isinstance(size, str) else size for size in entry.shape or ())
    check_size(Tensor(name, tuple(n or 1 for n in shape), entry.dtype), f"{field}.shape", limits)
    value = None if entry.value is None else constant_array(entry.value, entry.dtype, "value").reshape(shape)
    return Tensor(name, shape, entry.dtype, value)


def traced_op(spec: OpSpec, registry: Registry, limits: Limits) -> TracedFunction:
    """What a canonical spec with a source means. With an opset, it runs ONNX's own code."""
    assert spec.source is not None
    function = parse(spec.source).op
    present = iter(input_tensors(spec, function.input_names(len(spec.inputs)), limits))
    inputs = [next(present) if entry else None for entry in spec.inputs]
    return trace(function, inputs, spec.attrs, registry, limits, spec.opset or DEFAULT_OPSET)


def op_graph(spec: OpSpec, registry: Registry, limits: Limits) -> Graph:
    """The graph that a canonical spec with no opset means. A source's has only its ports: a worker makes its calls."""
    if spec.source is not None:
        traced = traced_op(spec, registry, limits)
        return Graph(traced.inputs, (), traced.outputs)
    definition = registry.definition(spec.op)
    declared = input_names(definition)
    repeats = declared[-1].endswith("...")
    names = [name.rstrip("?") for name in declared[: len(declared) - repeats]][: len(spec.inputs)]
    names += [f"{declared[-1].rstrip('.')}{n}" for n in range(len(spec.inputs) - len(names))]
    inputs = input_tensors(spec, names, limits)
    for position, tensor in enumerate(inputs):
        if tensor.dtype not in definition.dtypes:
            problem = f"{definition.name} does not take {tensor.dtype}; use one of {', '.join(definition.dtypes)}"
        elif tensor.dtype != inputs[0].dtype:
            problem = f"is {tensor.dtype}, but inputs[0] is {inputs[0].dtype}; give every input the same dtype"
        else:
            continue
        raise invalid("bad_dtype", f"inputs[{position}].dtype", problem)
    try:
        make = make_bfloat16_call if any(each.dtype == "bfloat16" for each in inputs) else make_call
        call = make(definition.name, definition, inputs, spec.attrs, ["output"])
    except InputError as error:
        raise error if "field" in error.details else invalid(error.code, "inputs", error.message) from None
    check_size(call.outputs[0], "output", limits)
    return Graph(tuple(tensor for tensor in inputs if tensor.value is None), (call,), call.outputs)
