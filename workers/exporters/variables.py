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
        info = VariableInfo()
        info.data_shape, info.data_type, info.variable_id = parameter.partial_shape, parameter.element_type, pair.input
        variable = Variable(info)
        parameter.output(0).replace(opset13.read_value(opset13.constant(initial), variable).output(0))
        converted.add_variables([variable])
        converted.add_sinks([opset13.assign(result.input_value(0), variable)])
        converted.remove_result(result)
        converted.remove_parameter(parameter)
