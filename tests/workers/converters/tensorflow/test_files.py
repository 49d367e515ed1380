"""Frozen graphs and SavedModels as people have them, whole and damaged."""

from contextlib import suppress

import numpy as np
import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from opforge.errors import InputError
from tests.support.building import assert_identical, values
from tests.support.formats.tensorflow_files import (
    FLOAT,
    RESOURCE,
    Call,
    assert_outputs,
    checkpoint,
    const,
    frozen,
    function,
    graph,
    node,
    nodes,
    placeholder,
    saved_model,
    shape_of,
    zipped,
)

X, W, B = values((2, 3)), values((3, 4), seed=1), values(4, seed=2)
WANT = X @ W + B
NET = [placeholder("x", X.shape), const("w", W), const("b", B), *nodes("product MatMul x w; y BiasAdd product b")]
BINARY, TEXT = frozen(*NET)["net.pb"], text_format.MessageToString(graph(*NET))

KEYS = {"layer/kernel/.ATTRIBUTES/VARIABLE_VALUE": W, "layer/bias/.ATTRIBUTES/VARIABLE_VALUE": B, "seed": B * 0}
RESTORING = [const("keys", [key.encode() for key in KEYS]), const("parts", [b""] * 3), const("file", b"")]
DENSE = nodes("""kernel ReadVariableOp w; bias ReadVariableOp b; product MatMul x kernel:value:0;
    y BiasAdd product:product:0 bias:value:0; negated Neg y:output:0""")
RESULTS = "end:output:0 negated:y:0"
SIGNATURE = ({"image": "x:0"}, {"scores": "call:0", "costs": "call:1"})


def keras_model(written=None, **signatures):
    """As TensorFlow 2 saves one: functions take the variables, whose names are not their keys."""
    restore = nodes("""saved RestoreV2 file:output:0 keys:output:0 parts:output:0; first Identity saved:tensors:0;
        set_w AssignVariableOp w first:output:0; set_b AssignVariableOp b saved:tensors:1;
        set_seed AssignVariableOp seed saved:tensors:2""")
    write = nodes(f"write AssignVariableOp {written} bias:value:0" if written else "write NoOp")
    members = [
        placeholder("x", [None, 3]),
        *(node(f"{name} VarHandleOp", dtype=FLOAT, shape=x.shape) for name, x in {"w": W, "b": B, "seed": B}.items()),
        function("load", "w b seed", [*RESTORING, *restore], ""),
        function("dense", "x w b seed", [*DENSE, *write, node("end Identity y:output:0 ^write")], RESULTS),
        node("restore StatefulPartitionedCall w b seed", f=Call("load"), Tout=[]),
        node("call StatefulPartitionedCall x w b seed", f=Call("dense"), Tout=[FLOAT, FLOAT]),
    ]
    return {"saved_model.pb": saved_model(members, **signatures or {"serving_default": SIGNATURE})} | checkpoint(KEYS)


SAVED, INDEX, SHARD = keras_model(), "variables/variables.index", "variables/variables.data-00000-of-00001"


def names(ports):
    return [port.name for port in ports]


GRAPHS = {
    "binary": {"net.pb": BINARY},
    "text": {"net.pbtxt": TEXT.encode()},
    "text by another name": {"net.pb": TEXT.encode()},
    "text from Windows": {"net.pbtxt": ("# A net.\n" + TEXT).replace("\n", "\r\n").encode("utf-8-sig")},
    "no ending": {"net": BINARY},
    "with a label map": zipped({"frozen.pb": BINARY, "labels.pbtxt": b"item { id: 1 }"}, "ssd/"),
    "in any order": frozen(*reversed(NET)),
    "with leftovers": frozen(*NET, const("spare", 1), node("init NoOp ^w"), node("check Assert x")),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_frozen_graphs(forge, name):
    built = forge.files(GRAPHS[name], to="onnx")
    assert (names(built.manifest.inputs), names(built.manifest.outputs)) == (["x"], ["y"])
    assert_outputs(built(X), [WANT])


def test_a_cut_passes_over_what_does_not_convert(forge):
    files = frozen(node("wav Placeholder", dtype=np.dtype(object)), node("x DecodeWav wav"), *NET[1:])
    assert_outputs(forge.mapped(files, X, inputs=[{"name": "x:0", "shape": [2, 3]}], outputs=["product:0"]), [X @ W])


def test_an_old_placeholder_with_an_empty_shape_takes_any(forge):
    files = frozen(placeholder("x", []), *NET[1:], version=21)
    assert_outputs(forge.mapped(files, X, inputs=[{"name": "x", "shape": [2, 3]}]), [WANT])


@pytest.mark.parametrize(
    ("fields", "want"),
    [
        ({"dtype": 1}, np.float32([0, 0, 0])),
        ({"dtype": 1, "float_val": [2]}, np.float32([2, 2, 2])),
        ({"dtype": 9, "int64_val": [1, 2**40]}, np.int64([1, 2**40, 2**40])),
        ({"dtype": 19, "half_val": [0x3C00, 0xC000, 0x7C00]}, np.float16([1, -2, np.inf])),
        ({"dtype": 8, "scomplex_val": [1, 2, 3, 4]}, np.complex64([1 + 2j, 3 + 4j, 3 + 4j])),
    ],
)
def test_a_list_of_values_is_filled_with_its_last(forge, fields, want):
    constant = node("c Const", value=fields | {"tensor_shape": shape_of([3])}, dtype=want.dtype)
    reader = node("y Imag c" if want.dtype.kind == "c" else "y Identity c")
    assert_identical(forge.mapped(frozen(constant, reader)), want.imag if want.dtype.kind == "c" else want)


SAVED_MODELS = {
    "at the root": zipped(SAVED),
    "in a folder": zipped(SAVED | {"fingerprint.pb": b"\x08\x01", "keras_metadata.pb": b"\n\x00"}, "export/1/"),
    "from a Mac": zipped(SAVED | {"__MACOSX/._saved_model.pb": b"\0\5", ".DS_Store": b"\0"}),
    "file by file": {name.removeprefix("variables/"): content for name, content in SAVED.items()},
    "in two shards": zipped({"saved_model.pb": SAVED["saved_model.pb"]} | checkpoint(KEYS, 2)),
    "with a seed that it moves on": zipped(keras_model(written="seed")),
}


@pytest.mark.parametrize("name", SAVED_MODELS)
def test_saved_models(forge, name):
    built = forge.files(SAVED_MODELS[name], to="onnx")
    assert (names(built.manifest.inputs), names(built.manifest.outputs)) == (["image"], ["costs", "scores"])
    assert_outputs(built(X), [-WANT, WANT])


def test_a_saved_model_as_a_library_cut_inside_its_function(forge):
    built = forge.files(zipped(SAVED), inputs=[{"name": "image", "shape": [2, 3]}], outputs=["call/product", "scores"])
    assert_outputs(built(X), [X @ W, WANT])


def test_a_saved_model_of_tensorflow_1(forge):
    variables = [node(f"{name} VariableV2", dtype=FLOAT, shape=x.shape) for name, x in {"w": W, "b": B}.items()]
    restore = nodes("saved RestoreV2 file keys parts; set_w Assign w saved; set_b Assign b saved:1")
    members = [NET[0], *NET[3:], *variables, *RESTORING, *restore, node("restore NoOp ^set_w ^set_b")]
    files = {"saved_model.pb": saved_model(members, predict=({"image": "x:0"}, {"scores": "y:0"}))} | checkpoint(KEYS)
    assert_outputs(forge.mapped(zipped(files), X), [WANT])


def test_the_outputs_choose_the_signature(forge):
    files = zipped(keras_model(score=({"a": "x:0"}, {"best": "call:0"}), cost=({"b": "x:0"}, {"worst": "call:1"})))
    assert_outputs(forge.mapped(files, X, outputs=["worst"]), [-WANT])
    with pytest.raises(InputError, match='signatures "cost" and "score"'):
        forge.files(files, to="onnx")


def without(name):
    return zipped({key: content for key, content in SAVED.items() if key != name})


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
RECURSIVE = function("again", "x", nodes("y again x"), "y:result0:0")
SHORT = node("w Const", value={"dtype": 1, "tensor_shape": shape_of([3, 4]), "tensor_content": bytes(8)}, dtype=FLOAT)
TRANSPOSED = checkpoint(KEYS | {next(iter(KEYS)): W.T})
# The files, the one to blame, and the cause.
BAD_FILES = {
    "empty": ({"net.pb": b""}, "net.pb", "empty"),
    "truncated": ({"net.pb": BINARY[:100]}, "net.pb", "cut short"),
    "truncated text": ({"net.pbtxt": TEXT[:100].encode()}, "net.pbtxt", "cut short"),
    "LFS pointer": ({"net.pb": POINTER}, "net.pb", "Git LFS"),
    "HDF5": ({"net.pb": b"\x89HDF\r\n\x1a\n"}, "net.pb", "HDF5"),
    "label map": ({"labels.pbtxt": b"item { id: 1 }"}, "labels.pbtxt", "no nodes"),
    "checkpoint": ({"model.ckpt.meta": b"\n\0", "model.ckpt.index": SAVED[INDEX]}, "model.ckpt.meta", "checkpoint"),
    "variable": (frozen(NET[0], node("w VariableV2", dtype=FLOAT), *NET[2:]), "net.pb", 'not frozen.*"w"'),
    "resource": (frozen(placeholder("w", [], RESOURCE), node("y ReadVariableOp w")), "net.pb", 'not frozen.*"w"'),
    "cycle": (frozen(NET[0], *nodes("a Add x b; b Neg a; y Neg b")), "net.pb", "cycle"),
    "recursion": (frozen(NET[0], RECURSIVE, node("y again x")), "net.pb", 'cycle.*"again"'),
    "missing node": (frozen(NET[0], *NET[2:]), "net.pb", 'tensor "w"'),
    "missing function": (frozen(NET[0], node("y PartitionedCall x", f=Call("gone"))), "net.pb", '"gone"'),
    "name used twice": (frozen(*NET, NET[1]), "net.pb", 'two nodes.*"w"'),
    "short constant": (frozen(NET[0], SHORT, *NET[2:]), "net.pb", '"w".*do not match'),
    "lone saved_model.pb": ({"saved_model.pb": SAVED["saved_model.pb"]}, "saved_model.pb", "whole folder"),
    "missing index": (without(INDEX), "saved_model.pb", INDEX),
    "missing shard": (without(SHARD), "saved_model.pb", SHARD),
    "truncated index": (zipped(SAVED | {INDEX: SAVED[INDEX][:-1]}), INDEX, "cut short"),
    "truncated shard": (zipped(SAVED | {SHARD: SAVED[SHARD][:-1]}), SHARD, "cut short"),
    "LFS shard": (zipped(SAVED | {SHARD: POINTER}), SHARD, "Git LFS"),
    "another model's shard": (zipped(SAVED | {SHARD: SAVED[SHARD][::-1]}), SHARD, "another model"),
    "other keys": (zipped(SAVED | checkpoint({"kernel": W})), INDEX, "lacks the variable"),
    "other shapes": (zipped(SAVED | TRANSPOSED), INDEX, r"\[4, 3\], not float32\[3, 4\]"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(forge, name):
    files, culprit, cause = BAD_FILES[name]
    with pytest.raises(InputError, match=f'"{culprit}".*{cause}'):
        forge.files(files, to="onnx")


PROPERTY = settings(max_examples=60, derandomize=True, deadline=None, database=None)
DTYPES = st.sampled_from(["float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool"])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))


@PROPERTY
@given(ARRAYS, st.sampled_from(["binary", "text", "variable"]), st.text("ab/._é", min_size=1, max_size=200))
def test_any_array_is_read_back(forge, value, form, key):
    members = [const("c", value), node("y Identity c")]
    files = frozen(*members) if form == "binary" else {"net.pbtxt": str(graph(*members)).encode()}
    if form == "variable":
        members = [node("c VariableV2", dtype=value.dtype, shape=value.shape), members[1], RESTORING[2]]
        members += [const("keys", [key.encode()]), const("parts", [b""])]
        members += nodes("saved RestoreV2 file keys parts; restore Assign c saved")
        model = saved_model(members, serving_default=({}, {"y": "y:0"}))
        files = zipped({"saved_model.pb": model} | checkpoint({"other": B, key: value}))
    assert_identical(forge.mapped(files), value)


def damage(content, place, length, noise):
    start = place % len(content)
    return content[:start] + noise + content[start + length :]


DAMAGE = (st.integers(0, 10_000), st.integers(0, 2), st.binary(max_size=2))


@PROPERTY
@given(st.sampled_from([INDEX, SHARD]), *DAMAGE)
def test_damaged_variables_are_refused_or_right(forge, name, place, length, noise):
    with suppress(InputError):
        files = zipped(SAVED | {name: damage(SAVED[name], place, length, noise)})
        assert_outputs(forge.mapped(files, X), [-WANT, WANT])


@settings(PROPERTY, max_examples=150)
@given(st.sampled_from([GRAPHS["binary"], GRAPHS["text"], SAVED_MODELS["file by file"]]), *DAMAGE)
def test_a_damaged_graph_is_refused_or_converts(forge, files, place, length, noise):
    name = next(iter(files))
    with suppress(InputError):
        built = forge.files(files | {name: damage(files[name], place, length, noise)}, to="onnx", verify=False)
        assert built.manifest.outputs


def test_a_quantised_input_keeps_its_integers(forge):
    byte = np.dtype("uint8")
    ends = [const("low", -1.0), const("high", 2.0), node("y Dequantize same low high", T=byte)]
    files = frozen(placeholder("x", [2], byte), node("same Identity x"), *ends)
    assert_outputs(forge.mapped(files, np.uint8([0, 255])), [[-1.0, 2.0]])
    with pytest.raises(InputError, match='"x" is quantised; keep its dtype, or cut at "y"'):
        forge.files(files, inputs=[{"name": "x", "dtype": "float32"}])
