"""What `"precision": "int8"` makes of a float model."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from opforge.errors import InputError
from tests.support.building import parse_model, run_onnxruntime
from tests.workers.precision.helpers import (
    build,
    cosine,
    graph_of,
    op_counts,
    relative_error,
    residual_net,
    samples,
    source_outputs,
)
from tests.workers.verification.helpers import npz

IMAGES = samples(12, 1, 3, 12, 12)
EXPORT = {"to": "onnx", "precision": "int8"}


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_every_output_is_near_the_source_and_says_how_near(forge, to, calibrated):
    model = residual_net()
    built = build(forge, model, IMAGES if calibrated else None, to=to, precision="int8")
    got, want = np.stack(list(map(built, IMAGES))), source_outputs(model, IMAGES)
    assert got.dtype == "float32"
    assert 1e-4 < relative_error(got, want) < 0.02
    accuracy, verification = built.manifest.accuracy, built.manifest.verification
    assert (verification.status, verification.covers) == ("passed", "compilation")
    assert [(each.name, each.precision) for each in accuracy.layers] == [(n, "int8") for n in ("stem", "inner", "head")]
    assert accuracy.float_nodes == []
    assert accuracy.data == ("dataset.npz" if calibrated else "random inputs")
    if calibrated:
        (output,) = accuracy.outputs
        assert (accuracy.samples, output.name) == (12, "y")
        assert 1 - output.cosine == pytest.approx(1 - cosine(got, want), rel=0.1)
        assert output.max_error == pytest.approx(np.abs(got - want).max(), rel=0.1)
        assert accuracy.layers[-1].error == pytest.approx(relative_error(got, want), rel=0.3)
        assert "dataset.npz[0]" in verification.samples


def test_activations_stay_in_eight_bits_from_the_first_layer_to_the_last(forge):
    graph = graph_of(build(forge, residual_net(), IMAGES, **EXPORT))
    producers = {name: node for node in graph.node for name in node.output}
    weights = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    plain = [node for node in graph.node if "QuantizeLinear" not in node.op_type.replace("Deq", "Q")]
    assert [node.op_type for node in plain] == [
        "Conv",
        "MaxPool",
        "Conv",
        "Add",
        "GlobalAveragePool",
        "Flatten",
        "Gemm",
    ]
    assert {producers[name].op_type for node in plain for name in node.input} == {"DequantizeLinear"}
    integers, scales = (weights[name] for name in producers[plain[0].input[1]].input[:2])
    assert (integers.itemsize, scales.shape) == (1, (8,))
    # The export has them 128 higher. Each channel uses the whole range.
    assert np.abs(integers.astype(int) - 128).max((1, 2, 3)).tolist() == [127] * 8


def test_with_no_data_set_the_ranges_are_found_in_each_run(forge):
    built = build(forge, model := residual_net(), **EXPORT)
    counts = op_counts(built)
    assert [counts[each] for each in ("DynamicQuantizeLinear", "ConvInteger", "MatMulInteger", "Conv")] == [3, 2, 1, 0]
    # Signed ones would saturate ONNX Runtime's sums on x86 without VNNI.
    assert onnx.TensorProto.INT8 not in {each.data_type for each in graph_of(built).initializer}
    x = 1000 * IMAGES[0]
    assert relative_error(built(x), run_onnxruntime(model, x)[0]) < 0.02


def test_nothing_is_lowered_unless_the_request_asks(forge):
    built = build(forge, residual_net(), IMAGES, to="onnx")
    assert "QuantizeLinear" not in op_counts(built)
    assert build(forge, residual_net(), to="onnx").manifest.accuracy is None


F = np.float32
MAPS, ROWS = "float[1,4,6,6] x", "float[3,8] x"
CONV, THEN = "a = Conv(x, w, b)", "y = Conv(z, v)"
CONV_WEIGHTS = {"w": (4, 4, 1, 1), "b": (4,), "v": (2, 4, 1, 1), "c": F([2, -3, 0.5, 1]).reshape(4, 1, 1)}
ROW_WEIGHTS = {"w": (8, 8), "b": (8,), "c": F([2, -3, 0.5, 1] * 2), "v": (8, 4), "p": F([1, 2, 3, 4] * 2)}
NUMBERS = {"zero": F(0), "low": F(0.25), "high": F(1.5)}
# The input, the nodes, more weights, and the node types that must be gone.
FORMS = {
    "scales": (
        MAPS,
        f"{CONV} m = Mul(c, a) s = Sub(c, m) d = Div(s, c) z = Add(d, high) {THEN}",
        {},
        "Mul Sub Div Add",
    ),
    "a scale by column": (MAPS, f"{CONV} z = Mul(a, k) {THEN}", {"k": F([1, 2, 3, -1, -2, 1])}, ""),
    "as many columns as channels": ("float[1,4,4,4] x", f"{CONV} z = Mul(a, k) {THEN}", {"k": F([1, 2, -3, 1])}, ""),
    "a result read twice": (MAPS, f"{CONV} m = Mul(a, c) z = Add(m, a) {THEN}", {}, ""),
    "a clip at zero": (MAPS, f"{CONV} z = Clip(a, zero, high) {THEN}", {}, "Clip"),
    "a clip above zero": (MAPS, f"{CONV} z = Clip(a, low, high) {THEN}", {}, ""),
    "a relu after a pool": (MAPS, f"{CONV} m = MaxPool<kernel_shape=[2,2]>(a) z = Relu(m) {THEN}", {}, ""),
    "a gated activation": (MAPS, f"{CONV} s = Sigmoid(a) z = Mul(a, s) {THEN}", {}, ""),
    "groups": (MAPS, f"z = Conv<group=2, strides=[2,2]>(x, k, b) {THEN}", {"k": (4, 2, 3, 3)}, ""),
    "one axis": ("float[2,4,9] x", "y = Conv(x, k, b)", {"k": (4, 4, 3)}, ""),
    "a dead channel": (MAPS, "y = Conv(x, k, b)", {"k": F(np.eye(4) * [1, 0, 1e-12, 1]).reshape(4, 4, 1, 1)}, ""),
    "a concatenation": (MAPS, f"{CONV} r = Relu(a) z = Concat<axis=2>(r, x, a) {THEN}", {}, ""),
    "an average": (MAPS, f"{CONV} z = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a) {THEN}", {}, ""),
    "nearest": (MAPS, f'{CONV} z = Resize(a, "", k) {THEN}', {"k": F([1, 1, 2, 2])}, ""),
    "linear": (MAPS, f'{CONV} z = Resize<mode="linear">(a, "", k) {THEN}', {"k": F([1, 1, 2, 2])}, ""),
    "a padding of nines": (MAPS, f"{CONV} z = Pad(a, k, n) {THEN}", {"k": [0, 0, 1, 1] * 2, "n": F(9)}, ""),
    "a split": (MAPS, f"{CONV} l, r = Split<axis=3, num_outputs=2>(a) z = Add(l, r) {THEN}", {}, ""),
    "a norm of rows": (ROWS, "a = MatMul(x, w) s = Add(a, b) y = BatchNormalization(s, c, b, c, p)", {}, "Mul"),
    "gemm's factors": (ROWS, "y = Gemm<alpha=2.0, beta=-3.0>(x, w, b)", {}, ""),
    "a transposed input": ("float[8,3] x", "y = Gemm<transA=1, transB=1>(x, w, b)", {}, ""),
    "a bias of every row": (ROWS, "y = Gemm<alpha=0.5, beta=2.0>(x, w, k)", {"k": (3, 8)}, ""),
    "a bias that varies": (ROWS, "y = Gemm(x, w, x)", {}, ""),
    "computed weights": (ROWS, "t = Transpose(w) u = Mul(t, c) y = MatMul(x, u)", {}, "Transpose"),
    "shared weights": (ROWS, "a = MatMul(x, w) m = Mul(a, c) y = MatMul(m, w)", {}, ""),
    "a vector": ("float[8] x", "a = MatMul(x, w) y = Add(a, b)", {}, ""),
}


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_layers_and_of_what_lies_between_them(forge, form, calibrated):
    port, nodes, more, gone = FORMS[form]
    weights = (CONV_WEIGHTS if "Conv" in nodes else ROW_WEIGHTS) | NUMBERS | more
    model = parse_model(f"net ({port}) => (y) {{ {nodes} }}", **weights)
    xs = samples(6, *(each.dim_value for each in model.graph.input[0].type.tensor_type.shape.dim))
    built = build(forge, model, xs if calibrated else None, **EXPORT)
    assert built.manifest.verification.status == "passed"
    assert built.manifest.accuracy.float_nodes == []
    assert 0 < relative_error(list(map(built, xs)), source_outputs(model, xs)) < 0.03
    assert not (calibrated and op_counts(built).keys() & set(gone.split()))


def test_attention_keeps_its_mask_its_softmax_and_its_norm_in_float(forge):
    model = parse_model(
        """net (float[6,8] x) => (y) {
            [q] q = MatMul(x, wq) [k] k = MatMul(x, wk) t = Transpose(k) [scores] s = MatMul(q, t)
            masked = Add(s, mask) p = Softmax(masked) [mix] m = MatMul(p, x)
            r = Add(m, x) y = LayerNormalization(r, gain) }""",
        wq=(8, 8),
        wk=(8, 8),
        gain=(8,),
        mask=np.triu(np.full((6, 6), -np.inf, "float32"), 1),
    )
    xs = samples(8, 6, 8)
    built = build(forge, model, xs, **EXPORT)
    assert built.manifest.accuracy.float_nodes == []
    assert relative_error(list(map(built, xs)), source_outputs(model, xs)) < 0.03
    rounded = {node.input[0] for node in graph_of(built).node if node.op_type == "QuantizeLinear"}
    assert rounded == {"x", "q", "k", "t", "p"}
    assert build(forge, model, **EXPORT).manifest.accuracy.float_nodes == ["scores", "mix"]


def test_an_embedding_table_takes_a_byte_for_each_value(forge):
    table = samples(1024, 64) * np.geomspace(1e-3, 1e3, 1024, dtype="float32")[:, None]
    model = parse_model("net (int64[5] ids) => (y) { y = Gather(table, ids) }", table=table)
    built, ids = build(forge, model, precision="int8"), np.array([0, 500, 1023, -1, 7])
    assert (np.abs(built(ids) - table[ids]).max(1) <= np.abs(table[ids]).max(1) / 253).all()
    assert (built.folder / built.manifest.library).stat().st_size < table.nbytes / 2


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_ports_of_other_floats_keep_their_dtype(forge, dtype):
    name, (w, v) = dtype.replace("float64", "double"), samples(2, 8, 8).astype(dtype)
    model = parse_model(f"net ({name}[3,8] x) => (y) {{ a = MatMul(x, w) r = Relu(a) y = MatMul(r, v) }}", w=w, v=v)
    xs = samples(4, 3, 8).astype(dtype)
    built = build(forge, model, xs, **EXPORT)
    assert (built(xs[0]).dtype, built.manifest.accuracy.float_nodes) == (dtype, [])
    assert 1e-3 < relative_error(list(map(built, xs)), np.maximum(xs @ w, 0) @ v) < 0.03


def test_an_old_opset_with_open_sizes_and_preprocessing(forge):
    nodes = "a = Conv(x, w) c = Clip<min=0.0, max=6.0>(a) y = Conv(c, v)"
    model = parse_model(f"net (float[N,3,H,W] x) => (y) {{ {nodes} }}", 9, w=(8, 3, 3, 3), v=(2, 8, 1, 1))
    pixels = np.random.default_rng(0).integers(0, 256, (5, 1, 9, 9, 3), "uint8")
    steps = {"dtype": "uint8", "layout": "NHWC", "mean": 128, "std": 64}
    built = build(forge, model, pixels, inputs=[{"name": "x", "preprocess": steps}], **EXPORT)
    other = pixels[:2, 0, :7]
    assert relative_error(built(other), run_onnxruntime(model, other.transpose(0, 3, 1, 2) / F(64) - 2)[0]) < 0.03


def test_layers_that_cannot_be_lowered_are_named_with_the_cause(forge):
    model = parse_model(
        """net (float[1,4,6,6] x) => (y) {
            [up] a = ConvTranspose<group=2>(x, k) n = Mul(a, zero) [dead] b = Conv(n, w)
            [live] c = Conv(a, w) y = Add(b, c) }""",
        w=(4, 4, 1, 1),
        k=(4, 2, 1, 1),
        zero=F(0),
    )
    accuracy = build(forge, model, samples(3, 1, 4, 6, 6), **EXPORT).manifest.accuracy
    assert accuracy.float_nodes == ["up", "dead"]
    assert ["has groups" in accuracy.layers[0].reason, "always zero" in accuracy.layers[1].reason] == [True, True]


def test_a_model_that_is_quantised_already_stays_as_it_is(forge):
    first = build(forge, residual_net(), IMAGES, **EXPORT)
    again = build(forge, onnx.load(first.folder / "model.onnx"), IMAGES, **EXPORT)
    assert (again.manifest.accuracy.layers, again.manifest.accuracy.outputs[0].max_error) == ([], 0)


def test_rounded_weights_leave_no_bias_in_the_mean(forge):
    """All but one weight of each column round down, by nearly half a step."""
    w = np.vstack([np.full((1, 4), 127, "float32"), np.full((63, 4), 0.45, "float32")])
    model = parse_model("net (float[8,64] x) => (y) { y = Gemm(x, w) }", w=w)
    xs = np.random.default_rng(0).random((16, 8, 64), "float32")
    built = build(forge, model, xs, **EXPORT)
    assert abs(np.mean(list(map(built, xs)) - xs @ w)) < 0.05 * (63 * 0.45 * 0.5)


def test_a_sample_is_held_against_the_float_model(forge):
    model = residual_net()
    (y,) = run_onnxruntime(model, IMAGES[0])
    files = {"net.onnx": model.SerializeToString(), "sample.npz": npz(input_0=IMAGES[0], output_0=y)}
    assert forge.files(files, **EXPORT).manifest.accuracy.data == "sample.npz"
    with pytest.raises(InputError, match=r'differs from "sample\.npz"'):
        forge.files(files | {"sample.npz": npz(input_0=IMAGES[0], output_0=y * 1.01)}, **EXPORT)


def test_equal_requests_give_equal_bytes(forge):
    first, second = (build(forge, residual_net(), IMAGES, **EXPORT).folder / "model.onnx" for _ in range(2))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(
    ("options", "code", "text"),
    [
        ({"precision": "int3"}, "unsupported_precision", '"int3" is not supported; use bfloat16, int8, int4'),
        ({"precision": "float8"}, "unsupported_precision", '"float8" is not supported'),
        ({**EXPORT, "opset": 11}, "bad_opset", "int8 needs opset 13"),
        ({**EXPORT, "accuracy": {"min_cosine": 0.9}}, "missing_file", "send a dataset.npz"),
    ],
)
def test_requests_that_cannot_be_met(forge, options, code, text):
    with pytest.raises(InputError, match=text) as caught:
        build(forge, residual_net(), **options)
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("graph", "code"),
    [
        ("net (float[2,8] x) => (y) { a = MatMul(x, w) y = acme.Odd(a) }", "unsupported_ops"),
        ("net (float[N,8] x) => (y) { y = MatMul(x, w) }", "open_shape"),
    ],
)
def test_a_model_that_does_not_convert_gets_its_usual_refusal(forge, graph, code):
    with pytest.raises(InputError) as caught:
        build(forge, parse_model(graph, w=(8, 8)), samples(2, 2, 8), precision="int8")
    assert caught.value.code == code


@pytest.mark.parametrize("to", ["native", "onnx"])
def test_a_custom_node_and_an_input_with_a_value(forge, to):
    nodes = "a = MatMul(x, w) m = Mul(a, gain) b = acme.Odd(m) y = MatMul(b, v)"
    (w, v), xs = samples(2, 8, 8), samples(5, 3, 8, seed=1)
    files = {
        "net.onnx": parse_model(f"net (float[3,8] x, float gain) => (y) {{ {nodes} }}", w=w, v=v).SerializeToString(),
        "odd.py": b'@maps("onnx", "acme.Odd")\ndef odd(x):\n    return abs(x) + 1\n',
        "dataset.npz": npz(input_0=xs),
    }
    built = forge.files(files, to=to, precision="int8", inputs=[{"name": "x"}, {"name": "gain", "value": 2}])
    assert (built.manifest.verification.status, built.manifest.accuracy.float_nodes) == ("passed", [])
    assert 1e-3 < relative_error(list(map(built, xs)), (np.abs(2 * xs @ w) + 1) @ v) < 0.03


def test_a_bfloat16_model_with_a_data_set_of_float32(forge):
    (w, v), xs = samples(2, 8, 8).astype("bfloat16"), samples(5, 3, 8, seed=1)
    model = parse_model("net (bfloat16[3,8] x) => (y) { a = MatMul(x, w) r = Relu(a) y = MatMul(r, v) }", w=w, v=v)
    built = build(forge, model, xs, precision="int8")
    assert [each.precision for each in built.manifest.accuracy.layers] == ["int8"] * 2
    want = np.maximum(xs @ w.astype("float32"), 0) @ v.astype("float32")
    assert relative_error(np.stack([built(x.astype("bfloat16")) for x in xs]), want) < 0.03


def test_the_library_multiplies_integers(forge):
    for arrays in (IMAGES, None):
        kernels = build(forge, residual_net(), arrays, precision="int8", verify=False).kernels
        assert sum(each.startswith("integer_") for each in kernels) == 3
