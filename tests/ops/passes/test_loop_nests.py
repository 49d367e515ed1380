"""Stored stages become loops over flat addresses."""

from tests.support.passes import module_after


def nests(forge, body, **weights):
    module = module_after(forge, "lower-to-loops", f"g (float[4,6] x) => (y) {{ {body} }}", **weights)
    return [nest for function in module.functions() for nest in function.nests]


def test_axes_that_run_straight_on_are_one_loop(forge):
    (nest,) = nests(forge, "r = Reshape(x, shape) y = Exp(r)", shape=[2, 3, 4])
    assert [loop.extent for loop in nest.loops] == [24]


def test_a_padding_is_cut_into_nests_without_conditions(forge):
    found = nests(forge, "y = Pad(x, pads)", pads=[1, 0, 2, 0])
    assert [(nest.output.address.offset, nest.points, nest.value.op) for nest in found] == [
        (0, 6, "constant"),
        (6, 24, "load"),
        (30, 12, "constant"),
    ]


def test_an_axis_that_a_read_divides_is_split(forge):
    (nest,) = nests(forge, "y = Tile(x, counts)", counts=[1, 3])
    assert ([loop.extent for loop in nest.loops], nest.value.data.address.is_affine) == ([4, 3, 6], True)
