"""Right outputs pass, and outputs that only look right beside a mask, a coarse step or a tie do not."""

import numpy as np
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
