"""Outputs are row-major, and each has a buffer of its own."""

from tests.support.passes import module_after


def test_an_output_in_another_layout_is_copied(forge):
    module = module_after(forge, "separate-outputs", "g (float[1,4,6,6] x) => (y) { y = Conv(x, w) }", w=(8, 4, 1, 1))
    (output,) = module.outputs
    assert (output.is_view, output.order, output.reads[0].data.order) == (True, (0, 1, 2, 3), (0, 2, 3, 1))


def test_an_output_that_is_an_input_gets_a_buffer_of_its_own(forge):
    module = module_after(forge, "bufferize", "g (float[4] x) => (x, y) { y = Neg(x) }")
    assert len({*module.graph.inputs, *(stage.buffer for stage in module.outputs)}) == 3


def test_only_stored_stages_have_buffers(forge):
    module = module_after(forge, "bufferize", "g (float[4] x) => (y) { a = Exp(x) y = Neg(a) }")
    assert [stage.buffer is not None for stage in module.stages] == [False, True]
