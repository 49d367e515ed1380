import numpy as np
import pytest

from tests.support.passes import compiled_to


@pytest.mark.parametrize(
    ("shape", "limit", "stored"),
    [((128, 64), 128, ("int8", 8192)), ((128, 64), 8, ("uint8", 4096)), ((512, 16), 8, ("float32", 32768))],
    ids=["bytes", "two to a byte", "too narrow"],
)
def test_weights_beside_floats_are_stored_in_the_bits_that_they_need(forge, shape, limit, stored):
    text = f"g (float[2, {shape[0]}] x) => (y) {{ b = DequantizeLinear(w, s) y = MatMul(x, b) }}"
    w = np.random.default_rng(0).integers(-limit, limit, shape).astype("int8")
    graph = compiled_to(forge, "keep-weights-small", text, w=w, s=np.float32(0.1)).graph
    constants = [x for call in graph.calls for x in call.inputs if x.value is not None and x.size > 1]
    assert [(x.dtype, x.nbytes) for x in constants] == [stored]
