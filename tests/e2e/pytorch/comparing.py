"""Convert an exported case, and compare each of its runs with PyTorch's."""

import numpy as np
import openvino
from ml_dtypes import bfloat16

from opforge.loader import Bundle
from ops.onnx_runtime import open_session
from workers.graph.open_shapes import OpenShapes

# Of the largest value, as the shared cases have it for float32.
TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}


def runs_of(folder):
    with np.load(folder / "runs.npz") as arrays:
        for run in sorted({name.split("/")[0] for name in arrays}):
            yield [[arrays[x] for x in arrays if x.startswith(f"{run}/{side}/")] for side in ("input", "output")]


def converted(forge, folder, to):
    """A dimension that the file leaves unbounded is given a max."""
    files = {"model.pt2": (folder / "model.pt2").read_bytes()}
    try:
        return forge.files(files, to=to, verify=False)
    except OpenShapes as error:
        dims = {name: {"max": 40} for name in error.details["example"]["dims"]}
        return forge.files(files, to=to, verify=False, dims=dims)


def check(forge, folder, to):
    built, runs = converted(forge, folder, to), list(runs_of(folder))
    results = RUNNERS[to](built, [inputs for inputs, _ in runs])
    for got, (_, wanted) in zip(results, runs, strict=True):
        for port, ours, theirs in zip(built.manifest.outputs[: len(got)], got, wanted, strict=True):
            assert_close(ours.view(bfloat16) if port.dtype == "bfloat16" else ours, theirs, port.name)


def _in_a_library(built, runs):
    with Bundle(built.folder, 1) as bundle:
        return [[y.copy() for y in bundle(*map(_as_port, inputs, built.manifest.inputs))] for inputs in runs]


def _in_onnx_runtime(built, runs):
    """State is an input with a default, and one of the last outputs."""
    session, state = open_session(built.folder / "model.onnx"), {}
    names = [each.name for each in session.get_overridable_initializers()]
    for inputs in runs:
        results = session.run(None, {x.name: y for x, y in zip(session.get_inputs(), inputs, strict=True)} | state)
        by_name = {port.name: y for port, y in zip(session.get_outputs(), results, strict=True)}
        state = {name: by_name[f"{name}_next"] for name in names}
        yield results[: len(results) - len(names)]


def _in_openvino(built, runs):
    model = openvino.Core().compile_model(built.folder / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request = model.create_infer_request()
    return [request.infer(inputs).to_tuple() for inputs in runs]


RUNNERS = {"native": _in_a_library, "onnx": _in_onnx_runtime, "openvino": _in_openvino}


def _as_port(array, port):
    return array.astype(bfloat16) if port.dtype == "bfloat16" else array


def assert_close(got, wanted, name):
    tolerance = TOLERANCES.get(got.dtype.name, 0)
    got = got.astype("float32") if got.dtype == bfloat16 else got
    if not tolerance:
        np.testing.assert_array_equal(got, wanted, name, strict=True)
        return
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-2)
    np.testing.assert_allclose(got, wanted, tolerance, tolerance * largest, err_msg=name, strict=True)
