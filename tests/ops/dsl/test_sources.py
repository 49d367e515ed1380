"""A source's signature, its attrs, and the canonical spec that its key is made from."""

import json
import math

import numpy as np
import pytest
from pydantic import ValidationError

from opforge import InputError, OpSpec
from ops.dsl.oracle import evaluate
from ops.dsl.source import parse
from ops.plugins import load_registry
from ops.requests import canonical_op_spec
from tests.ops.dsl.python import traced
from tests.support.building import HOST, values

SOURCE = '''"""A module's docstring."""

SLOPE = 1 / 8  # A constant.


def helper(x: "Tensor", *, then=abs) -> Tensor:
    return then(x)


@maps("caffe", "Leaky", "LeakyV2")
def leaky(x: np.ndarray, bias=None, *more, slope=SLOPE, top: float = inf, axes: tuple[int, ...] = (0,),
          mode: Literal["a", "b"] = "a", flip=False, size: int | None = None, count: int, beta=1):
    """Leaks
    a little."""
    return minimum(where(x > 0, x, slope * helper(x)), top) + (0 if bias is None else bias) + sum(more)
'''
X = [{"shape": [3]}]


def canonical(source=SOURCE, inputs=X, **fields):
    spec = OpSpec(source=source, inputs=inputs, **{"attrs": {"count": 1}} | fields)
    return canonical_op_spec(spec, load_registry(), HOST)


def test_the_last_function_is_described():
    function = parse(SOURCE).op
    described = function.describe()
    assert (described["name"], described["summary"]) == ("leaky", "Leaks a little.")
    assert described["inputs"] == ["x", "bias?", "more..."]
    assert described["attrs"]["required"] == ["count"]
    assert described["attrs"]["properties"]["slope"] == {"type": "number", "default": 0.125}
    assert function.mappings == (("caffe", "Leaky"), ("caffe", "LeakyV2"))


def test_a_canonical_spec_is_json_and_stays_as_it_is():
    spec = canonical()
    assert (spec.op, spec.name, spec.opset) == ("leaky", "leaky", None)
    sent = OpSpec.model_validate_json(json.dumps(spec.model_dump(exclude_none=True), allow_nan=False))
    assert canonical_op_spec(sent, load_registry(), HOST) == spec
    assert parse(SOURCE).op.complete(sent.attrs)["top"] == math.inf


@pytest.mark.parametrize("typed", [SOURCE.replace("\n", "\r\n"), SOURCE.replace("\n", "\r"), f"\ufeff{SOURCE}\n\n"])
def test_line_ends_and_a_byte_order_mark_leave_the_key_alone(typed):
    assert canonical(typed) == canonical() != canonical(SOURCE.replace("1 / 8", "1 / 4"))


def test_defaults_and_spellings_of_attrs_leave_the_key_alone():
    assert canonical(attrs={"count": 1.0, "slope": 0.125, "top": "inf", "axes": [0], "flip": 0}) == canonical()


@pytest.mark.parametrize(
    ("attrs", "words"),
    [
        ({}, "attrs.count: leaky needs this attr"),
        ({"count": 1.5}, "attrs.count: must be int"),
        ({"count": True}, "attrs.count: must be int"),
        ({"count": 2**70}, "up to 64 bits"),
        ({"count": 1, "slope": "steep"}, "attrs.slope: must be float"),
        ({"count": 1, "slop": 1}, "use slope"),
        ({"count": 1, "bias": 1}, "put it after a *"),
        ({"count": 1, "mode": "c"}, "must be Literal"),
        ({"count": 1, "axes": 1}, "must be list"),
        ({"count": 1, "beta": {}}, "must be a number"),
    ],
)
def test_attrs_are_typed(attrs, words):
    with pytest.raises(InputError) as caught:
        canonical(attrs=attrs)
    assert words in caught.value.message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"inputs": []}, "takes the inputs"),
        ({"inputs": [None]}, "is not optional"),
        ({"op": "exp"}, "not both"),
        ({"outputs": 2}, "leave this key out"),
    ],
)
def test_the_spec_must_fit_the_function(fields, words):
    with pytest.raises(InputError, match=words):
        canonical(**fields)


def test_a_spec_needs_an_op_or_a_source():
    with pytest.raises(ValidationError, match='or "source"'):
        OpSpec(inputs=X)


def test_optional_repeated_and_constant_inputs():
    x = values((3,))
    program = traced(SOURCE, [*X, None, {"value": [1, 2, 3]}, *X], attrs={"count": 1, "slope": 2})
    assert [tensor.name for tensor in program.inputs] == ["x", "more1"]
    np.testing.assert_allclose(evaluate(program, [x, x])[0], np.where(x > 0, x, -2 * x) + np.arange(1, 4) + x, 1e-6)


def test_a_constant_input_can_be_a_shape_or_a_condition():
    source = "def f(x, shape, on): return x.reshape(shape) if on else x"
    inputs = [{"shape": [6]}, {"value": [3, 2], "dtype": "int64"}, {"value": True, "dtype": "bool"}]
    assert traced(source, inputs).outputs[0].shape == (3, 2)


@pytest.mark.parametrize(("dtype", "wanted"), [("float16", "float16"), ("float64", "float64"), ("int8", "float32")])
def test_python_floats_alone_take_the_dtype_of_the_inputs(dtype, wanted):
    source = "def f(x): return compute((2,), lambda i: i / 2), where(x > 0, 1.0, 0), zeros(2), array([0.5, 1]), 1.5"
    assert {tensor.dtype for tensor in traced(source, [{"shape": [2], "dtype": dtype}]).outputs} == {wanted}


def test_outputs_that_are_inputs_constants_repeats_or_empty(forge):
    source = "def f(x, unused, none):\n\ty = x + 1\n\treturn x, y, y, 7, array([1, 2]), none * 2, none.sum(0), none @ x"
    x, none = values((3,)), np.zeros((0, 3), "float32")
    built = forge.spec(source=source, inputs=[*X, *X, {"shape": [0, 3]}])
    assert [port.name for port in built.manifest.outputs] == [f"output_{n}" for n in range(8)]
    wanted = [x, x + 1, x + 1, np.array(7), np.array([1, 2]), none, none.sum(0), none @ x]
    for got, want in zip(built(x, x, none), wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_scalar_maximum_that_llvm_unrolls_is_built(forge):
    x = values((40,))
    built = forge.spec(source="def f(x): return x.max(), x.min()", inputs=[{"shape": [40]}], kernels="reference")
    assert built(x) == [x.max(), x.min()]
