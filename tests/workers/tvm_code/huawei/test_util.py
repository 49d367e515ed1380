"""The shape arithmetic and checks of `topi.cce.util`."""

import inspect

import pytest

from workers.tvm_code.huawei import util


@pytest.mark.parametrize(
    ("name", "arguments", "want"),
    [
        ("shape_refine", [(1, 3, 1, 4)], [3, 4]),
        ("shape_refine", [(1, 1)], [1]),
        ("shape_refine", [[1, 3, 1, 4], -1], ([3, 4], [1])),
        ("shape_refine", [[2, 1, 3, 4], [3, 0]], ([2, 3, 4], [0, 2])),
        ("shape_refine", [[1, 3, 1], 2], ([1, 3, 1], [2])),
        ("simplify_axis_shape", [(2, 3, 4), range(3)], ([24], [0])),
        ("simplify_axis_shape", [(2, 3, 4, 5, 6, 7), [2, 3, 5]], ([6, 20, 6, 7], [1, 3])),
        ("simplify_axis_shape", [(2, 3, 4), [0]], ([2, 12], [0])),
        ("produce_shapes", [(3,), (2, 4, 1)], ([1, 1, 3], [2, 4, 1], [2, 4, 3])),
        ("axis_check", [3, -1], 2),
        ("axis_check", [3, (-1, 0, 2)], [0, 2]),
        ("refine_axis", [[0, -1], (1, 2, 3)], [2]),
        ("check_shape_size", [(2, 3), 6], 6),
        ("scalar2tensor_one", [()], [1]),
        ("is_scalar", [(1,)], True),
    ],
)
def test_shape_arithmetic(name, arguments, want):
    assert getattr(util, name)(*arguments) == want


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("check_shape_rule", [()], "has 0 dimensions; it must have 1 to 8"),
        ("check_shape_rule", [(2, 3), 4, 4], "has 2 dimensions; it must have 4 to 4"),
        ("check_shape_rule", [(2, 0)], "each size must be an integer from 1"),
        ("check_shape_rule", [(2.0,)], "each size must be an integer from 1"),
        ("check_shape_size", [(2, 3), 5], "has 6 elements; this operator takes up to 5"),
        ("check_reduce_shape_rule", [(20_000, 20_000)], "takes up to 200000000"),
        ("check_kernel_name", ["a-b"], "give a C identifier"),
        ("check_dtype_rule", ["int8", ["float16"]], "must be one of float16"),
        ("axis_check", [2, 2], "from -2 to 1"),
        ("produce_shapes", [(2,), (3,)], "do not broadcast"),
    ],
)
def test_a_check_says_what_is_allowed(name, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(util, name)(*arguments)


def test_check_input_type_keeps_the_signature_and_takes_what_json_can_say():
    @util.check_input_type(list, float, str)
    def operator(shape, scale, name=None):
        return shape, scale, name

    assert list(inspect.signature(operator).parameters) == ["shape", "scale", "name"]
    assert repr(operator((2, 3), scale=1)) == "([2, 3], 1.0, None)"
    with pytest.raises(RuntimeError, match="name is 3; it must be of type str"):
        operator([2], 1.0, name=3)
