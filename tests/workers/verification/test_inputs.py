"""Verification's inputs are ones that the model can get, and that tell a right build from a wrong one."""

from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest

from opforge import OpforgeError
from tests.support.building import parse_model, run_onnxruntime
from tests.support.passes import as_read
from tests.workers.verification.helpers import detector, quantised_classifier, verified
from workers.verification.oracles import find_oracle
from workers.verification.random_inputs import Unmoved
from workers.verification.uploaded import Sample


def drawn(forge, text, **weights):
    """Each input's draws, stacked."""
    recipe = find_oracle(as_read(forge, parse_model(text, **weights)), Path(mkdtemp(dir=forge.root))).recipe
    random = np.random.default_rng(0)
    draws = [recipe.draw(kind, random) for kind in ("signed", "positive", "pixel pattern") * 4]
    return [np.stack(each) for each in zip(*draws, strict=True)]


def test_tokens_cover_their_tables_and_a_mask_pads_on_the_right(forge):
    text = """g (int64[2,16] ids, int64[2,16] types, int64[2,16] seen) => (y) {
        a = Gather(words, ids) b = Gather(kinds, types) c = Add(a, b) u = Unsqueeze(seen, last) f = Cast<to=1>(u)
        hidden = Sub(one, f) shut = Mul(hidden, huge) y = Add(c, shut) }"""
    constants = {"last": [2], "one": np.float32(1), "huge": np.float32(-1e4)}
    ids, types, seen = drawn(forge, text, words=(100, 4), kinds=(2, 4), **constants)
    assert (ids.min() < 5, 95 < ids.max() < 100) == (True, True)
    assert set(types.flat) == set(seen.flat) == {0, 1}
    assert seen[..., 0].all()
    assert (np.diff(seen) <= 0).all()


@pytest.mark.parametrize("dtype", ["float", "int32"])
def test_an_input_that_is_called_a_mask_is_one(forge, dtype):
    (mask,) = drawn(forge, f"g ({dtype}[3,8] attention_mask) => (y) {{ y = Neg(attention_mask) }}")
    assert set(mask.flat) == {0, 1}


def test_a_setting_takes_the_values_that_it_is_compared_with(forge):
    text = "g (int64 rate) => (y) { a = Equal(rate, low) b = Equal(rate, high) y = Or(a, b) }"
    assert set(drawn(forge, text, low=8000, high=16000)[0].flat) == {8000, 16000}


def test_amounts_take_both_signs_and_counts_do_not(forge):
    text = "g (int32[6] x, int64[1] n) => (y) { a = Abs(x) y = Tile(a, n) }"
    assert drawn(forge, text)[1].min() > 0
    assert drawn(forge, "g (int32[6] x) => (y) { y = Abs(x) }")[0].min() < 0


def test_an_input_is_found_that_a_sure_classifier_answers_differently(forge):
    model = quantised_classifier(bias=16)
    assert "searched" in verified(forge, model, lambda inputs: run_onnxruntime(model, *inputs)).samples
    with pytest.raises(OpforgeError, match="on searched inputs"):
        verified(forge, model, lambda _: [np.int8([[127, -128]])])


def test_a_detector_that_no_input_sets_off_is_not_called_verified(forge):
    verification = forge.model(detector(least=2), to="onnx").manifest.verification
    assert (verification.status, "a fixed answer would pass" in verification.reason) == ("not_run", True)


def test_a_sample_with_the_same_answer_does_not_verify_a_fixed_one(forge):
    model, x = quantised_classifier(bias=60), np.zeros((1, 3, 12, 12), "int8")
    answer = run_onnxruntime(model, x)
    with pytest.raises(Unmoved):
        verified(forge, model, lambda _: answer, Sample("sample.npz", [x], answer))


def test_a_picture_or_a_number_that_only_looks_like_a_mask_is_none(forge):
    for port in ("float[3,8] masked_image", "float[1,1,8,8] mask_input"):
        assert len(set(drawn(forge, f"g ({port}) => (y) {{ y = Neg({port.split()[1]}) }}")[0].flat)) > 2
    (ids,) = drawn(forge, "g (int64[16] ids) => (y) { m = Cast<to=9>(ids) s = Mul(ids, ids) y = Where(m, s, ids) }")
    assert {0, 1, 5} <= set(ids.flat)
