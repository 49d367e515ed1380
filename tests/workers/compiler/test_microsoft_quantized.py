"""What ONNX Runtime's quantiser writes in its own domain, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from opforge.errors import InputError
from ops.onnx_runtime import open_session
from tests.support.building import parse_model, run_onnxruntime, values

RANDOM = np.random.default_rng(0)
STEP = 0.037
WEIGHTS = {
    **{"s": np.float32(0.031), "z": np.uint8(120), "t": np.float32(STEP), "u": np.uint8(100), "zero": np.int8(0)},
    **{"fine": np.float32(1 / 256), "none": np.uint8(0), "wide": np.uint16(30000), "rows": [12, 4]},
    "other": RANDOM.integers(0, 256, 4, "uint8"),
    "flags": RANDOM.random((1, 3, 4, 4)) < 0.5,
    # ONNX Runtime's sums of larger ones saturate on some CPUs.
    "w": RANDOM.integers(-60, 60, (4, 4), "int8"),
    "ws": np.float32([0.01, 0.002, 0.005, 0.003]),
    "wz": np.zeros(4, "int8"),
    "bias": RANDOM.integers(-2000, 2000, 4, "int32"),
}
# From the integers `q` to the integers `r`, or to the floats `y`.
NODES = [
    "r = MS.QLinearAdd(q, s, z, other, t, u, t, u)",
    "r = MS.QLinearMul(q, s, z, other, fine, none, t, u)",
    "r = MS.QLinearLeakyRelu<alpha=0.2>(q, s, z, t, u)",
    "r = MS.QLinearSigmoid(q, s, z, t, u)",
    "r = MS.QLinearSoftmax<axis=2, opset=13>(q, s, z, fine, none)",
    "r = MS.QLinearSoftmax<axis=2, opset=11>(q, s, z, fine, none)",
    "r = MS.QLinearGlobalAveragePool<channels_last=0>(q, s, z, t, u)",
    "r = MS.QLinearGlobalAveragePool<channels_last=1>(q, s, z, t, u)",
    "r = MS.QLinearAveragePool<kernel_shape=[3,3], pads=[1,1,0,0], strides=[1,2]>(q, s, z, t, u)",
    "r = MS.QLinearConcat<axis=1>(t, u, q, s, z, q, t, z)",
    "r = MS.QLinearWhere(flags, q, s, z, other, t, z, t, u)",
    "m = Reshape(q, rows) r = MS.QGemm<transB=1, alpha=0.7>(m, s, z, w, ws, wz, bias, t, u)",
    "m = Reshape(q, rows) y = MS.QGemm(m, s, z, w, ws, wz, bias)",
    "h = MS.QuantizeLinear(x, fine, wide) y = MS.DequantizeLinear(h, fine, wide)",
]


def microsoft_model(graph, **weights):
    model = parse_model(graph.replace("MS.", "com.microsoft."), 17, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize("nodes", NODES)
def test_quantised_ops(forge, nodes):
    ending = "" if " y = " in f" {nodes}" else "y = DequantizeLinear(r, t, u)"
    graph = f"net (float[1,3,4,4] x) => (y) {{ q = QuantizeLinear(x, s, z) {nodes} {ending} }}"
    model, x = microsoft_model(graph, **WEIGHTS), values((1, 3, 4, 4))
    built, (want,) = forge.model(model, to="onnx"), run_onnxruntime(model, x)
    assert built.manifest.verification.status == "passed"
    errors = np.abs(built(x) - want)
    # A value at a tie may be one step off.
    assert errors.max() < (1.01 * STEP if ending else 1e-5)
    assert np.mean(errors > 1e-5) < 0.1


def lstm(lengths='""', direction="bidirectional"):
    count = 1 + (direction == "bidirectional")
    inputs = f'x, w, r, b, {lengths}, "", "", "", ws, wz, rs, rz'
    node = f'MS.DynamicQuantizeLSTM<hidden_size=3, direction="{direction}">({inputs})'
    return microsoft_model(
        f"net (float[4,2,5] x) => (y, h, c) {{ y, h, c = {node} }}",
        w=RANDOM.integers(-60, 60, (count, 5, 12), "int8"),
        r=RANDOM.integers(-60, 60, (count, 3, 12), "int8"),
        b=(count, 24),
        ws=RANDOM.uniform(0.002, 0.01, (count, 12)).astype("float32"),
        wz=np.zeros((count, 12), "int8"),
        rs=np.float32([0.02, 0.01][:count]),
        rz=np.zeros(count, "int8"),
        lengths=np.int32([4, 2]),
    )


@pytest.mark.parametrize(("to", "direction"), [("native", "forward"), ("onnx", "bidirectional")])
def test_a_dynamic_lstm_rounds_its_input_and_each_state(forge, to, direction):
    model, x = lstm(direction=direction), values((4, 2, 5))
    # On more threads, ONNX Runtime finds a range for each thread's share of the batch.
    wanted = open_session(model.SerializeToString(), threads=1).run(None, {"x": x})
    for got, want in zip(forge.model(model, to=to)(x), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_a_dynamic_lstm_with_lengths_is_refused(forge):
    with pytest.raises(InputError, match="sequence_lens"):
        forge.model(lstm("lengths"))
