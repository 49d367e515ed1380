"""When a quantised export runs in OpenVINO's integer kernels, and that it is exact either way."""

from types import SimpleNamespace

import numpy as np
import onnx
import openvino
import pytest
from onnxruntime.quantization import quantize_static

from tests.support.building import parse_model, run_onnxruntime
from tests.workers.precision.helpers import build, relative_error, residual_net, samples, source_outputs
from workers.exporters.isolation import call_isolated
from workers.exporters.openvino_ir import EXACT

F, U8, I8 = np.float32, np.uint8, np.int8
RANDOM = np.random.default_rng(0)
SIGNS = RANDOM.choice([-1, 1], (4, 4, 3, 3))
# No two scales are in a simple ratio, so only the input has ties.
CONSTANTS = {
    **{"s": F(0.03137), "t": F(0.47113), "u": F(0.37719), "ws": RANDOM.uniform(0.003, 0.005, 4).astype(F)},
    **{"wz": np.zeros(4, I8), "gain": F([1, -2, 3, 1]), "row": np.ones(6, F), "low": F(0.317), "high": F(1.519)},
    **{"tiny": F(1e-4), "channel_pads": [0, 1, 0, 0, 0, 2, 0, 0], "map_axes": [2, 3], "shape": [0, 6, 24]},
}


def rounded(x, y, scale):
    return f"{y}_q = QuantizeLinear({x}, {scale}, z) {y} = DequantizeLinear({y}_q, {scale}, z)"


def conv(y, weights="w"):
    return f"{y}_w = DequantizeLinear<axis=0>({weights}, ws, wz) {y} = Conv<pads=[1,1,1,1]>(d, {y}_w)"


def layer_then(nodes, zero_point=U8(77), largest=64, **more):  # noqa: B008
    """`d` is the rounded input, `a` the layer's result, and `e` that rounded."""
    text = f"g (float[N,4,6,6] x) => (y) {{ {rounded('x', 'd', 's')} {conv('a')} {rounded('a', 'e', 't')} {nodes} }}"
    return parse_model(text, **CONSTANTS, z=zero_point, w=I8(SIGNS * (largest - (SIGNS > 0))), **more)


def integer_layers(built):
    """In a process of its own, since a build cannot fork once OpenVINO has threads."""

    def count():
        graph = openvino.Core().compile_model(built.folder / "model.xml", "CPU", EXACT).get_runtime_model()
        facts = [
            [op.get_rt_info()[key].astype(str) for key in ("layerType", "runtimePrecision")] for op in graph.get_ops()
        ]
        return sum(kind in ("Convolution", "FullyConnected", "MatMul") and "8" in dtype for kind, dtype in facts)

    return call_isolated(count, 60)


def assert_exact(built, model):
    """On halves of a step, so on ties, and on many values at the ends of the range, where sums saturate."""
    x = (np.random.default_rng(1).integers(-600, 600, (2, 4, 6, 6)) / 2).astype(F) * CONSTANTS["s"]
    (want,) = run_onnxruntime(model, x)
    np.testing.assert_allclose(built(x), want, atol=2e-5 * np.abs(want).max())


@pytest.mark.parametrize(
    ("zero_point", "largest", "count"),
    [(U8(0), 64, 1), (U8(77), 64, 1), (I8(0), 64, 1), (U8(0), 65, 0), (I8(0), 127, 0)],
)
def test_only_weights_that_cannot_saturate_run_in_integers(forge, zero_point, largest, count):
    model = layer_then("y = Identity(a)", zero_point, largest)
    built = forge.model(model, to="openvino")
    assert (built.manifest.verification.status, integer_layers(built)) == ("passed", count)
    assert_exact(built, model)


@pytest.mark.parametrize("nodes", ["y = MatMul(d, e)", f"{conv('b', 'wide')} y = Add(a, b)"])
def test_one_layer_that_could_saturate_keeps_the_model_in_floats(forge, nodes):
    model = layer_then(nodes, wide=I8(SIGNS * 127))
    built = forge.model(model, to="openvino", verify=False)
    assert integer_layers(built) == 0
    assert_exact(built, model)


# OpenVINO gets each of these wrong in a plain QDQ model.
AFTER_A_LAYER = {
    "a sum": f"{conv('b', 'other')} {rounded('b', 'f', 'u')} r = Add(e, f) {rounded('r', 'y', 's')}",
    "a clip": "y = Clip(e, low, high)",
    "a padded average": "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(e)",
    "more channels": "y = Pad(e, channel_pads, high)",
    "an epsilon": "h = Tanh(a) m = Mul(h, tiny) y = InstanceNormalization(m, gain, gain)",
    "a norm of rows": "y = LayerNormalization(a, row)",
    "a maximum": "y = ReduceMax(a, map_axes)",
    "a reshape": "y = Reshape(a, shape)",
    "two readers": "m = Mul(a, low) y = Sub(m, e)",
    "a product": "y = MatMul(e, a)",
}


@pytest.mark.parametrize("form", AFTER_A_LAYER)
def test_what_follows_an_integer_layer_is_exact(forge, form):
    model = layer_then(AFTER_A_LAYER[form], I8(0), other=I8(SIGNS.T.reshape(SIGNS.shape) * 50))
    built = forge.model(model, to="openvino", verify=False)
    assert integer_layers(built)
    assert_exact(built, model)


def test_a_rounded_global_maximum_is_exact(forge):
    model = layer_then(f"m = GlobalMaxPool(e) {rounded('m', 'y', 'u')}")
    assert_exact(forge.model(model, to="openvino", verify=False), model)


def test_an_upload_with_onnx_runtimes_reduced_range_runs_in_integers(forge, tmp_path):
    reader = SimpleNamespace(get_next=iter([*({"x": x} for x in samples(4, 1, 3, 12, 12)), None]).__next__)
    quantize_static(residual_net(), path := tmp_path / "net.onnx", reader, per_channel=True, reduce_range=True)
    built = forge.model(onnx.load(path), to="openvino")
    assert (built.manifest.verification.status, integer_layers(built)) == ("passed", 3)


def test_our_own_int8_runs_in_integers(forge):
    built = build(forge, residual_net(), samples(4, 1, 3, 12, 12), to="openvino", precision="int8", verify=False)
    assert integer_layers(built) == 3


def test_our_own_int8_leaves_a_product_of_activations_in_float(forge):
    nodes = "q = MatMul(x, wq) k = MatMul(x, wk) t = Transpose(k) [scores] y = MatMul(q, t)"
    model, xs = parse_model(f"g (float[6,8] x) => (y) {{ {nodes} }}", wq=(8, 8), wk=(8, 8)), samples(4, 6, 8)
    built = build(forge, model, xs, to="openvino", precision="int8")
    assert (built.manifest.accuracy.float_nodes, integer_layers(built)) == (["scores"], 2)
    assert relative_error(list(map(built, xs)), source_outputs(model, xs)) < 0.03


def test_the_product_of_a_vector_is_a_vector(forge):
    model, xs = parse_model("g (float[8] x) => (y) { y = MatMul(x, w) }", w=(8, 5)), samples(4, 8)
    assert build(forge, model, xs, to="openvino", precision="int8")(xs[0]).shape == (5,)
