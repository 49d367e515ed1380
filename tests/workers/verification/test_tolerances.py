"""Right outputs pass, and outputs that only look right beside a mask, a coarse step or a tie do not."""

import numpy as np
import onnxruntime
import pytest

from opforge import InputError
from tests.support.building import parse_model, run_onnxruntime, values
from tests.workers.verification.helpers import quantised_classifier, with_sample


def passes(forge, model, inputs, outputs):
    try:
        return with_sample(forge, model, inputs, outputs, to="onnx").samples[-1] == "sample.npz"
    except InputError as error:
        assert (error.code, 'differs from "sample.npz"' in error.message) == ("verification_failed", True)
        return False


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e38, -np.inf])
@pytest.mark.parametrize("kept", [1, 5, 63])
@pytest.mark.parametrize("step", ["Where(keep, t, mask)", "Where(keep, zero, mask) y = Add(y0, t)"])
def test_a_mask_widens_no_other_values_tolerance(forge, mask, kept, step):
    text = f"g (float[64] x, bool[64] keep) => (y) {{ t = Tanh(x) {'y0' if 'y0' in step else 'y'} = {step} }}"
    model, inputs = parse_model(text, mask=np.float32(mask), zero=np.float32(0)), [values(64), np.arange(64) < kept]
    (right,) = run_onnxruntime(model, *inputs)
    assert passes(forge, model, inputs, [right])
    assert not passes(forge, model, inputs, [np.where(inputs[1], right * 1.01, right)])


def test_a_column_of_scores_is_not_judged_by_the_boxes_beside_it(forge):
    model = parse_model("g (float[100,5] x) => (y) { s = Sigmoid(x) y = Mul(s, k) }", k=np.float32([640] * 4 + [1]))
    (right,) = run_onnxruntime(model, x := values((100, 5)))
    assert passes(forge, model, [x], [right])
    assert not passes(forge, model, [x], [right + np.float32([0, 0, 0, 0, 0.005])])


@pytest.mark.parametrize(("dtype", "step", "too_far"), [("int16", 2**-15, 1.002), ("int8", 2**-7, 1.04)])
@pytest.mark.parametrize("ending", ["Identity(d)", "Mul(d, three)"])
def test_a_quantised_output_is_judged_in_its_own_steps(forge, dtype, step, too_far, ending):
    text = f"""g (float[200] x) => (y) {{
        t = Tanh(x) q = QuantizeLinear(t, s, z) d = DequantizeLinear(q, s, z) y = {ending} }}"""
    model = parse_model(text, s=np.float32(step), z=np.zeros((), dtype), three=np.float32(3))
    (right,) = run_onnxruntime(model, x := values(200))
    one_step_off = right + np.float32(step * (3 if "three" in ending else 1)) * (np.arange(200) % 50 == 0)
    assert passes(forge, model, [x], [one_step_off])
    assert not passes(forge, model, [x], [right * too_far])


def test_measured_noise_widens_a_tolerance_only_up_to_its_cap(forge):
    text = """g (float[200] x) => (y) {
        q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) e = Mul(d, gain) y = Sin(e) }"""
    model, x = parse_model(text, s=np.float32(1 / 64), gain=np.float32(100)), np.abs(values(200))
    assert passes(forge, model, [x], run_onnxruntime(model, x))
    assert not passes(forge, model, [x], run_onnxruntime(model, x + np.float32(1 / 256)))


def test_a_quantised_networks_sample_from_another_input_fails(forge):
    model, x = quantised_classifier(), values((1, 3, 12, 12), "int8")
    (right,) = run_onnxruntime(model, x)
    assert passes(forge, model, [x], [right])
    assert not passes(forge, model, [x], [right[:, ::-1]])


def test_only_ties_may_change_places(forge):
    model = parse_model("g (float[40] x) => (v, i) { t = Tanh(x) v, i = TopK(t, k) }", k=[20])
    x = np.linspace(-1, 1, 40, dtype="float32")
    x[30], x[25] = x[31], np.nextafter(x[26], np.float32(0))
    scores, indices = run_onnxruntime(model, x)

    def swapped(a, b):
        order = np.arange(20)
        order[[a, b]] = b, a
        return scores[order], indices[order]

    assert passes(forge, model, [x], swapped(8, 9))
    assert passes(forge, model, [x], swapped(13, 14))
    for a, b in ((0, 19), (3, 4)):
        assert not passes(forge, model, [x], swapped(a, b))
        assert not passes(forge, model, [x], [swapped(a, b)[0], indices])
        assert not passes(forge, model, [x], [scores, swapped(a, b)[1]])


def test_a_class_map_may_differ_only_at_ties(forge):
    model = parse_model("g (float[3,4000] x) => (y) { t = Exp(x) y = ArgMax<keepdims=0>(t) }")
    x = values((3, 4000))
    x[:, 0] = 1, 1, 0
    (right,) = run_onnxruntime(model, x)
    assert passes(forge, model, [x], [np.concatenate([[1], right[1:]])])
    assert not passes(forge, model, [x], [np.concatenate([right[:-1], (right[-1:] + 1) % 3])])


def test_inputs_on_which_rounding_alone_upsets_a_model_verify_nothing(forge):
    text = "g (float[500] x) => (y) { a = Sin(x) b = Exp(a) c = Mul(b, huge) y = Sin(c) }"
    verification = forge.model(parse_model(text, huge=np.float32(1e7))).manifest.verification
    assert (verification.status, "last bits" in verification.reason) == ("not_run", True)


@pytest.mark.parametrize(
    "mask",
    [-1e4 * np.arange(1, 49), -1e9 * (np.arange(48) // 4 + 1), np.repeat([-1e8, -1e9], [4, 44]), np.full(48, -100)],
    ids=["a ramp", "many sizes", "two sizes", "a small one"],
)
def test_masks_of_other_shapes_widen_no_tolerance(forge, mask):
    model = parse_model("g (float[64] x, float[64] b) => (y) { t = Tanh(x) y = Add(t, b) }")
    inputs = [values(64), np.float32([0] * 16 + list(mask))]
    (right,) = run_onnxruntime(model, *inputs)
    assert passes(forge, model, inputs, [right])
    assert not passes(forge, model, inputs, [right + np.float32(0.005) * (inputs[1] == 0)])


def test_a_tie_excuses_only_what_is_tied(forge):
    model = parse_model("g (float[10] x) => (i) { t = Exp(x) v, i = TopK(t, k) }", k=[5])
    x = np.float32([3, 3, 2, 2, 1, 1, 0, 0, 0, -9])
    assert passes(forge, model, [x], [np.int64([1, 0, 3, 2, 5])])
    for wrong in ([4, 3, 2, 1, 0], [0, 1, 2, 3, 9], [12345, 1, 2, 3, 4]):
        assert not passes(forge, model, [x], [np.int64(wrong)])


def test_any_of_a_great_many_tied_values_may_be_chosen(forge):
    model = parse_model("g (float[300] x) => (i) { t = Exp(x) v, i = TopK(t, k) }", k=[3])
    assert passes(forge, model, [np.full(300, 0.5, "float32")], [np.int64([299, 7, 150])])


def test_each_channel_is_judged_in_its_own_steps(forge):
    text = """g (float[2,100] x) => (y) {
        t = Mul(x, k) q = QuantizeLinear<axis=0>(t, s, z) y = DequantizeLinear<axis=0>(q, s, z) }"""
    model = parse_model(text, s=np.float32([1, 1e-3]), z=np.int8([0, 0]), k=np.float32([[30], [0.03]]))
    x = values((2, 100))
    x[0, 0] = 0.35
    (right,) = run_onnxruntime(model, x)
    assert passes(forge, model, [x], [right + np.pad(np.float32([[1]]), [(0, 1), (0, 99)])])
    assert not passes(forge, model, [x], [right * np.float32([[1], [-1]])])


def test_not_every_value_may_be_a_step_off(forge):
    model = parse_model("g (float[200] x) => (y) { t = Sigmoid(x) y = QuantizeLinear(t, s) }", s=np.float32(1))
    assert not passes(forge, model, [x := values(200)], [1 - run_onnxruntime(model, x)[0]])


def test_a_sample_from_a_default_session_that_rounds_activations_passes(forge):
    text = "g (float[4,256] x) => (y) { w = DequantizeLinear<axis=0, block_size=32>(q, s) y = MatMul(x, w) }"
    model, x = parse_model(text, q=values((256, 64), "int8"), s=np.full((8, 64), 0.01, "float32")), values((4, 256))
    (sample,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    assert passes(forge, model, [x], [sample])
    assert not passes(forge, model, [x], [sample * np.float32(1.01)])


def test_the_root_of_what_cancels_passes(forge):
    text = """g (float[32,64] x) => (y) { t = Transpose(x) p = MatMul(x, t) q = ReduceSumSquare(x, one) r = Transpose(q)
        s = Add(q, r) u = Add(p, p) d = Sub(s, u) e = Relu(d) y = Sqrt(e) }"""
    assert forge.model(parse_model(text, one=[1])).manifest.verification.status == "passed"


def test_integer_sums_that_cancel_are_not_held_to_the_oracles_rounding(forge):
    text = """g (uint8[4096, 8] x) => (y) {
        a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, t) y = MatMul(a, b) }"""
    w = np.int8([[3], [-2], [1], [3], [-1], [2], [-3], [1]])
    model = parse_model(text, w=w, s=np.float32(0.37), t=np.float32(0.93), z=np.uint8(128))
    x = np.random.default_rng(0).integers(0, 256, (4096, 8), "uint8")
    sums = (x.astype(int) - 128) @ w
    assert (run_onnxruntime(model, x)[0][sums == 0] != 0).any()
    built = forge.files({"net.onnx": model.SerializeToString()})
    assert built.manifest.verification.status == "passed"
    np.testing.assert_allclose(built(x), sums * (0.37 * 0.93), 1e-6)
