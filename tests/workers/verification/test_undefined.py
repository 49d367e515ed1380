"""Where a NaN or a cast leaves values undefined, right builds pass, and the other values are still checked."""

import numpy as np
import pytest

from opforge import OpforgeError
from tests.support.building import parse_model, run_onnxruntime
from tests.workers.verification.helpers import verified

RIGHT = {
    "a quantiser": "l = Log(x) q = QuantizeLinear(l, s, z) y = DequantizeLinear(q, s, z)",
    "a reduction": "a = Acos(x) y = ReduceMin(a, one)",
    "an index": "l = Log(x) c = Cast<to=7>(l) y = Abs(c)",
    "a lone cast": "y = Cast<to=12>(x)",
}


@pytest.mark.parametrize("body", RIGHT.values(), ids=RIGHT)
def test_a_right_build_passes(forge, body):
    model = parse_model(f"g (float[8,16] x) => (y) {{ {body} }}", s=np.float32(0.05), z=np.int8(0), one=[1])
    assert forge.model(model).manifest.verification.status == "passed"


@pytest.mark.parametrize(
    "text",
    [
        "g (float[64] x) => (a, b) { a = Log(x) b = Relu(x) }",
        "g (float[64] x, float[64] v) => (y) { a = Sqrt(v) b = Relu(x) y = Div(b, a) }",
    ],
)
def test_a_nan_excuses_no_other_value(forge, text):
    faulty = parse_model(text.replace("Relu", "Abs"))
    with pytest.raises(OpforgeError, match="on signed inputs"):
        verified(forge, parse_model(text), lambda inputs: run_onnxruntime(faulty, *inputs))


def test_a_network_that_gives_only_nan_is_not_called_verified(forge):
    text = "g (float[4,16] kelvin) => (y) { a = Sub(kelvin, k) l = Log(a) y = MatMul(l, w) }"
    model = parse_model(text, k=np.float32(1000), w=(16, 8))
    assert forge.model(model, to="onnx").manifest.verification.status == "not_run"


def test_an_export_that_draws_random_numbers_is_built_and_not_called_verified(forge):
    model = parse_model("g (float[64] x) => (y) { n = RandomNormalLike(x) y = Add(x, n) }")
    verification = forge.model(model, to="onnx").manifest.verification
    assert (verification.status, "random numbers" in verification.reason) == ("not_run", True)
