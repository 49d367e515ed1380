"""State in a context, against ONNX Runtime with the state fed back by hand."""

import subprocess

import numpy as np
import pytest

from opforge.errors import InputError, OpforgeError
from opforge.loader import BAD_DIMS, STATE_FULL, Bundle
from tests.support.building import needs_cc, parse_model, run_onnxruntime, values
from tests.support.decoders import KV_CACHE, builder_decoder, spelled_out_decoder
from workers.compiler import sources

RECURRENT = """g (float[batch, 6] x, float[batch, 4] h, int64[1] at) => (float[batch, 4] next, float[batch, 1] y) {
    a = MatMul(x, w) b = MatMul(h, u) c = Add(a, b) next = Tanh(c) y = Gather<axis=1>(c, at) }"""
HIDDEN = [{"input": "h", "output": "next"}]
SIZES = {"batch": {"max": 2}, "tokens": {"max": 20}, "total": {"max": 40}}


def recurrent():
    return parse_model(RECURRENT, w=(6, 4), u=(4, 4))


@pytest.fixture(scope="module")
def stream(forge):
    return forge.model(recurrent(), state=HIDDEN, dims={"batch": {"max": 3}})


@pytest.fixture(scope="module")
def decoder(forge):
    return forge.model(spelled_out_decoder(), state=KV_CACHE, dims=SIZES)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def test_the_pairs_leave_the_ports(stream):
    manifest = stream.manifest
    assert [[port.name for port in side] for side in (manifest.inputs, manifest.outputs)] == [["x", "at"], ["y"]]
    assert [(each.name, each.output, each.shape, each.grows) for each in manifest.state] == [
        ("h", "next", [3, 4], None)
    ]
    assert manifest.verification.covers == "source"
    assert any("after a reset" in sample for sample in manifest.verification.samples)


def test_each_run_goes_on_from_the_last_until_a_reset(stream):
    with Bundle(stream.folder) as bundle, Bundle(stream.folder) as other:
        for batch in (2, 3):
            h, at = np.zeros((batch, 4), "float32"), np.array([1])
            for step in range(4):
                h, want = run_onnxruntime(recurrent(), x := values((batch, 6), seed=step) / 4, h, at)
                other(values((1, 6)), at)
                close(bundle(x, at)[0], want)
            bundle.reset()


def test_a_run_that_fails_leaves_the_state_whole(stream):
    x, at = values((2, 6)) / 4, np.array([0])
    with Bundle(stream.folder) as bundle:
        bundle(x, at)
        with pytest.raises(RuntimeError, match="code 1"):
            bundle(x, at + 9)
        with pytest.raises(RuntimeError, match=f"code {BAD_DIMS}"):
            bundle(x[:1], at)
        h, _ = run_onnxruntime(recurrent(), x, np.zeros((2, 4), "float32"), at)
        close(bundle(x, at)[0], run_onnxruntime(recurrent(), x, h, at)[1])


def test_a_cache_grows_in_place_and_its_length_is_no_dimension(decoder):
    assert [each.name for each in decoder.manifest.dims] == ["batch", "tokens"]
    assert [(each.shape, each.grows, each.in_place) for each in decoder.manifest.state] == [
        ([2, 2, 40, 8], 2, True)
    ] * 2
    assert "fused_attention" in decoder.kernels


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
def test_a_full_cache_is_an_error_and_stays_whole(forge, decoder, kernels):
    built = (
        decoder
        if kernels == "tuned"
        else forge.model(spelled_out_decoder(), state=KV_CACHE, dims=SIZES, kernels=kernels)
    )
    with Bundle(built.folder) as bundle:
        for batch in (2, 1):
            cache = [np.zeros((batch, 2, 0, 8), "float32")] * 2
            for tokens in (17, 1, 1, 20, 2, 1, 1):
                x = values((batch, tokens, 32), seed=tokens) / 4
                if cache[0].shape[2] + tokens > 40:
                    with pytest.raises(RuntimeError, match=f"code {STATE_FULL}: the state is full"):
                        bundle(x)
                    continue
                want, *cache = run_onnxruntime(spelled_out_decoder(), x, *cache)
                close(bundle(x)[0], want)
            assert cache[0].shape[2] == 40
            bundle.reset()


def test_a_window_of_the_last_rows_is_copied(forge):
    text = """g (float[n, 2] x, float[before, 2] rows) => (float[2] y, float[after, 2] kept) {
        all = Concat<axis=0>(rows, x) kept = Slice(all, start, end) y = ReduceSum<keepdims=0>(all, axes) }"""
    model = parse_model(text, start=[-5], end=[2**40], axes=[0])
    built = forge.model(model, state=[{"input": "rows", "output": "kept"}], dims={"n": {"max": 3}, "after": {"max": 5}})
    assert built.manifest.state[0].in_place is None
    rows = np.zeros((0, 2), "float32")
    with Bundle(built.folder) as bundle:
        for step, count in enumerate((2, 3, 1, 3, 2)):
            want, rows = run_onnxruntime(model, x := values((count, 2), seed=step), rows)
            close(bundle(x)[0], want)


@pytest.fixture(scope="module")
def quantized(forge):
    return forge.model(builder_decoder(), state=KV_CACHE, dims=SIZES)


def test_a_decoder_of_onnx_runtime_s_builder(quantized):
    assert quantized.manifest.verification.status == "passed"
    assert [(each.shape, each.in_place) for each in quantized.manifest.state] == [([2, 2, 40, 16], True)] * 2
    ids, cache = np.random.default_rng(0).integers(0, 64, (1, 12)), [np.zeros((1, 2, 0, 16), "float32")] * 2
    with Bundle(quantized.folder) as bundle:
        for start, end in ((0, 9), (9, 10), (10, 12)):
            inputs = ids[:, start:end], np.ones((1, end), "int64")
            with pytest.raises(RuntimeError, match=f"code {BAD_DIMS}"):
                bundle(inputs[0], np.ones((1, end + 1), "int64"))
            want, *cache = run_onnxruntime(builder_decoder(), *inputs, *cache)
            # Each rounds the activations to int8 in its own way.
            np.testing.assert_allclose(bundle(*inputs)[0], want, atol=0.02 * abs(want).max())


def test_the_same_decoder_with_its_cache_as_ports(forge):
    dims = SIZES | {"before": {"min": 0, "max": 39}, "width": 16}
    built = forge.model(builder_decoder(), dims=dims)
    assert built.manifest.verification.status == "passed"
    with Bundle(built.folder) as bundle:
        arrays = [np.zeros(port.shape, port.dtype) for port in (*built.manifest.inputs, *built.manifest.outputs)]
        assert bundle.context.bind(arrays[:4], arrays[4:])() == BAD_DIMS


@needs_cc
def test_the_example_runs_where_the_largest_sizes_do_not_go_together(quantized, tmp_path):
    folder, program = quantized.folder, tmp_path / "example"
    subprocess.run(
        ["cc", "-Wall", "-Werror", folder / "example.c", folder / "libnet.a", "-o", program, "-lm", "-pthread"],
        check=True,
    )
    assert "float32[1, 1, 64]" in subprocess.run([program], capture_output=True, text=True, check=True).stdout


def test_verification_sees_state_that_is_not_kept(forge, monkeypatch):
    kept = sources._kept
    monkeypatch.setattr(sources, "_kept", lambda *arguments: (0, 0, *kept(*arguments)[2:]))
    with pytest.raises(OpforgeError, match="disagrees with onnxruntime on step"):
        forge.model(spelled_out_decoder(), state=KV_CACHE, dims=SIZES)


def test_a_sample_is_of_the_first_run(forge, tmp_path):
    x, at = values((2, 6)), np.array([3])
    _, y = run_onnxruntime(recurrent(), x, np.zeros((2, 4), "float32"), at)

    def built(output):
        np.savez(tmp_path / "sample.npz", input_0=x, input_1=at, output_0=output)
        files = {"net.onnx": recurrent().SerializeToString(), "sample.npz": (tmp_path / "sample.npz").read_bytes()}
        return forge.files(files, state=HIDDEN, dims={"batch": 2})

    assert "sample.npz" in built(y).manifest.verification.samples
    with pytest.raises(InputError, match='differs from "sample'):
        built(y + 1)


def test_an_output_may_be_state_and_a_port(forge):
    built = forge.model(recurrent(), state=HIDDEN, outputs=["next"], dims={"batch": 1}, output_dtype="float16")
    x = values((1, 6)) / 4
    first, _ = run_onnxruntime(recurrent(), x, np.zeros((1, 4), "float32"), np.array([0]))
    with Bundle(built.folder) as bundle:
        got = [bundle(x)[0] for _ in range(2)]
    np.testing.assert_allclose(got[1], run_onnxruntime(recurrent(), x, first, np.array([0]))[0], atol=1e-3)


@pytest.mark.parametrize(
    "options,message",
    [
        ({"state": [{"input": "hidden", "output": "next"}]}, 'no input is "hidden"'),
        ({"state": [{"input": "*h", "output": "*nxt"}]}, 'no tensor "nxt" for the input "h"; did you mean next'),
        ({"state": [{"input": "h", "output": "y"}]}, r'"h" is float32\[1, 4\], and "y" is float32\[1, 1\]'),
        ({"state": HIDDEN * 2}, "in two pairs"),
        ({"state": HIDDEN, "to": "onnx"}, "an export keeps these ports"),
        ({"state": HIDDEN, "inputs": [{"name": "h", "dtype": "float16"}]}, 'give it only a "shape"'),
    ],
)
def test_pairs_that_cannot_be_state(forge, options, message):
    with pytest.raises(InputError, match=message):
        forge.model(recurrent(), dims={"batch": 1}, **options)


def test_a_cache_with_no_max_is_refused_with_the_dims_to_send(forge):
    with pytest.raises(InputError, match=r'axis 2 of "past.key" is open; .* {"total": {"max": 2048}}'):
        forge.model(spelled_out_decoder(), state=KV_CACHE, dims={"batch": 1, "tokens": 1})


def test_a_lone_open_axis_with_no_name_is_the_batch(forge):
    model = parse_model(RECURRENT.replace("batch", "?"), w=(6, 4), u=(4, 4))
    built = forge.model(model, state=HIDDEN, inputs=[{"name": "x", "shape": [5, 6]}])
    assert built.manifest.state[0].shape == [5, 4]


def test_later_steps_are_verified_where_only_an_index_ties_a_mask_to_the_cache(forge):
    text = """g (float[n] x, float[total] gains, float[before] past) => (float y, float[total] present) {
        present = Concat<axis=0>(past, x) size = Size(present) places = Range(zero, size, one)
        own = GatherElements(gains, places) y = MatMul(own, present) }"""
    dims, state = {"n": {"max": 4}, "total": {"max": 64}}, [{"input": "past", "output": "present"}]
    samples = forge.model(parse_model(text, zero=0, one=1), state=state, dims=dims).manifest.verification.samples
    assert "step 2 (n 1, total 5, before 4)" in samples


ADDED = (
    "g (float[b, 2] x, float[other, 2] h) => (float[b, 2] y, float[{}, 2] next) {{ next = Add(h, x) y = Neg(next) }}"
)


@pytest.mark.parametrize("batch", [3, {"max": 3}])
def test_a_batch_that_only_the_output_names_does_not_grow(forge, batch):
    built, x = forge.model(parse_model(ADDED.format("b")), state=HIDDEN, dims={"b": batch}), values((3, 2))
    with Bundle(built.folder) as bundle:
        close([bundle(x)[0] for _ in range(2)], [-x, -2 * x])


def test_an_axis_that_would_stay_empty_is_refused(forge):
    with pytest.raises(InputError, match='"other" would start at 0, and the model does not make it grow'):
        forge.model(parse_model(ADDED.format("more")), state=HIDDEN, dims={"b": {"max": 3}, "more": {"max": 3}})


def test_an_input_s_default_is_where_its_state_starts(forge):
    model, x = (
        parse_model(ADDED.format("b").replace("other", "1").replace("b", "1"), h=np.float32([[5, 7]])),
        values((1, 2)),
    )
    with Bundle(forge.model(model, state=HIDDEN).folder) as bundle:
        close([bundle(x)[0] for _ in range(2)], [-x - [5, 7], -2 * x - [5, 7]])
