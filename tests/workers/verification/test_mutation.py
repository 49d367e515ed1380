"""Faults are planted in builds, and verification must fail them."""

from functools import partial

import numpy as np
import pytest

from benchmarks.mutation.trials import stand_in, trials
from opforge.specs import ConvertOptions
from ops.requests import canonical_convert_options
from tests.support.building import HOST, values
from tests.support.passes import as_read
from tests.workers.verification.helpers import classifier, detector, quantised_classifier

PICTURE = values((1, 3, 12, 12))
BYTES = np.int8(PICTURE * 30)
NETWORKS = {
    "softmax": (classifier(), PICTURE),
    "saturated softmax": (classifier(bias=60, gain=3), PICTURE * 8),
    "class": (classifier("y = ArgMax<axis=1>(logits)"), PICTURE),
    "top scores": (classifier("p = Softmax(logits) y, i = TopK(p, k)", k=[2]), PICTURE),
    "int8": (quantised_classifier(gain=0.5), BYTES),
    "detector": (detector(0.9), PICTURE),
}


def missed(found):
    return [each for each in found if each.status != ("passed" if each.fault == "none" else "failed")]


@pytest.mark.parametrize("name", NETWORKS)
def test_every_harmful_fault_is_caught(forge, name):
    model, x = NETWORKS[name]
    found = list(trials(as_read(forge, model), [x], partial(stand_in, [x]), draws=3, seed=0))
    assert (missed(found), len(found) > 1) == ([], True)


def test_faults_are_caught_in_real_libraries(forge):
    registry = forge.builder.registry
    options = canonical_convert_options(ConvertOptions(), ["net.onnx"], registry, HOST)

    def make(model, scratch):
        return forge.builder.make(options, model, scratch).start

    found = list(trials(as_read(forge, quantised_classifier(layers=2, gain=0.5)), [BYTES], make, draws=1, seed=1))
    assert (missed(found), len(found) > 3) == ([], True)
