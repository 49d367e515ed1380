"""The `state` of a request: which ports it pairs, and the sizes that their open axes take."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from opforge.errors import InputError, invalid, nearest
from opforge.specs import MAX_DIMS, ConvertOptions, DimRange, StateNames
from ops.dimension_ranges import dimensions_of, names_in
from ops.ir.sizes import Dimension
from workers.converters.common.source import SourceModel
from workers.graph.model import Model, attributes
from workers.graph.state import StatePair
from workers.graph.types import TensorType

FIELD = "options.state"


def with_requested_pairs(source: SourceModel, options: ConvertOptions) -> SourceModel:
    if not isinstance(options.state, list):
        return source
    pairs = [
        pair for at, names in enumerate(options.state) for pair in _matches(source, options, names, f"{FIELD}[{at}]")
    ]
    inputs, outputs = [each.input for each in pairs], {each.output for each in pairs}
    for name in (name for name in inputs if inputs.count(name) > 1):
        raise invalid("bad_request", FIELD, f'the input "{name}" is in two pairs; name it once')
    for at, entry in enumerate(options.inputs):
        if entry.name in inputs and (entry.dtype or entry.preprocess or entry.value is not None):
            raise invalid("bad_request", f"options.inputs[{at}]", f'"{entry.name}" is state; give it only a "shape"')
    if not options.outputs and outputs.issuperset(source.outputs):
        raise invalid("bad_request", FIELD, 'every output would be state; name those that you want in "outputs"')
    return replace(
        source,
        inputs=[name for name in source.inputs if name not in inputs],
        outputs=[name for name in source.outputs if name not in outputs],
        state=[*source.state, *pairs],
    )


def _matches(source: SourceModel, options: ConvertOptions, names: StateNames, field: str) -> Iterator[StatePair]:
    pattern = re.compile("(.*?)".join(map(re.escape, names.input.split("*"))), re.S)
    inputs = list(dict.fromkeys([*source.inputs, *(entry.name for entry in options.inputs)]))
    # An input that has a default is read as a weight.
    inputs += [names.input] * (names.input in source.weights and names.input not in inputs)
    made = {*source.outputs, *source.aliases, *(name for node in source.nodes for name in node.outputs)}
    if not (found := list(filter(None, map(pattern.fullmatch, inputs)))):
        guesses = ", ".join(nearest(names.input, inputs) or inputs[:5])
        raise invalid("unknown_tensor", f"{field}.input", f'no input is "{names.input[:100]}"; did you mean {guesses}?')
    for match in found:
        output = "".join(map(str.__add__, names.output.split("*"), [*match.groups(), ""]))
        if output not in made:
            guesses = ", ".join(nearest(output, source.outputs) or source.outputs[:5])
            problem = f'the model has no tensor "{output[:100]}" for the input "{match[0]}"; did you mean {guesses}?'
            raise invalid("unknown_tensor", f"{field}.output", problem)
        yield StatePair(match[0], output, source.weights.get(match[0]), is_requested=True)


def stated_output(source: SourceModel, pair: StatePair) -> TensorType:
    return source.tensors.get(source.resolve_output(pair.output), TensorType())


def with_state_dims(model: Model, source: SourceModel, options: ConvertOptions) -> Model:
    """With all its dimensions. Those that only state has come last: they are lengths, which a library counts."""
    given = names_in(each.named_shape for each in model.given_inputs.values())
    dims, inputs = dimensions_of(given, options.dims), dict(model.inputs)
    outputs = {pair.input: stated_output(source, pair).named_shape for pair in source.state}
    capacities = dict[str, int]()
    asked, batches = options.dims or {}, _batches(model, source)
    for name in (pair.input for pair in model.state):
        shape, after = list(inputs[name].named_shape), dict(enumerate(outputs.get(name, ())))
        is_lone = shape.count(None) == 1
        for axis, size in enumerate(shape):
            if isinstance(size, int) or size in given:
                continue
            grown = after.get(axis)
            limit = next(filter(None, (asked.get(each) for each in (grown, size) if isinstance(each, str))), None)
            if size not in asked and grown in batches and (grown or (is_lone and not size)):
                shape[axis] = batches[grown]
            elif limit is None:
                shape[axis] = _head_size(model, source, name, axis)
                if not shape[axis]:
                    raise _open_axis(name, axis, size, None if grown == size else grown)
            elif isinstance(own := asked.get(size or ""), DimRange) and max(own.min, own.step) > 1:
                problem = f'"{name}" starts empty and may have any length, and "{size}" has a min or a step'
                raise invalid("bad_shape", FIELD, f"{problem}; leave those out, here and in the model's export")
            else:
                shape[axis] = length = size or f"length of {grown}"
                capacity = limit.max if isinstance(limit, DimRange) else limit
                capacities[length] = min(capacities.get(length, capacity), capacity)
        inputs[name] = inputs[name] if inputs[name].shape is None else inputs[name].with_shape(shape)
    if len(dims) + len(capacities) > MAX_DIMS:
        problem = f"its axes that grow have {len(capacities)} names, and there is room for {MAX_DIMS - len(dims)}"
        raise invalid("bad_request", FIELD, f'{problem}; in "inputs", give those of one length the same name')
    dims += [Dimension(name, at, 0, n, 1, n // 2) for at, (name, n) in enumerate(capacities.items(), len(dims))]
    return replace(model, inputs=inputs, dims=dims)


def _batches(model: Model, source: SourceModel) -> dict[int | str | None, int | str | None]:
    """What the request makes of each open first axis of an input, by the file's name for it, which may be None."""
    stated = {name: source.tensors.get(source.resolve(name), TensorType()).named_shape for name in model.given_inputs}
    firsts = {name: shape[0] for name, shape in stated.items() if len(shape) > 1 and not isinstance(shape[0], int)}
    return {first: model.inputs[name].named_shape[0] for name, first in reversed(firsts.items())}


def _head_size(model: Model, source: SourceModel, cache: str, axis: int) -> int | None:
    """ONNX Runtime's builder leaves it open, so that a cache may be quantised."""
    for node in model.nodes:
        if node.op_type == "GroupQueryAttention" and cache in node.input[3:5] and axis == 3:
            attrs, shape = attributes(node), source.tensors.get(node.input[0], TensorType()).shape
            heads = attrs.get("num_heads", 0) + 2 * attrs.get("kv_num_heads", 0) * (not node.input[1])
            return shape[-1] // heads if shape and shape[-1] and heads > 0 else None
    return None


def _open_axis(name: str, axis: int, size: str | None, grown: int | str | None) -> InputError:
    if isinstance(grown, str):
        advice = f'bound it, for example with "dims": {json.dumps({grown: {"max": 2048}})}'
    elif size:
        advice = f'give it a max if it grows, or else a size, as with "dims": {json.dumps({size: 1})}'
    else:
        advice = 'give its shape in "inputs"; if that axis grows, put a name there, and give the name a max in "dims"'
    return invalid("open_shape", FIELD, f'axis {axis} of "{name}" is open; {advice}')
