"""Each network of the corpus that has open dimensions, as one library at three sizes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.building import run_onnxruntime

CORPUS = Path(__file__).parents[4] / "shared" / "corpus"
STRIDE = 32
# The models that state no rank, with the most open shape that each takes.
SHAPES = {"net_fsrcnn_x3": [None, None, None, 1], "net_kws_ds_cnn": [None, 49, 10], "net_kws_gru": [1, 25, 10]}


@pytest.mark.parametrize("case", sorted(CORPUS.glob("*/net_*")), ids=lambda case: case.name)
def test_one_library_agrees_with_onnx_runtime_at_three_sizes(forge, case):
    facts = json.loads((case / "case.json").read_bytes())
    files = {name: (case / name).read_bytes() for name in facts["files"]}
    options = {"outputs": [port["name"] for port in facts["outputs"]], "verify": False}
    inputs = [{"name": port["name"], "shape": SHAPES.get(case.name)} for port in facts["inputs"]]
    ports = forge.files(files, to="onnx", inputs=inputs, **options).manifest.inputs
    samples, dims = [np.load(case / port["file"]) for port in facts["inputs"]], {}
    for entry, port, sample in zip(inputs, ports, samples, strict=True):
        is_open = [size is None and own != 3 for size, own in zip(port.shape, sample.shape, strict=True)]
        entry["shape"] = [f"axis{at}" if is_open[at] else size for at, size in enumerate(sample.shape)]
        for at in np.flatnonzero(is_open):
            step = 1 if sample.shape[at] % STRIDE else STRIDE
            dims[f"axis{at}"] = {"max": 3 * sample.shape[at], "typical": sample.shape[at], "step": step}
    if not dims:
        pytest.skip("its shapes are static")
    built, exported = (forge.files(files, to=to, inputs=inputs, dims=dims, **options) for to in ("native", "onnx"))
    model = onnx.load(case / "model.onnx" if facts["format"] == "onnx" else exported.folder / "model.onnx")
    for times in (3, 1, 2):
        repeats = ([times if isinstance(size, str) else 1 for size in entry["shape"]] for entry in inputs)
        arrays = list(map(np.tile, samples, repeats))
        results = built(*arrays)
        results = results if isinstance(results, list) else [results]
        for got, want in zip(results, run_onnxruntime(model, *arrays), strict=True):
            np.testing.assert_allclose(got, want, facts["rtol"], facts["atol"], strict=True)
