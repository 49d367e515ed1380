"""ONNX models, against ONNX Runtime on inputs that verification has not seen."""

import numpy as np
import onnx
import pytest

from opforge import InputError
from tests.support.building import ONE_OF_EACH_WIDTH, assert_identical, parse_model, run_onnxruntime, values
from tests.support.models import IMAGE, ROWS, assert_matches, classifier, floats, model_of_row
from tests.support.random_graphs import RandomGraph


@pytest.mark.parametrize(("nodes", "opset", "weights"), ROWS, ids=[row[0][5:40] for row in ROWS])
def test_nodes(forge, nodes, opset, weights):
    model, x = model_of_row(nodes, opset, weights), values((2, 6, 7, 9))
    assert_matches(forge.model(model)(x), run_onnxruntime(model, x))


@pytest.mark.parametrize("seed", range(24))
def test_random_networks(forge, seed):
    graph = RandomGraph(seed)
    model = graph.model(graph.outputs)
    options = (
        {"kernels": "reference"} if seed % 8 == 7 else {"target": ONE_OF_EACH_WIDTH[seed % len(ONE_OF_EACH_WIDTH)]}
    )
    assert_matches(forge.model(model, **options)(graph.input), run_onnxruntime(model, graph.input))


def test_a_network_is_fused_and_gets_the_kernels_of_compile(forge):
    built, x = forge.model(classifier(), inputs=IMAGE), values((2, 3, 20, 24))
    assert_matches(built(x), run_onnxruntime(classifier(), x))
    chosen = {choice.node: (choice.op, choice.kernel) for choice in built.manifest.kernels}
    assert chosen["conv"] == ("onnx.Conv", "direct_conv")
    assert chosen["depthwise"] == ("onnx.Conv", "depthwise_conv")
    assert chosen["dense"][0] == "batch_matmul"
    steps = [set(step.nodes) for step in built.manifest.steps]
    assert {"conv", "norm", "relu"} in steps
    assert {"depthwise", "residual"} in steps
    assert (built.manifest.verification.oracle, built.manifest.verification.covers) == ("onnxruntime", "source")


def test_a_chain_of_layers_reuses_its_memory(forge):
    layers = " ".join(f"t{n + 1} = MatMul(t{n}, w)" for n in range(12))
    built = forge.model(parse_model(f"g (float[64,16] t0) => (t12) {{ {layers} }}", w=(16, 16)))
    assert built.manifest.arena_bytes == 2 * 64 * 16 * 4


def test_a_very_long_elementwise_chain_builds(forge):
    layers = " ".join(f"t{n + 1} = Add(t{n}, one)" for n in range(600))
    built = forge.model(parse_model(f"g (float[3] t0) => (t600) {{ {layers} }}", one=np.float32(1)))
    assert built(floats(1, 2, 3)).tolist() == [601, 602, 603]


def test_float_arithmetic_is_not_simplified_as_if_it_were_exact(forge):
    text = "g (float[3] x) => (a, b, c, d) { a = Sub(x, x) b = Mul(x, zero) p = Add(x, one) c = Sub(p, one) d = Equal(x, x) }"
    x = floats(np.nan, -np.inf, -1e-9)
    got = forge.model(parse_model(text, zero=np.float32(0), one=np.float32(1)))(x)
    with np.errstate(all="ignore"):
        for ours, want in zip(got, (x - x, x * 0, (x + 1) - 1, x == x), strict=True):
            assert_identical(ours, want)


def test_float64_rounds_to_float16_once(forge):
    x = np.array([1 + 2**-11 + 2**-40, 1 + 2**-11, 65519.999999, 1e300, -(2**-25) - 2**-70])
    built = forge.model(parse_model("g (double[5] x) => (y) { y = Cast<to=10>(x) }"))
    assert_identical(built(x), np.array([1 + 2**-10, 1, 65504, np.inf, -(2**-24)], "float16"))


def test_inner_tensors_cut_the_model_and_keep_the_order_asked_for(forge):
    built = forge.model(
        classifier(), inputs=[{"name": "features", "shape": [1, 16, 5, 5]}], outputs=["scores", "features", "logits"]
    )
    assert [port.name for port in built.manifest.inputs] == ["features"]
    x = values((1, 16, 5, 5))
    scores, features, logits = built(x)
    assert_identical(features, x)
    np.testing.assert_allclose(scores, np.exp(logits) / np.exp(logits).sum(), 1e-5)


def test_an_index_out_of_range_fails_the_run(forge):
    model = parse_model(
        "g (int64[3] ids) => (y) { y = Gather(table, ids) }", table=np.arange(200, dtype="float32").reshape(5, 40)
    )
    built = forge.model(model)
    assert built(np.array([4, -5, 1]))[:, 0].tolist() == [160, 0, 40]
    for wrong in (5, -6, 2**62):
        with pytest.raises(RuntimeError, match="out of range"):
            built(np.array([0, wrong, 1]))


def test_external_data_is_read_from_the_uploads(forge, tmp_path):
    model = parse_model("g (float[1,40] x) => (y) { y = MatMul(x, w) }", w=(40, 30))
    want = run_onnxruntime(model, values((1, 40)))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    files = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert_matches(forge.files(files)(values((1, 40))), want)
    with pytest.raises(InputError, match=r'"m\.data"; send that file too'):
        forge.files({"m.onnx": files["m.onnx"]})


def test_a_single_onnx_op_compiles(forge):
    x, w = values((1, 2, 5, 5)), values((3, 2, 5, 5), seed=1)
    built = forge.spec(
        op="onnx.Conv", inputs=[{"shape": list(x.shape)}, {"value": w.tolist()}], attrs={"strides": [2, 2]}, opset=13
    )
    np.testing.assert_allclose(built(x).ravel(), (x * w).sum((1, 2, 3)), 1e-4)


def test_every_node_that_cannot_be_compiled_is_listed_at_once(forge):
    model = parse_model("g (float[4] x) => (y) { [mine] a = acme.Relu(x) b = acme.Elu(a) y = Neg(b) }")
    with pytest.raises(InputError) as refusal:
        forge.model(model)
    assert refusal.value.code == "unsupported_ops"
    assert [(node["name"], node["type"]) for node in refusal.value.details["nodes"]] == [
        ("mine", "acme.Relu"),
        ("b", "acme.Elu"),
    ]
    assert forge.model(model, inputs=[{"name": "b", "shape": [1, 2], "dtype": "int64"}])(
        np.array([[1, 2]])
    ).tolist() == [[-1, -2]]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, r'"image" has the dynamic dimensions 0, 2, 3; give its shape, for example "inputs": \[{"name": "image"'),
        (
            {"inputs": [{"name": "imge", "shape": [1]}]},
            r'options\.inputs\[0\]: .* no tensor "imge"; did you mean image',
        ),
        ({"inputs": IMAGE, "outputs": ["score"]}, "did you mean scores"),
        ({"inputs": [{"name": "image", "shape": [1, 3]}]}, "has 4 dimensions, not 2"),
        ({"inputs": [{"name": "image", "shape": [1, 4, 8, 8]}]}, r'"conv" \(Conv\): Conv of float32\[1, 4, 8, 8\]'),
        ({"inputs": [{"name": "image", "shape": [1, 3, 10**5, 10**5]}]}, "the limit is 1073741824"),
    ],
)
def test_options_that_do_not_fit_the_model(forge, options, complaint):
    with pytest.raises(InputError, match=complaint):
        forge.model(classifier(), **options)


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        ("y = Neg(z)", 'nothing in the model makes the tensor "z"'),
        ("a = Neg(y) y = Neg(a)", "depends on itself"),
        ("y = Relu<slope=1>(x)", "slope"),
        ("y = Add(x, huge)", "cannot be built"),
        ("y = ConstantOfShape(huge)", "the limit is"),
        ("s = Cast<to=7>(x) t = Squeeze(s) y = Unsqueeze(x, t)", '"axes" must be a constant'),
        ("y = MaxPool<kernel_shape=[1], strides=[0]>(x)", "cannot be built"),
    ],
)
def test_malformed_graphs_are_refused_with_the_cause(forge, nodes, complaint):
    with pytest.raises(InputError, match=complaint):
        forge.model(parse_model(f"g (float[1,1,2] x) => (y) {{ {nodes} }}", huge=[10**6, 10**6]))


def test_a_damaged_file_is_refused_or_still_builds_right(forge):
    whole = parse_model(
        "g (float[1,2,4] x) => (y) { c = Conv<pads=[1,1]>(x, w) y = Relu(c) }", w=(1, 2, 3)
    ).SerializeToString()
    for size in range(0, len(whole) - 12, 7):
        with pytest.raises(InputError, match=r"^files: "):
            forge.files({"net.onnx": whole[:size]})
    refused = 0
    for position in range(0, len(whole), 3):
        try:
            forge.files({"net.onnx": whole[:position] + b"\xf0" + whole[position + 1 :]})
        except InputError:
            refused += 1
    assert refused > 20
