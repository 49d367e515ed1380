"""Ops that a runtime gets wrong as they are written, and runtimes that fail."""

import os
import signal
import time

import numpy as np
import pytest

from opforge import InputError, OpforgeError
from opforge.specs import Limits
from tests.support.building import Forge, assert_identical, parse_model, run_onnxruntime, values
from workers.build import Builder
from workers.exporters import openvino_ir

BOTH = pytest.mark.parametrize("to", ["onnx", "openvino"])


@BOTH
def test_a_sure_class_keeps_the_digits_of_its_log_probability(forge, to):
    x = np.float32([[0, -18, -19], [-5, 1, -7], [2, 2, -np.inf]])
    text = 'g (float[3,3] x) => (y, loss) { y = LogSoftmax(x) loss = SoftmaxCrossEntropyLoss<reduction="none">(x, at) }'
    y, loss = forge.model(parse_model(text, at=[0, 1, 0]), to=to)(x)
    want = x - np.logaddexp.reduce(x.astype("float64"), 1, keepdims=True)
    np.testing.assert_allclose(y, want, 1e-5)
    np.testing.assert_allclose(loss, -want[range(3), [0, 1, 0]], 1e-5)


@BOTH
@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_static_cache_is_written_in_an_older_opset(forge, to, mode):
    text = f'g (float[2,3,9,2] x, float[2,3,2,2] new) => (y) {{ y = TensorScatter<mode="{mode}">(x, new, at) }}'
    x, new, start = values((2, 3, 9, 2)), values((2, 3, 2, 2), seed=1), 7 if mode == "linear" else 8
    want = x.copy()
    want[0, :, 1:3], want[1][:, [start, (start + 1) % 9]] = new
    assert_identical(forge.model(parse_model(text, 24, at=[1, start]), to=to)(x, new), want)


@BOTH
def test_a_hamming_window_keeps_the_coefficients_of_its_opset(forge, to):
    model = parse_model("g (float[8] x) => (y) { w = HammingWindow<periodic=0>(n) y = Mul(x, w) }", 29, n=8)
    np.testing.assert_allclose(forge.model(model, to=to)(np.ones(8, "float32")), np.hamming(8), 1e-5)


@BOTH
def test_an_stft_may_lack_its_last_axis(forge, to):
    x, model = values((2, 16)), parse_model("g (float[2,16] x) => (y) { y = STFT(x, n, , n) }", n=8)
    want = np.fft.rfft(x.reshape(2, 2, 8))
    np.testing.assert_allclose(forge.model(model, to=to)(x), np.stack([want.real, want.imag], -1), atol=1e-5)


@BOTH
def test_a_branch_may_be_meant_for_other_shapes(forge, to):
    text = """g (float[1,1,4] x, int64 rate) => (y) { c = Equal(rate, k) y = If(c) <
        then_branch = a () => (float[1,1] u) { p = Conv(x, long) u = Squeeze(p, last) },
        else_branch = b () => (float[1,1] v) { q = Conv(x, short) v = Squeeze(q, last) }> }"""
    model = parse_model(text, k=16000, last=[2], long=np.ones((1, 1, 4), "float32"), short=(1, 1, 2))
    assert forge.model(model, to=to)(np.float32([[[1, 2, 3, 4]]]), np.array(16000)).tolist() == [[10]]


@BOTH
def test_a_pooling_that_onnx_and_the_runtimes_disagree_on_is_refused(forge, to):
    pool = "AveragePool<kernel_shape=[2], dilations=[2], strides=[2], ceil_mode=1, count_include_pad=1>"
    with pytest.raises(InputError, match="ceil_mode takes past the padding"):
        forge.model(parse_model(f"g (float[1,1,6] x) => (y) {{ y = {pool}(x) }}"), to=to)


@BOTH
def test_a_pad_may_crop_past_the_other_end(forge, to):
    built = forge.model(parse_model("g (float[3] x) => (y) { y = Pad(x, p, v) }", p=[-4, 3], v=np.float32(7)), to=to)
    assert built(np.float32([1, 2, 3])).tolist() == [7, 7]


def test_openvino_gives_the_infinite_maximum_of_a_masked_row(forge):
    model = parse_model("g (float[3,2] x) => (y, z) { y = ReduceMax(x, last) z = ReduceMin(x, last) }", last=[1])
    x = np.float32([[-np.inf, -np.inf], [np.inf, np.inf], [-np.inf, np.finfo("float32").min]])
    most, least = forge.model(model, to="openvino")(x)
    assert_identical(most, x.max(1, keepdims=True))
    assert_identical(least, x.min(1, keepdims=True))


@pytest.mark.parametrize(("threshold", "kept"), [(0, [0, 2]), (0.25, [0, 1, 2])])
def test_openvino_keeps_a_box_whose_overlap_equals_the_threshold(forge, threshold, kept):
    text = "g (float[1,3,4] boxes, float[1,1,3] scores) => (y) { y = NonMaxSuppression(boxes, scores, most, overlap) }"
    built = forge.model(parse_model(text, most=[3], overlap=np.float32([threshold])), to="openvino")
    got = built(np.float32([[[0, 0, 2, 2], [0, 0, 1, 1], [5, 5, 6, 6]]]), np.float32([[[3, 2, 1]]]))
    assert got[:, 2].tolist() == kept


def test_openvino_gives_an_empty_range_and_unsorted_uniques(forge):
    text = "g (int32 n, float[6] x) => (r, u) { r = Range(five, n, one) u = Unique<sorted=0>(x) }"
    built = forge.model(parse_model(text, five=np.int32(5), one=np.int32(1)), to="openvino")
    assert [each.tolist() for each in built(np.array(2, "int32"), np.float32([2, 1, 1, 4, 3, 4]))] == [[], [2, 1, 4, 3]]


def test_openvino_transforms_real_signals_along_any_axis(forge):
    text = """g (float[2,3,7,1] x) => (half, back, longer) {
        half = DFT<onesided=1>(x, , at) back = DFT<onesided=1, inverse=1>(half, seven, at) longer = DFT(x, nine) }"""
    x = values((2, 3, 7, 1))
    half, back, longer = forge.model(parse_model(text, at=2, seven=7, nine=9), to="openvino")(x)
    np.testing.assert_allclose(half @ [1, 1j], np.fft.rfft(x[..., 0]), atol=1e-5)
    np.testing.assert_allclose(back, x, atol=1e-5)
    np.testing.assert_allclose(longer @ [1, 1j], np.fft.fft(x[..., 0].astype("float64"), 9), 1e-5, 1e-5)


def test_openvino_resizes_with_the_attributes_that_it_lacks(forge):
    nodes = """a = Resize<mode="linear", antialias=1>(x, , scales)
        b = Resize<mode="cubic", exclude_outside=1>(x, , scales)
        c = Resize<axes=[2, 3], keep_aspect_ratio_policy="not_larger">(x, , , sizes)"""
    text = f"g (float[N,2,12,W] x) => (a, b, c) {{ {nodes} }}"
    model, x = parse_model(text, scales=np.float32([1, 1, 0.25, 0.5]), sizes=[6, 9]), values((2, 2, 12, 10))
    built = forge.model(model, to="openvino", inputs=[{"name": "x", "shape": [None, 2, 12, 10]}])
    for got, want in zip(built(x), run_onnxruntime(model, x), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
    with pytest.raises(InputError, match='OpenVINO has no "antialias" for integers or dynamic sizes'):
        forge.model(model, to="openvino")


def test_openvino_quantises_by_the_true_quotient(forge):
    scale = np.float32(5 / 255)
    model = parse_model("g (float[768] x) => (y) { y = QuantizeLinear(x, s, z) }", s=scale, z=np.int8(0))
    ties = (np.arange(-128, 128, dtype="float32") + 0.5) * scale
    x = np.concatenate([ties, np.nextafter(ties, 9), np.nextafter(ties, -9)])
    assert_identical(forge.model(model, to="openvino")(x), np.rint(x / scale).clip(-128, 127).astype("int8"))


def test_float64_ports_are_refused_for_openvino_until_they_are_cast(forge):
    model, inputs = parse_model("g (double[2] x) => (y) { y = Add(x, x) }"), [{"name": "x", "dtype": "float32"}]
    with pytest.raises(InputError, match='"x" is float64; if that is enough, set its "dtype"'):
        forge.model(model, to="openvino")
    with pytest.raises(InputError, match='"y" is float64; if that is enough, set "output_dtype"'):
        forge.model(model, to="openvino", inputs=inputs)
    assert forge.model(model, to="openvino", inputs=inputs, output_dtype="float32")(np.float32([1, 2])).tolist() == [
        2,
        4,
    ]


def fail():
    raise ValueError("out of order")


FAULTS = {
    "out of order": fail,
    "it crashed": lambda: signal.signal(signal.SIGSEGV, signal.SIG_DFL) or os.kill(os.getpid(), signal.SIGSEGV),
    "exit status 3": lambda: os._exit(3),
    "no answer in 1 s": lambda: time.sleep(60),
}


@pytest.mark.parametrize("stage", ["load", "run"])
@pytest.mark.parametrize("said", FAULTS)
def test_a_fault_of_the_runtime_is_a_422(tmp_path, monkeypatch, stage, said):
    def load(path, is_optimized=False):
        if is_optimized and stage == "load":
            FAULTS[said]()
        return lambda inputs: FAULTS[said]()

    monkeypatch.setattr("workers.exporters.onnx_file.onnxruntime_run", load)
    forge = Forge(tmp_path)
    forge.builder = Builder(tmp_path, Limits(build_timeout_seconds=3))
    with pytest.raises(InputError, match=f"ONNX Runtime does not .*{said}"):
        forge.model(parse_model("g (float[2] x) => (y) { y = Abs(x) }"), to="onnx")


def test_inner_tensors_that_the_oracle_cannot_take_are_a_422(forge, monkeypatch):
    def runner(path, names):
        run = real_runner(path, names)
        return lambda inputs: [np.resize(each, 2 + at) for at, each in enumerate(run(inputs))]

    real_runner = openvino_ir._runner
    monkeypatch.setattr(openvino_ir, "_runner", runner)
    model = parse_model("g (float[2] x) => (y) { e = Exp(x) f = Floor(e) y = Add(f, x) }")
    with pytest.raises(InputError, match=r"OpenVINO does not compute .* inner tensors"):
        forge.model(model, to="openvino")


def test_a_runtime_that_is_killed_is_no_fault_of_the_model(forge, monkeypatch):
    monkeypatch.setattr("workers.exporters.openvino_ir._runner", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(OpforgeError, match="was killed") as failure:
        forge.model(parse_model("g (float[2] x) => (y) { y = Abs(x) }"), to="openvino")
    assert failure.value.code == "build_crashed"
