"""TFLite's ops, one at a time."""

import pytest

from tests.support.formats.tflite_cases import ELEMENTWISE, LAYERS, MOVES, REDUCTIONS

CASES = LAYERS | ELEMENTWISE | REDUCTIONS | MOVES


@pytest.mark.parametrize("name", CASES)
def test_mapping(forge, name):
    CASES[name].check(forge, to="onnx", verify=False)
