"""Graphs that exporters write and ONNX Runtime runs, though they lie at the edge of the specification."""

import numpy as np
import pytest

from opforge import InputError
from tests.support.building import parse_model, run_onnxruntime, values


def assert_as_onnxruntime(built, model, *inputs, atol=1e-5):
    got = built(*inputs)
    for ours, theirs in zip(got if isinstance(got, list) else [got], run_onnxruntime(model, *inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, atol, strict=True)


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_outputs_that_are_listed_twice_or_are_inputs_or_weights(forge, to):
    ports = ", ".join(f"float[3] {name}" for name in ("y", "x", "y", "w", "y_2", "x", "w", "y"))
    model = parse_model(f"g (float[3] x) => ({ports}) {{ y = Add(x, w) y_2 = Neg(x) }}", w=(3,))
    built = forge.model(model, to=to)
    assert [port.name for port in built.manifest.outputs] == ["y", "x", "y_3", "w", "y_2", "x_2", "w_2", "y_4"]
    assert_as_onnxruntime(built, model, values((3,)))


@pytest.mark.parametrize("reduction", ["ReduceMean", "ReduceSum", "ReduceMax"])
def test_an_embedding_bag_with_an_empty_bag(forge, reduction):
    text = f"""g (int64[6] words, int64[4,1] offsets) => (float[3,4] y) {{
        y = Loop<body = b (int64 n, bool c) => (bool d, float[4] bag) {{
            d = Identity(c) next = Add(n, one) start = Gather(offsets, n) end = Gather(offsets, next)
            chosen = Slice(words, start, end) rows = Gather(table, chosen) bag = {reduction}<keepdims=0>(rows, zero)
        }}>(three, "") }}"""
    model = parse_model(text, table=(9, 4), one=1, three=3, zero=[0])
    built = forge.model(model, verify=False)
    assert_as_onnxruntime(built, model, np.array([3, 1, 4, 1, 5, 8]), np.array([[0], [2], [2], [6]]))


def test_the_mean_of_nothing_is_zero(forge):
    text = """g (float[0,2] x) => (float[1,2] y, float[1,2] z) { y = ReduceMean(x, zero) z = ReduceMean(w, zero) }"""
    model = parse_model(text, zero=[0], w=np.zeros((0, 2), "float32"))
    assert_as_onnxruntime(forge.model(model), model, values((0, 2)))


def branching(then_nodes, else_nodes):
    text = f"""g (float[2,3] x, bool c) => (float[2,2] y) {{ y = If<
        then_branch = a () => (float[2,2] r) {{ {then_nodes} }},
        else_branch = b () => (float[2,2] r) {{ {else_nodes} }}>(c) }}"""
    return parse_model(text, w=(3, 2), other=(4, 2), square=[2, 2], last=[1])


@pytest.mark.parametrize("misfit", ["r = MatMul(x, other)", "r = Reshape(x, square)", "r = Squeeze(x, last)"])
@pytest.mark.parametrize("taken", [True, False])
def test_a_branch_that_does_not_fit_the_shapes_fails_only_the_runs_that_take_it(forge, misfit, taken):
    built = forge.model(branching(*["r = MatMul(x, w)", misfit][:: 1 if taken else -1]), verify=False)
    x, right = values((2, 3)), branching("r = MatMul(x, w)", "r = MatMul(x, w)")
    assert_as_onnxruntime(built, right, x, np.array(taken))
    with pytest.raises(RuntimeError):
        built(x, np.array(not taken))


@pytest.mark.parametrize(
    "branches", [("r = MatMul(x, other)", "r = Reshape(x, square)"), ("r = MatMul(x, w)", "r = acme.Odd(x)")]
)
def test_an_if_is_refused_where_no_branch_fits_or_one_is_not_supported(forge, branches):
    with pytest.raises(InputError, match="If"):
        forge.model(branching(*branches))


def test_an_stft_of_a_signal_without_its_last_axis(forge):
    model = parse_model("g (float[2,90] x) => (float[2,8,17,2] y) { y = STFT(x, hop, w, n) }", hop=8, w=(32,), n=32)
    x = values((2, 90))
    frames = np.lib.stride_tricks.sliding_window_view(x, 32, 1)[:, ::8]
    want = np.fft.rfft(frames * np.frombuffer(model.graph.initializer[1].raw_data, "float32"))
    np.testing.assert_allclose(forge.model(model, verify=False)(x), np.stack([want.real, want.imag], -1), atol=1e-4)


@pytest.mark.parametrize(
    ("given", "length", "parts", "attrs", "transform"),
    [
        (20000, 32768, 1, "<onesided=1>", np.fft.rfft),
        (5000, 4500, 2, "<inverse=1>", np.fft.ifft),
        (4099, 4099, 2, "", np.fft.fft),
        (8198, 8198, 1, "<inverse=1>", np.fft.ifft),
        (4097, 8192, 2, "<inverse=1, onesided=1>", np.fft.irfft),
    ],
)
def test_long_fourier_transforms(forge, given, length, parts, attrs, transform):
    text = f"g (float[2,{given},2,{parts}] x) => (float[?,?,?,?] y) {{ y = DFT{attrs}(x, length, axis) }}"
    x = values((2, given, 2, parts))
    got = forge.model(parse_model(text, length=length, axis=1), verify=False)(x)
    want = transform(x[..., 0].astype("float64") + (1j * x[..., 1] if parts == 2 else 0), length, axis=1)
    want = np.stack([want.real, want.imag], -1) if np.iscomplexobj(want) else want[..., None]
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=3e-6 * np.abs(want).max())
