"""A model's variables in an export. ONNX has them as ports with defaults, and OpenVINO as state of its own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import openvino
from openvino import opset13
from openvino.op.util import Variable, VariableInfo

from ops.onnx_runtime import open_session
from workers.graph.model import Model
from workers.verification.oracles import OPTIMIZED
from workers.verification.state import initial_state
from workers.verification.verdict import Reset, Run

# OpenVINO's CPU plugin fails to read variables of these types. It computes int64 in 32 bits anyway.
AS_INT32 = ("bool", "int16", "uint16", "int64")


def with_default_state(model: Model) -> Model:
    """An input that is also a weight may be left out."""
    defaults = zip(model.state, initial_state(model, ()), strict=True)
    return replace(model, weights=model.weights | {pair.input: array for pair, array in defaults})


def feeding_back(path: Path, model: Model) -> Run:
    """As a user of the ONNX file would."""
    session, state, count = open_session(path, config=OPTIMIZED), dict[str, np.ndarray](), len(model.given_outputs)

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if isinstance(inputs, Reset):
            state.clear()
            return []
        results = session.run(None, dict(zip(model.given_inputs, inputs, strict=True)) | state)
        state.update(zip((pair.input for pair in model.state), results[count:], strict=True))
        return list(results[:count])

    return run


def make_stateful(converted: openvino.Model, model: Model) -> None:
    parameters, results = (
        side[len(side) - len(model.state) :] for side in (converted.get_parameters(), converted.get_results())
    )
    for pair, initial, parameter, result in zip(
        model.state, initial_state(model, ()), parameters, results, strict=True
    ):
        # OpenVINO cannot load a variable that is written and never read.
        if parameter.output(0).get_target_inputs():
            info, dtype = VariableInfo(), parameter.element_type
            stored = openvino.Type.i32 if initial.dtype.name in AS_INT32 else dtype
            info.data_shape, info.data_type, info.variable_id = parameter.partial_shape, stored, pair.input
            variable = Variable(info)
            value = opset13.read_value(opset13.constant(initial, stored), variable)
            parameter.output(0).replace(opset13.convert(value, dtype).output(0))
            converted.add_variables([variable])
            converted.add_sinks([opset13.assign(opset13.convert(result.input_value(0), stored), variable)])
        converted.remove_result(result)
        converted.remove_parameter(parameter)
