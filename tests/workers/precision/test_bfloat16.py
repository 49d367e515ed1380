"""What `"precision": "bfloat16"` makes of a float model."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.building import parse_model, values
from tests.workers.precision.helpers import build, relative_error, residual_net, samples, source_outputs

IMAGES = samples(4, 1, 3, 12, 12)


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype("float64")


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_every_output_is_near_the_source_and_says_how_near(forge, to):
    model = residual_net()
    built = build(forge, model, IMAGES, to=to, precision="bfloat16")
    got, accuracy = np.stack(list(map(built, IMAGES))), built.manifest.accuracy
    assert got.dtype == "float32" and 1e-4 < relative_error(got, source_outputs(model, IMAGES)) < 0.01
    assert built.manifest.verification.status == "passed"
    assert [each.precision for each in accuracy.layers] == ["bfloat16"] * 3 and accuracy.outputs[0].cosine > 0.9999


@pytest.mark.parametrize("to", ["native", "onnx"])
def test_operands_are_rounded_and_weights_take_half_the_room(forge, to):
    table, w, rows = values((600, 256)), values((256, 500), seed=1), np.array([3, 599, 0])
    model = parse_model("g (int64[3] i) => (y) { e = Gather(table, i) y = MatMul(e, w) }", table=table, w=w)
    built = build(forge, model, to=to, precision="bfloat16")
    assert relative_error(built(rows), rounded(table[rows]) @ rounded(w)) < 1e-6
    assert (built.folder / (built.manifest.library or built.manifest.model)).stat().st_size < 0.55 * model.ByteSize()
