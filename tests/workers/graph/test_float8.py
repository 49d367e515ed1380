"""float8 between QuantizeLinear and DequantizeLinear, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from opforge.errors import InputError
from tests.support.building import assert_identical, parse_model, values
from workers.graph.float8 import FLOAT8_NAMES


@pytest.mark.parametrize("saturate", [1, 0])
@pytest.mark.parametrize("dtype", FLOAT8_NAMES)
def test_every_value_every_tie_and_their_neighbours(forge, dtype, saturate):
    table = np.arange(256, dtype="uint8").view(dtype).astype("float32")
    steps = np.unique(table[np.isfinite(table)])
    past = steps[-1] + (steps[-1] - steps[-2]) / 2
    points = np.concatenate([table, (steps[1:] + steps[:-1]) / 2, np.float32([past, -past, 1e30, -np.inf, -1e-30])])
    x = np.concatenate([points, *(np.nextafter(points, np.float32(side)) for side in (-np.inf, np.inf))])
    nodes = f"q = QuantizeLinear<saturate={saturate}>(x, one, zero) y = DequantizeLinear(q, one, zero)"
    model = parse_model(f"net (float[{x.size}] x) => (y) {{ {nodes} }}", one=np.float32(1), zero=np.zeros((), dtype))
    most = float(ml_dtypes.finfo(dtype).max) if saturate else np.inf
    assert_identical(forge.model(model)(x), x.clip(-most, most).astype(dtype).astype("float32"))


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_a_product_of_float8_with_a_scale_for_each_column(forge, to):
    dtype, x, scales = "float8_e4m3fn", values((3, 8)), np.float32([0.5, 0.1, 2, 0.03])
    w = values((8, 4), seed=1).astype(dtype)
    model = parse_model(
        """net (float[3,8] x) => (y) {
            q = QuantizeLinear(x, step, zero) a = DequantizeLinear(q, step, zero)
            b = DequantizeLinear<axis=1>(w, scales) y = MatMul(a, b) }""",
        step=np.float32(0.25),
        zero=np.zeros((), dtype),
        w=w,
        scales=scales,
    )
    built = forge.model(model, to=to)
    assert built.manifest.verification.status == "passed"
    want = (x * 4).astype(dtype).astype("float32") / 4 @ (w.astype("float32") * scales)
    np.testing.assert_allclose(built(x), want, 1e-5, 1e-5)


def test_a_port_of_float8_is_refused(forge):
    model = parse_model("net (float[4] x) => (y) { y = Cast<to=17>(x) }")
    with pytest.raises(InputError, match="float8_e4m3fn"):
        forge.model(model)
