"""Calls whose results nothing reads are dropped."""

from tests.support.passes import compiled_to


def test_a_call_that_only_gave_a_shape_is_dropped(forge):
    text = "g (float[2,3] x) => (y) { e = Exp(x) s = Shape(e) n = Neg(x) y = Reshape(n, s) }"
    before, after = (compiled_to(forge, last, text).graph.calls for last in ("lower", "eliminate-dead-code"))
    assert ([call.name for call in before], [call.name for call in after]) == (["n", "e", "y"], ["n", "y"])
