"""Whole operator files: their arguments, their build calls and their errors."""

import re
from pathlib import Path

import numpy as np
import pytest

from opforge.errors import InputError
from tests.support.building import values
from tests.workers.tvm_code.huawei.files import HEADER, assert_agrees, operator_file

MANUAL = Path(__file__).parents[4] / "docs" / "huawei-te.md"

PRODUCT = f"""{HEADER}
@util.check_input_type((list, tuple), (list, tuple), str, str, bool, bool)
def product(shape_x, shape_y, dtype, kernel_name="product", need_build=False, need_print=False):
    x = tvm.placeholder(shape_x, name="x", dtype=dtype)
    y = tvm.placeholder(shape_y, name="y", dtype=dtype)
    k = tvm.reduce_axis((0, shape_x[1]), "k")
    result = tvm.compute(shape_x[:1] + (shape_y[1],), lambda i, j: tvm.sum(x[i, k] * y[k, j], axis=k), name="result")
    schedule = tvm.create_schedule(result.op)
    with build_config:
        if need_print:
            print(tvm.lower(schedule, [x, y, result], simple_mode=True))
        if need_build:
            tvm.build(schedule, [y, x, result], "cce", name=kernel_name)


if __name__ == "__main__":
    product((1, 1), (1, 1), "float32", need_build=True)
"""
PRODUCT_ATTRS = {"shape_x": [3, 500], "shape_y": [500, 4], "dtype": "float16"}


def build(forge, source, **fields):
    return forge.spec(source=source, language="tvm", **fields)


def test_the_ports_are_those_of_the_build_call_and_float16_sums_round_once(forge):
    x, y = values((3, 500), "float16"), values((500, 4), "float16", 1)
    got = build(forge, PRODUCT, attrs=PRODUCT_ATTRS)(y, x)
    np.testing.assert_allclose(got, (x.astype("float64") @ y).astype("float16"), rtol=1e-3, strict=True)


def test_need_print_prints_the_loops(forge, capfd):
    build(forge, PRODUCT, attrs=PRODUCT_ATTRS | {"need_print": True})
    assert 'x: T.Buffer((3, 500), "float16")' in capfd.readouterr().out


def test_inputs_give_the_shapes_and_the_dtype_that_attrs_leave_out(forge):
    x, y = values((2, 3), "int32"), values((3, 5), "int32", 1)
    source = PRODUCT.replace("[y, x, result]", "[x, y, result]")
    inputs = [{"shape": list(each.shape), "dtype": "int32"} for each in (x, y)]
    assert_agrees(build(forge, source, inputs=inputs)(x, y), x @ y)


def test_the_manuals_example(forge):
    source = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    x = values((4, 10), "float16")
    got = build(forge, source, attrs={"shape": [4, 10], "dtype": "float16"})(x)
    powers = np.exp(x.astype("float64"))
    np.testing.assert_allclose(got, (powers / powers.sum(1, keepdims=True)).astype("float16"), rtol=1e-3, strict=True)


@pytest.mark.parametrize(
    ("call", "oracle"),
    [
        ("tf_round.tf_round_cce((2, 3), 'float16', need_build=need_build)", np.rint),
        ("tf_tile.tf_tile_cce((2, 3), 'float16', [2, 3], need_build=need_build)", lambda x: np.tile(x, [2, 3])),
    ],
)
def test_a_ready_made_operator(forge, call, oracle):
    x = np.float16([[0.5, 1.5, -2.5], [0.7, -0.2, 1001.5]])
    assert_agrees(build(forge, f"{HEADER}def operator(need_build=False):\n    {call}\n")(x), oracle(x))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("if need_build:", "if False:", "product made no build call"),
        ("if need_build:", "for _ in range(2):", "product made 2 build calls"),
        ("import topi\n", "from te import tik\n", "opforge does not provide te.tik"),
        ("import topi\n", "import topi.cce.conv\n", "opforge does not provide topi.cce.conv"),
        ("tvm.sum(", "te.lang.cce.conv(", "opforge does not provide te.lang.cce.conv"),
        ("with build_config:", "with schedule[result].split(k, 4):", "remove the scheduling calls"),
        ("with build_config:", "with schedule.cache_read(x, 'local.UB', [result]):", "remove the scheduling calls"),
        ("[y, x, result]", "[y, x, [result]]", "item 2 of the build call's list is a list"),
        ("shape_y, dtype,", "shape_y, dtype, bias,", "product needs bias; give each in attrs"),
        ("shape_y, dtype,", "shape_y, kind,", "product has no parameter dtype; attrs may give shape_x, shape_y, kind"),
    ],
)
def test_a_fault_in_a_file_is_named(forge, old, new, message):
    with pytest.raises(InputError, match=message):
        build(forge, PRODUCT.replace(old, new), attrs=PRODUCT_ATTRS)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("cce.vadd(x, cce.sum(x, 0))", r"shapes \[2, 3\] and \[3\]; make them equal with te.lang.cce.broadcast"),
        ("cce.vadd(x, 1)", "the operand 1 is not a tensor"),
        ("cce.vadds(x, x)", "is not a scalar"),
        ("cce.vand(x, x)", "cast to one integer dtype first"),
        ("cce.vcmp(x, x, '<')", "operation is '<'; it must be one of eq, ne"),
        ("cce.vcmp(x, x, mode='bit')", "needs a multiple of 8"),
        ("cce.vsel(x, x, x)", "the condition is float32"),
        ("cce.sum(x, 2)", "the axis is 2; it must be an integer from -2 to 1"),
        ("cce.broadcast(x, [2, 6])", "does not broadcast to"),
        ("cce.concat([x, cce.sum(x, 1, True)], 0)", "may differ only along axis 0"),
        ("cce.split(x, 1, [1, 1])", "sizes that add up to 3"),
        ("cce.unsorted_segment_sum(x, [0], 1)", "one for each of the 2 rows"),
        ("cce.inplace_update(x, [0, 2], x)", "an id is 2; the result has 2 rows"),
    ],
)
def test_a_misused_call_is_named(forge, expression, message):
    with pytest.raises(InputError, match=message):
        build(forge, operator_file([expression], {"x": values((2, 3))}))
