"""Models written as ONNX and as OpenVINO IR, against ONNX Runtime on the model as it was sent."""

import numpy as np
import onnx
import openvino
import pytest

from opforge import InputError
from tests.support.building import assert_identical, parse_model, run_onnxruntime, values
from tests.support.models import IMAGE, ROWS, assert_matches, classifier, floats, model_of_row

X = values((2, 6, 7, 9))

# Nodes from `x`; their opset; the opsets to write them in; the weights.
OPSET_ROWS = [
    ("t0 = Softmax<axis=1>(x) t1 = LogSoftmax(x) t2 = Hardmax<axis=3>(x)", 11, (7, 13), {}),
    ("t0 = Softmax<axis=1>(x) t1 = LogSoftmax(x) t2 = Unsqueeze(x, a) t3 = ReduceMax(x, a)", 21, (9, 12, 17), {"a": [-1, 1]}),
    ('t0 = Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x) t1 = Upsample<scales=[1.0, 1.0, 2.0, 3.0], mode="linear">(x)', 7, (9, 10, 11, 13), {}),
    ('t0 = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , s)', 21, (7, 9, 10, 11), {"s": floats(1, 1, 2, 3)}),
    ('t0 = Resize<mode="linear">(x, , , s)', 21, (11, 13), {"s": [2, 6, 5, 5]}),
    ('t0 = Resize<mode="linear">(x, e, e, s)', 11, (13,), {"e": floats(), "s": [2, 6, 5, 5]}),
    ("t0, t1, t2, t3 = Split<axis=2, num_outputs=4>(x) t4, t5 = Split<num_outputs=2>(x)", 21, (7, 13), {}),
    ("t0, t1 = Split<axis=1>(x) t2, t3 = Split<axis=1, split=[1, 5]>(x) t4, t5 = TopK<k=2>(x)", 9, (13, 28), {}),
    ("t0 = Pad(x, p, v, a) t1 = Clip(x, , v) t2 = Slice(x, s, e, s, s) t3, t4 = TopK(x, e)", 21, (9, 11), {"p": [1, 2], "v": np.float32(2), "a": [-2], "s": [1], "e": [4]}),
    ("t0, t1, t2 = LayerNormalization<axis=-2>(x, w, w) t3 = Gelu(x) t4 = HardSwish(x) t5 = Mish(x) t6 = Shape<start=-2>(x)", 21, (11, 14), {"w": (7, 9)}),
    ("t0 = GroupNormalization<num_groups=3>(x, w, w) f = Flatten<axis=3>(x) t1 = Gemm<transB=1>(f, f)", 21, (9, 18), {"w": (6,)}),
    ("t0 = RMSNormalization(x, w) t1 = Attention<is_causal=1>(x, x, x) t2 = Swish(x) t3 = Cast<to=10>(x)", 24, (17, 21), {"w": (9,)}),
    ("t0 = CumProd<reverse=1>(x, a) t1 = CumProd<exclusive=1>(x, a)", 26, (21,), {"a": -2}),
    ("t0 = RoiAlign<output_height=2, sampling_ratio=2>(x, r, i) t1 = Scatter(w, i, w)", 10, (16,), {"r": floats(1, 1, 5, 4).reshape(1, 4), "i": [0], "w": (1,)}),
    ('g = Tanh(w) t0 = GridSample<mode="bicubic">(x, g) t1 = GridSample(x, g) t2 = DFT(w)', 17, (21,), {"w": (2, 3, 4, 2)}),
    ('g = Tanh(w) t0 = GridSample<mode="cubic">(x, g) t1 = GridSample(x, g) t2 = DFT(w)', 21, (17,), {"w": (2, 3, 4, 2)}),
    ("s = ReduceSum<keepdims=0>(x) c = Greater(s, z) t0 = If<then_branch = a () => (p) { p = ReduceMax<axes=[1]>(x) }, else_branch = b () => (q) { q = ReduceMin<axes=[1]>(x) }>(c)", 11, (21,), {"z": np.float32(0)}),
]  # fmt: skip


def exported(built):
    return onnx.load(built.folder / "model.onnx")


@pytest.mark.parametrize(("nodes", "opset", "weights"), ROWS, ids=[row[0][5:40] for row in ROWS])
def test_every_opset_comes_out_as_the_default(forge, nodes, opset, weights):
    model = model_of_row(nodes, opset, weights)
    built = forge.model(model, to="onnx")
    assert (built.manifest.opset, exported(built).opset_import[0].version) == (21, 21)
    onnx.checker.check_model(exported(built), full_check=True)
    assert_matches(built(X), run_onnxruntime(model, X))


@pytest.mark.parametrize(("nodes", "opset", "targets", "weights"), OPSET_ROWS, ids=[row[0][5:40] for row in OPSET_ROWS])
def test_opset_picks_an_older_or_a_newer_one(forge, nodes, opset, targets, weights):
    model = model_of_row(nodes, opset, weights)
    for target in targets:
        built = forge.model(model, to="onnx", opset=target, verify=False)
        assert exported(built).opset_import[0].version == target
        assert_matches(built(X), run_onnxruntime(model, X))


@pytest.mark.parametrize("to", ["onnx", "openvino"])
def test_expm1_and_log1p_keep_their_digits_in_the_default_opset(forge, to):
    x = np.float32([1e-9, -3e-5, 0.01, -0.19, 0.21, 7])
    built = forge.model(parse_model("g (float[6] x) => (a, b) { a = Expm1(x) b = Log1p(x) }", 29), to=to)
    np.testing.assert_allclose(built(x), [np.expm1(x, dtype="float64"), np.log1p(x, dtype="float64")], 2e-6)


def test_what_an_opset_cannot_express_is_refused_node_by_node(forge):
    nodes = '[a] t0 = Trilu(x) [b] t1 = Resize<mode="linear">(x, , s) [c] t2 = Pad<mode="wrap">(x, p) t3 = Neg(x)'
    model = model_of_row(nodes, 21, {"s": floats(1, 1, 2, 2), "p": [1] * 8})
    with pytest.raises(InputError, match='opset 10 has no Trilu; ask for another "opset"') as refusal:
        forge.model(model, to="onnx", opset=10)
    assert [node["name"] for node in refusal.value.details["nodes"]] == ["a", "b", "c"]


@pytest.mark.parametrize("to", ["onnx", "openvino"])
def test_an_export_keeps_open_dimensions_and_is_verified(forge, to):
    built = forge.model(classifier(), to=to)
    assert [port.shape for port in built.manifest.inputs + built.manifest.outputs] == [
        [None, 3, None, None],
        [None, 10],
    ]
    assert (built.manifest.verification.status, built.manifest.verification.covers) == ("passed", "source")
    for shape in ((1, 3, 5, 8), (3, 3, 11, 4)):
        assert_matches(built(values(shape)), run_onnxruntime(classifier(), values(shape)))
    partly = forge.model(classifier(), to=to, inputs=[{"name": "image", "shape": [-1, 3, 8, None]}])
    assert partly.manifest.inputs[0].shape == [None, 3, 8, None]


def test_onnx_keeps_the_names_of_dimensions_and_the_metadata(forge):
    model = classifier()
    onnx.helper.set_model_props(model, {"labels": "猫,犬"})
    result = exported(forge.model(model, to="onnx"))
    assert [dim.dim_param for dim in result.graph.input[0].type.tensor_type.shape.dim] == ["N", "", "H", "W"]
    assert [(each.key, each.value) for each in result.metadata_props] == [("labels", "猫,犬")]


@pytest.mark.parametrize("in_one_file", [True, False])
def test_large_weights_are_written_whole(forge, monkeypatch, in_one_file):
    if not in_one_file:
        monkeypatch.setattr("workers.exporters.onnx_file.MAX_WEIGHT_BYTES_IN_ONE_FILE", 1000)
    model = parse_model("g (float[1,33] x) => (y) { a = MatMul(x, v) y = MatMul(a, w) }", v=(33, 35), w=(35, 20_000))
    built = forge.model(model, to="onnx")
    assert (built.folder / "model.onnx.data").exists() != in_one_file
    ours, theirs = ({t.name: t.raw_data for t in each.graph.initializer} for each in (exported(built), model))
    assert ours == theirs


def test_weights_go_to_a_file_when_asked_and_stay_inside_only_if_they_fit(forge, monkeypatch):
    model, x = parse_model("g (float[1,33] x) => (y) { y = MatMul(x, w) }", w=(33, 35)), values((1, 33))
    built = forge.model(model, to="onnx", weights="file")
    size = (built.folder / "model.onnx.data").stat().st_size
    assert (built.manifest.weights, built.manifest.weights_bytes) == ("model.onnx.data", size)
    np.testing.assert_array_equal(built(x), run_onnxruntime(model, x)[0])
    monkeypatch.setattr("workers.exporters.onnx_file.MAX_WEIGHT_BYTES_IN_ONE_FILE", 1000)
    with pytest.raises(InputError, match=r'an ONNX file holds .*; use "file"'):
        forge.model(model, to="onnx", weights="embedded")


@pytest.mark.parametrize("weights", ["embedded", "file"])
def test_weights_of_4_bits_are_written_two_to_a_byte(forge, weights):
    integers, x = np.arange(33 * 35).reshape(33, 35) % 15 - 7, values((33, 35))
    text = "g (float[33,35] x) => (y) { w = DequantizeLinear(q, s) y = Add(x, w) }"
    built = forge.model(parse_model(text, q=integers.astype("int4"), s=np.float32(0.5)), to="onnx", weights=weights)
    np.testing.assert_array_equal(built(x), x + integers.astype("float32") / 2)


def test_a_rank_that_only_a_run_shows_is_stated(forge):
    text = "g (float[N,4] x) => (y) { s = Shape(x) k = Compress(s, keep) y = Expand(one, k) }"
    built = forge.model(parse_model(text, keep=[True, False], one=np.float32(1)), to="onnx")
    assert built.manifest.outputs[0].shape == [None]
    assert built(values((3, 4))).tolist() == [1, 1, 1]


def test_openvino_ir_keeps_names_order_and_unused_inputs(forge):
    text = "g (float[2] b, int64[1] unused, float[2] a) => (z, y, a) { y = Sub(a, b) z = Identity(y) }"
    built = forge.model(parse_model(text), to="openvino")
    ir = openvino.Core().read_model(built.folder / "model.xml")
    for ports, names in ((ir.inputs, ["b", "unused", "a"]), (ir.outputs, ["z", "y", "a"])):
        assert all(name in port.names for port, name in zip(ports, names, strict=True))
    assert [each.tolist() for each in built(floats(1, 2), np.array([0]), floats(5, 5))] == [[4, 3], [4, 3], [5, 5]]


def test_openvino_is_kept_from_its_inexact_kernels(forge):
    model = parse_model("g (float[4] a, float[4] b) => (x, y, z) { x = Max(a, b) y = Min(a, b) z = Softplus(a) }")
    a, b = floats(np.nan, -30, -10, 90), floats(1, np.nan, 0, 0)
    most, least, softplus = forge.model(model, to="openvino")(a, b)
    assert_identical(most, np.maximum(a, b))
    assert_identical(least, np.minimum(a, b))
    np.testing.assert_allclose(softplus[1:], np.logaddexp(0, a[1:].astype(float)), 1e-5)


@pytest.mark.parametrize("p", [1, 2])
def test_openvino_normalises_small_vectors(forge, p):
    model = parse_model(f"g (float[4,2] x) => (y) {{ y = LpNormalization<p = {p}>(x) }}")
    x = floats(3, -4) * floats(1, 1e-5, 1e-12, 0)[:, None]
    unit = floats(3, -4) / (7, 5)[p - 1]
    np.testing.assert_allclose(forge.model(model, to="openvino")(x), [unit, unit, unit, [0, 0]], 1e-6)


def test_openvino_keeps_the_fraction_of_an_lrn_bias(forge):
    model = parse_model("g (float[1,3,1,1] x) => (y) { y = LRN<size = 3, alpha = 3.0, beta = 1.0, bias = 1.5>(x) }")
    got = forge.model(model, to="openvino")(floats(1, 2, 3).reshape(1, 3, 1, 1))
    np.testing.assert_allclose(got.ravel(), [1 / 6.5, 2 / 15.5, 3 / 14.5], 1e-6)


def test_openvino_keeps_ties_in_order(forge):
    x = (np.arange(40) * 7 % 3).astype("float32").reshape(2, 20)
    built = forge.model(parse_model("g (float[2,20] x) => (y, at) { y, at = TopK(x, k) }", k=[9]), to="openvino")
    assert_identical(built(x)[1], np.argsort(-x, kind="stable")[:, :9])


MIXED = """g (float[2,2] x, double[1,1,2] d, int64 n) => (y, z, w, r) {
    [first] a = acme.Relu(x) [second] y = acme.Relu(a) [det] z = Det(x) [wide] w = Conv(d, d)
    [summed] r = CumSum(x, n) }"""


def test_a_check_lists_every_node_and_a_failed_conversion_lists_the_same(forge):
    report = forge.model(parse_model(MIXED), to="check").manifest.report
    blocked = {node.name: node.blocks for node in report.nodes}
    assert blocked["first"] == blocked["second"] == ["native", "onnx", "openvino"]
    assert (blocked["wide"], blocked["summed"]) == (["onnx"], ["native"])
    assert "openvino" in blocked["det"]
    assert report.node_types["acme.Relu"] == 2
    for to, converts in report.converts.items():
        assert not converts
        with pytest.raises(InputError) as refusal:
            forge.model(parse_model(MIXED), to=to)
        assert {node["name"] for node in refusal.value.details["nodes"]} == {n for n in blocked if to in blocked[n]}


def test_a_check_looks_only_inside_the_cut_and_says_what_else_is_missing(forge):
    report = forge.model(parse_model(MIXED), to="check", outputs=["r"]).manifest.report
    assert ([node.name for node in report.nodes], report.node_types) == (["summed"], {"CumSum": 1})
    report = forge.model(classifier(), to="check").manifest.report
    assert (report.converts, report.nodes) == ({"native": False, "onnx": True, "openvino": True}, [])
    assert "dynamic dimension" in report.problems["native"]
    assert all(forge.model(classifier(), to="check", inputs=IMAGE).manifest.report.converts.values())


def test_openvino_quantises_ties_to_even_and_zeros_with_a_scale_of_one(forge):
    graph = "g (float[6] x) => (uint8[6] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    built = forge.model(parse_model(graph), to="openvino")
    y, scale, zero_point = built(np.float32([-3, 252, 0.5, 1.5, 2.5, -0.5]))
    assert (y.tolist(), scale, zero_point) == ([0, 255, 3, 5, 5, 3], 1, 3)
    assert built(np.zeros(6, "float32"))[1] == 1


@pytest.mark.parametrize(
    ("node", "holds"),
    [
        ("IsNaN", np.isnan),
        ("IsInf", np.isinf),
        ("IsInf<detect_negative=0>", np.isposinf),
        ("IsInf<detect_positive=0>", np.isneginf),
        ("IsInf<detect_negative=0, detect_positive=0>", np.iscomplex),
    ],
)
def test_a_test_for_special_values_leaves_its_operand_whole_in_openvino(forge, node, holds):
    x = X.copy()
    x.flat[1:4] = np.nan, np.inf, -np.inf
    text = f"g (float[2,6,7,9] x) => (y) {{ t = Add(x, x) special = {node}(t) y = Where(special, seven, t) }}"
    built = forge.model(parse_model(text, seven=np.float32(7)), to="openvino")
    assert_identical(built(x), np.where(holds(x), np.float32(7), x + x))


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_nan_is_true_in_openvino(forge, dtype):
    x = np.array([np.nan, 0, -0.0, 0.25, -np.inf], "float32" if dtype == "float" else dtype)
    built = forge.model(parse_model(f"g ({dtype}[5] x) => (y) {{ y = Cast<to=9>(x) }}"), to="openvino")
    assert_identical(built(x), x.astype("bool"))
