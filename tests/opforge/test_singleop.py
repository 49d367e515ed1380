"""Entries of ATC's `--singleop` files mean what Ascend IR says."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from opforge.errors import InputError
from opforge.singleop import RULES
from opforge.singleop.ops import BINARY, UNARY
from opforge.specs import Limits
from ops.plugins import load_registry
from service.api.singleops import submission_of_entry
from tests.support.building import HOST, values

SERVICE = SimpleNamespace(registry=load_registry(), host_target=HOST, settings=SimpleNamespace(limits=Limits()))
CALLER = SimpleNamespace(service=SERVICE, project="default")
TYPE_NAMES = {bool: "bool", int: "int", float: "float", str: "string", list: "list_int"}
X, Y, IMAGES = values((3, 4)), values((3, 4), seed=1), values((1, 2, 5, 6))


def desc(array, format="ND", **more):
    return {"format": format, "shape": list(array.shape), "type": array.dtype.name, **more}


def const(*numbers):
    return {"format": "ND", "shape": [len(numbers)], "type": "int32", "is_const": True, "const_value": list(numbers)}


def entry(op, inputs, output, **attrs):
    return {
        "op": op,
        "input_desc": [each if isinstance(each, dict) else desc(each) for each in inputs],
        "output_desc": [output if isinstance(output, dict) else desc(output)],
        "attr": [{"name": name, "type": TYPE_NAMES[type(value)], "value": value} for name, value in attrs.items()],
    }


def spec_of(item):
    return submission_of_entry(CALLER, json.loads(json.dumps(item)), None)[0].request


def convolved(x, w, strides, pads):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), *pads]), w.shape[2:], (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows[:, :, :: strides[0], :: strides[1]], w)


FILTER, BIAS, SQUARE = values((3, 2, 2, 3)), values(3), values((4, 4))
ABSENT = {"format": "RESERVED", "shape": [], "type": "UNDEFINED"}
# Where Ascend's meaning, defaults or order of operands differ from those of our op.
MEANINGS = [
    ("Mod", [X, Y], {}, np.fmod(X, Y)),
    ("FloorMod", [X, Y], {}, np.mod(X, Y)),
    ("Exp", [X], {"base": 2.0, "shift": 1.0}, 2 ** (X + 1)),
    ("LeakyRelu", [X], {}, np.maximum(X, 0)),
    ("Cast", [X], {"dst_type": 3}, X.astype("int32")),
    ("Cast", [X], {"dst_type": 3, "truncate": True}, X.astype("int32")),
    ("ArgMaxV2", [X, const(-1)], {}, X.argmax(1).astype("int32")),
    ("ArgMinD", [X], {"dimension": 0, "dtype": 9}, X.argmin(0)),
    ("Slice", [X, const(1, 2), const(-1, 1)], {}, X[1:, 2:3]),
    ("Reduction", [X], {"operation": 2, "axis": 1}, abs(X).sum(1)),
    ("ReduceMean", [X, const(0)], {"keep_dims": True}, X.mean(0, keepdims=True)),
    ("Cumsum", [X, const(1)], {"reverse": True}, X[:, ::-1].cumsum(1)[:, ::-1]),
    ("Concat", [const(1), X, Y], {"N": 2}, np.hstack([X, Y])),
    ("Upsample", [IMAGES], {}, IMAGES.repeat(2, 2).repeat(2, 3)),
    ("MatMulV2", [X, Y, BIAS, ABSENT], {"transpose_x2": True}, X @ Y.T + BIAS),
    ("BatchMatMulV2", [X[None], Y[None], BIAS], {"adj_x2": True}, X[None] @ Y.T + BIAS),
    ("GEMM", [X, Y, SQUARE, np.float32(2), np.float32(3)], {"transpose_a": True}, 2 * X.T @ Y + 3 * SQUARE),
    (
        "Conv2D",
        [IMAGES, FILTER],
        {"strides": [1, 1, 2, 1], "pads": [1, 0, 2, 3]},
        convolved(IMAGES, FILTER, (2, 1), [(1, 0), (2, 3)]),
    ),
]


@pytest.mark.parametrize(("op", "inputs", "attrs", "expected"), MEANINGS, ids=[case[0] for case in MEANINGS])
def test_an_op_has_its_meaning_in_ascend_ir(forge, op, inputs, attrs, expected):
    layout = "NCHW" if op == "Conv2D" else "ND"
    described = [each if isinstance(each, dict) else desc(each, layout) for each in inputs]
    built = forge.spec(**spec_of(entry(op, described, desc(expected, layout), **attrs)) | {"verify": False})
    got = built(*(each for each in inputs if not isinstance(each, dict)))
    np.testing.assert_allclose(got, expected, 1e-5, 1e-4, strict=True)


def test_a_truncating_cast_gives_the_next_float_towards_zero(forge):
    x = np.float32([*values(200), *values(50) * 1e-6, 0, 1, -2 + 1e-6, 65535, -65520, 1e6, np.inf, np.nan])
    with np.errstate(over="ignore"):
        nearest = x.astype("float16")
    want = np.where((abs(nearest) > abs(x)) & (abs(x) < 2**16), np.nextafter(nearest, np.float16(0)), nearest)
    built = forge.spec(**spec_of(entry("Cast", [x], want, dst_type=1, truncate=True)))
    np.testing.assert_array_equal(built(x), want, strict=True)


def test_a_slice_may_be_placed_by_the_call(forge):
    pair = np.int32([0, 0])
    built = forge.spec(**spec_of(entry("Slice", [X, pair, pair], X[:2, :3])))
    np.testing.assert_array_equal(built(X, np.int32([1, 1]), np.int32([2, -1])), X[1:, 1:])
    for offsets, size in (([2, 0], [2, 3]), ([-1, 0], [2, 3]), ([0, 0], [1, 3]), ([0, 0], [2, -1])):
        with pytest.raises(Exception, match="out of range"):
            built(X, np.int32(offsets), np.int32(size))


def test_a_convolution_with_channels_last(forge):
    x, w = IMAGES.transpose(0, 2, 3, 1).copy(), FILTER.transpose(2, 3, 1, 0).copy()
    want = convolved(IMAGES, FILTER, (2, 1), [(1, 0), (2, 3)]).transpose(0, 2, 3, 1) + BIAS
    inputs = [desc(x, "NHWC"), desc(w, "HWCN"), BIAS]
    item = entry("Conv2D", inputs, desc(want, "NHWC"), strides=[1, 2, 1, 1], pads=[1, 0, 2, 3])
    np.testing.assert_allclose(forge.spec(**spec_of(item))(x, w, BIAS), want, 1e-5, 1e-4, strict=True)


@pytest.mark.parametrize("op", UNARY | BINARY)
def test_an_op_without_attrs_gives_the_dtype_that_ascend_does(op):
    x = X > 0 if "Logical" in op else X.astype("int32") if "Bitwise" in op else X
    is_predicate = op.startswith(("Equal", "NotEqual", "Greater", "Less", "IsNan"))
    y = x.sum() if op == "L2Loss" else x > 0 if is_predicate else x
    assert len(spec_of(entry(op, [x] * (1 + (op in BINARY)), y))["inputs"]) == 1 + (op in BINARY)


def test_the_manual_lists_every_op():
    page = (Path(__file__).parents[2] / "docs" / "batches.md").read_text()
    rows = re.findall(r"^\| `([A-Z][\w ]*)` \|", page.partition("### Ops")[2], re.M)
    assert sorted(" ".join(rows).split()) == sorted(RULES)


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [("float", "float32"), ("HALF", "float16"), ("Fp16", "float16"), ("double", "float64"), ("INT32", "int32")],
)
def test_spellings_and_unknown_keys_make_no_difference(spelling, dtype):
    tensor = {"format": "nchw", "shape": [1, 2, 3, 4], "type": spelling, "name": "x", "note": 1}
    item = {"op": "Abs", "name": "0-abs.v2", "input_desc": [tensor], "output_desc": [tensor], "comment": "mine"}
    spec = spec_of(item)
    assert (spec["op"], spec["name"]) == ("abs", "op_0_abs_v2")
    assert spec["inputs"] == [{"shape": [1, 2, 3, 4], "dtype": dtype}]


def test_a_scalar_may_be_described_as_one_element():
    assert spec_of(entry("L2Loss", [X], values(1)))["op"] == "l2_loss"


@pytest.mark.parametrize(
    ("item", "field", "words"),
    [
        (entry("Abs", [desc(X, "NC1HWC0")], X), "input_desc[0].format", '"NC1HWC0" is no plain layout'),
        (entry("Abs", [X], desc(X, "fractal_nz")), "output_desc[0].format", '"fractal_nz" is no plain layout'),
        (entry("Abs", [desc(X, shape=[3, -1])], X), "input_desc[0].shape_range", "a pair such as"),
        (entry("Abs", [desc(X, shape=[3, -1], shape_range=[[1, -1]])], X), "input_desc[0].shape_range", "no largest"),
        (entry("Abs", [desc(X, shape=[3, -1], shape_range=[[1, 4]])], X), "output_desc[0].shape", "input0_1"),
        (entry("Abs", [desc(X, shape=[-2])], X), "input_desc[0].shape", "needs the rank"),
        (entry("Abs", [desc(X, type="bfloat16")], X), "input_desc[0].type", '"bfloat16" cannot be built'),
        (entry("Abs", [desc(X, origin_shape=[12])], X), "input_desc[0]", "origin format or shape"),
        (entry("Abs", [desc(IMAGES, "NCHW")], desc(IMAGES, "NHWC")), "input_desc", "NCHW and NHWC"),
        (entry("Abs", [const() | {"shape": [2**40, 0]}], X), "input_desc[0].shape", "the limit is"),
        (entry("Abs", [X], X.T), "output_desc[0].shape", "is [4, 3], but Abs gives [3, 4]"),
        (entry("Less", [X, Y], X), "output_desc[0].type", "Less gives bool"),
        (entry("Add", [X, X.T], X), "input_desc", "[4, 3]"),
        (entry("Sqrt", [X > 0], X), "input_desc[0].type", "does not take bool"),
        (entry("Add", [X], X), "input_desc", "takes the inputs (x1, x2) but got 1"),
        (entry("Add", [ABSENT, X], X), "input_desc[0]", "needs this input"),
        (entry("Abs", [X], X, alpha=1.0), "attr.alpha", "no such attr"),
        (entry("TileD", [X], X), "attr.multiples", "needs this attr"),
        (entry("Upsample", [IMAGES], IMAGES, scale=2.0), "attr.scale", "should be 1"),
        (entry("Tile", [X, np.int32([1, 1])], X), "input_desc", '"multiples" must be known'),
        (entry("Abs", [X], X) | {"attr": [{"name": "a", "type": "int", "value": "1"}]}, "attr[0]", "is no int"),
        (entry("Abs", [X], X) | {"output_desc": [desc(X)] * 2}, "output_desc", "Abs gives 1"),
    ],
)
def test_a_refusal_names_the_part_of_the_entry(item, field, words):
    with pytest.raises(InputError) as refusal:
        spec_of(item)
    assert (refusal.value.details["field"], words in refusal.value.message) == (field, True), refusal.value.message


def test_each_minus_one_is_a_dimension_with_its_range(forge):
    rows, row = (
        desc(X, shape=[-1, -1], shape_range=[[0, 9], [2, 5]]),
        desc(X, shape=[1, -1], shape_range=[[1, 1], [1, 5]]),
    )
    built = forge.spec(**spec_of(entry("Add", [rows, row], desc(X, shape=[-1, -1]))))
    assert [(each.name, each.min, each.max) for each in built.manifest.dims] == [
        ("input0_0", 0, 9),
        ("input0_1", 2, 5),
        ("input1_1", 1, 5),
    ]
    for x, y in ((X, Y[:1]), (X, Y[:1, :1]), (X[:0], Y[:1])):
        np.testing.assert_array_equal(built(x, y), x + y, strict=True)
    with pytest.raises(ValueError, match="cannot run with"):
        built(X, Y[:1, :3])
