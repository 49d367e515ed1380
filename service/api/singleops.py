"""An entry of an ATC `--singleop` file becomes a submission, once its `output_desc` is found true."""

import json
import re
from collections.abc import Sequence
from typing import Any

from opforge.errors import InputError, invalid, nearest
from opforge.graph import Tensor
from opforge.singleop import RULES, Entry, as_spec
from opforge.specs import OpSpec
from ops.library.calls import make_call
from ops.library.signatures import parameters
from ops.names import default_name
from ops.requests import input_tensors, op_graph
from service.api.bodies import parse_json
from service.api.context import Caller, Service
from service.api.submissions import Submission

# Our names for a spec's parts, and ATC's.
SPELLINGS = {r"^inputs": "input_desc", r"^attrs": "attr", r"\.dtype$": ".type", r"\.value$": ".const_value"}


def submission_of_entry(caller: Caller, item: Any, target: str | None) -> tuple[Submission, Entry | None]:
    """With the entry, if its outputs show only in the build and are still to be checked."""
    entry = parse_json(json.dumps(item), Entry)
    options: dict[str, Any] = {
        "name": default_name(entry.name, "op") if entry.name else None,
        "target": target or "host",
    }
    options |= {"dims": entry.dims or None}
    spec = parse_json(json.dumps(as_spec(entry) | options), OpSpec)
    try:
        submission = Submission.of_op(caller, spec)
        canonical = submission.canonical
        assert isinstance(canonical, OpSpec)
        if canonical.source is not None and canonical.opset is not None:
            return submission, entry
        outputs = _outputs(caller.service, canonical)
    except InputError as error:
        if error.code == "unknown_op" and (guesses := nearest(entry.op, RULES)):
            problem = f'there is no op "{entry.op[:100]}"; did you mean {", ".join(guesses)}? Or save one of that name'
            raise invalid("unknown_op", "op", problem, nearest=guesses) from None
        raise _in_the_words_of_atc(error) from None
    entry.check_outputs([(tensor.dtype, tensor.shape) for tensor in outputs])
    return submission, None


def _outputs(service: Service, spec: OpSpec) -> Sequence[Tensor]:
    if spec.opset is None:
        return op_graph(spec, service.registry, service.settings.limits).outputs
    definition = service.registry.definition(spec.op)
    inputs = input_tensors(spec, ["input"] * len(spec.inputs), service.settings.limits)
    context = {"opset": spec.opset} if any(each.name == "opset" for each in parameters(definition)) else {}
    try:
        return make_call(spec.op, definition, inputs, spec.attrs | context, ["output"]).outputs
    except InputError:
        raise
    except Exception:  # These definitions count on ONNX's checker, which runs only in a build.
        given = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in inputs)
        raise invalid("bad_shape", "inputs", f"{spec.op} does not take {given} with these attrs") from None


def _in_the_words_of_atc(error: InputError) -> InputError:
    ours = theirs = error.details.get("field", "")
    if not ours:
        return error
    for pattern, spelling in SPELLINGS.items():
        theirs = re.sub(pattern, spelling, theirs)
    return InputError(error.code, error.message.replace(ours, theirs, 1), error.details | {"field": theirs})
