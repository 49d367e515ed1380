"""Each call's compute becomes stages."""

from tests.support.passes import module_after


def test_a_product_is_a_reduction_with_an_axis_of_its_own(forge):
    (stage,) = module_after(forge, "lower-to-stages", "g (float[3,5] x) => (y) { y = MatMul(x, w) }", w=(5, 7)).stages
    assert (stage.shape, stage.combine, stage.reduce_shape) == ((3, 7), "add", (5,))
    assert {tuple(index.data for index in read.args) for read in stage.reads} == {(0, 2), (2, 1)}


def test_float16_is_stored_as_it_is_and_computed_in_float32(forge):
    (stage,) = module_after(forge, "lower-to-stages", "g (float16[3] x) => (y) { y = Exp(x) }").stages
    assert (stage.dtype, stage.body.dtype) == ("float16", "float32")


def test_convolutions_of_one_tensor_share_its_padding(forge):
    text = "g (float[1,2,6,6] x) => (a, b) { a = Conv<pads=[1,1,1,1]>(x, v) b = Conv<pads=[1,1,1,1]>(x, w) }"
    module = module_after(forge, "lower-to-stages", text, v=(2, 2, 3, 3), w=(2, 2, 3, 3))
    assert sum(stage.shape == (1, 2, 8, 8) for stage in module.stages) == 1
