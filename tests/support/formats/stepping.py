"""Run what a reader makes of a model with variables, step by step, in ONNX Runtime."""

import tempfile
from pathlib import Path

from onnx import helper, numpy_helper

from opforge import ConvertOptions
from opforge.specs import Limits
from tests.support.building import run_onnxruntime
from workers.converters.common.uploads import Uploads
from workers.converters.conversion import read_model
from workers.graph.model import value_info


def read(forge, files, **options):
    folder = Path(tempfile.mkdtemp(dir=forge.root))
    paths = {name: folder / str(at) for at, name in enumerate(files)}
    for name, content in files.items():
        paths[name].write_bytes(content)
    request = ConvertOptions.model_validate({"to": "onnx"} | options)
    model = read_model(Uploads(paths), request, forge.builder.registry, Limits())[1]
    assert not model.refused
    return model


def run_steps(model, inputs):
    """Each step's outputs, for a model with one input."""
    takes = [value_info(*each) for each in model.inputs.items()]
    gives = [value_info(name, model.tensors[name]) for name in model.outputs]
    weights = [numpy_helper.from_array(array, name) for name, array in model.weights.items()]
    graph = helper.make_graph(model.nodes, "net", takes, gives, weights)
    proto = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", model.opsets[""])])
    state, count, steps = [pair.initial for pair in model.state], len(model.outputs) - len(model.state), []
    for x in inputs:
        results = run_onnxruntime(proto, x, *state)
        steps.append(results[0] if count == 1 else results[:count])
        state = results[count:]
    return steps
