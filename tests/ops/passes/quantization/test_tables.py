import numpy as np
import pytest

from tests.support.building import assert_identical, parse_model, run_onnxruntime

EVERY_BYTE = np.resize(np.arange(256, dtype="uint8"), 2048)


def grids(*scales):
    return dict(zip("stu", np.float32(scales), strict=True)) | {"z": np.uint8(128)}


@pytest.mark.parametrize("outputs", ["y", "q", "y, p, q"])
@pytest.mark.parametrize(
    ("first", "second", "scales"),
    [
        ("Erf(a)", "Add(c, one)", (0.01, 2 / 255, 2 / 255)),
        ("Abs(a)", "Add(a, c)", (0.0871, 0.0848, 0.0724)),
        ("Relu(a)", "Add(a, c)", (0.0791, 0.0497, 0.0886)),
    ],
    ids=["a tie at every value", "a rare tie", "a rare tie among cheap ops"],
)
def test_a_table_rounds_as_the_graph_does_whichever_integers_are_outputs(forge, first, second, scales, outputs):
    text = f"""g (uint8[2048] x) => ({outputs}) {{
        a = DequantizeLinear(x, s, z) b = {first} p = QuantizeLinear(b, t, z) c = DequantizeLinear(p, t, z)
        d = {second} q = QuantizeLinear(d, u, z) e = DequantizeLinear(q, u, z)
        f = Neg(e) y = QuantizeLinear(f, u, z) }}"""
    model = parse_model(text, **grids(*scales), one=np.float32(1))
    results = np.atleast_2d(forge.model(model, verify=False)(EVERY_BYTE))
    assert_identical(results, np.stack(run_onnxruntime(model, EVERY_BYTE)))
