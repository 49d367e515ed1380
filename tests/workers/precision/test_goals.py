"""`accuracy`, and the figures that it is judged by."""

import numpy as np
import pytest
from pydantic import ValidationError

from opforge import ConvertOptions
from opforge.errors import InputError
from tests.support.building import parse_model
from tests.workers.precision.helpers import build, cosine, one_fragile_layer, samples, source_outputs
from workers.precision.metrics import Distance

MODEL, XS = one_fragile_layer(), samples(40, 2, 16)
WANT = source_outputs(MODEL, XS)


def lowered(forge, arrays=XS, to="onnx", **goal):
    return build(forge, MODEL, arrays, to=to, precision="int8", accuracy=goal or None)


def test_the_error_of_each_layer_shows_where_it_arises(forge):
    accuracy = lowered(forge).manifest.accuracy
    assert accuracy.outputs[0].cosine < 0.9
    assert [each.error > 0.3 for each in accuracy.layers] == [False, True, True, True]


@pytest.mark.parametrize("to", ["native", "onnx"])
def test_only_the_harmful_layer_stays_in_float(forge, to):
    built = lowered(forge, to=to, min_cosine=0.999)
    assert built.manifest.accuracy.float_nodes == ["fragile"]
    assert [each.precision for each in built.manifest.accuracy.layers] == ["int8", "float", "int8", "int8"]
    assert 0.999 <= cosine(list(map(built, XS)), WANT) < 0.999999


def test_a_stricter_goal_keeps_more_layers_in_float(forge):
    built = lowered(forge, min_cosine=0.9999999)
    assert built.manifest.accuracy.float_nodes == ["first", "fragile", "third", "last"]
    assert cosine(list(map(built, XS)), WANT) >= 0.9999999


def test_top1_is_judged_on_the_labels(forge):
    labels = WANT.argmax(-1)
    labels[:10] = WANT[:10].argmin(-1)
    built = lowered(forge, {"input_0": XS, "labels": labels}, max_top1_drop=0.1)
    accuracy = built.manifest.accuracy
    assert (accuracy.source_top1, accuracy.float_nodes) == (0.75, ["fragile"])
    assert accuracy.top1 == np.mean(np.argmax(list(map(built, XS)), -1) == labels) >= 0.65


def test_with_no_labels_every_changed_answer_is_a_drop(forge):
    built = lowered(forge, max_top1_drop=0.1)
    agreement = np.mean(np.argmax(list(map(built, XS)), -1) == WANT.argmax(-1))
    assert built.manifest.accuracy.outputs[0].top1_agreement == agreement >= 0.9


@pytest.mark.parametrize("precision", ["int8", None])
def test_a_goal_that_floats_miss_too_fails_the_job(forge, precision):
    arrays = {"input_0": XS, "output_0": WANT + samples(40, 2, 16, seed=1)}
    with pytest.raises(InputError, match=r'the cosine of "y" is 0\.\d+, under 0\.99') as caught:
        build(forge, MODEL, arrays, to="onnx", precision=precision, accuracy={"min_cosine": 0.99})
    assert caught.value.code == "accuracy_not_reached"
    assert caught.value.details["accuracy"]["outputs"][0]["cosine"] == pytest.approx(cosine(WANT, arrays["output_0"]))


def test_top1_needs_classes(forge):
    model = parse_model("net (float[2,16] x) => (y) { y = MatMul(x, w) }", w=(16, 1))
    with pytest.raises(InputError, match="has no classes"):
        build(forge, model, XS, to="onnx", precision="int8", accuracy={"max_top1_drop": 0.01})


@pytest.mark.parametrize("goal", [{}, {"min_cosine": 1.5}, {"max_top1_drop": -0.1}, {"cosine": 0.9}, 0.99])
def test_malformed_goals(goal):
    with pytest.raises(ValidationError):
        ConvertOptions.model_validate({"accuracy": goal})


@pytest.mark.parametrize(
    ("got", "want", "figures"),
    [
        ([0, 0], [0, 0], (1, 0)),
        ([0, 0], [3, 4], (0, 4)),
        ([3, 4, -np.inf, np.nan], [4, 3, -np.inf, np.nan], (24 / 25, 1)),
        ([np.nan, 0], [0, 1], (0, np.finfo("float32").max)),
        ([[3, 0]], [[3, 0], [0, 4]], (3 / 5, 4)),
    ],
)
def test_figures_are_finite_whatever_the_outputs_hold(got, want, figures):
    distance = Distance()
    distance.add(np.float32(got), np.float32(want))
    assert (distance.cosine, distance.max_error) == pytest.approx(figures)
