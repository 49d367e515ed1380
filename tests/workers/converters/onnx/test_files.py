"""The ways that an ONNX file keeps its weights and functions, and files that are damaged."""

import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from onnx import helper, numpy_helper

from opforge import ConvertOptions, InputError
from opforge.specs import Limits
from tests.support.building import DTYPES, assert_identical, parse_model, values
from tests.support.files import LFS
from workers.converters.common.uploads import unpack
from workers.converters.onnx.reader import cut_model, read

EXAMPLES = settings(max_examples=150, deadline=None, database=None, derandomize=True)
WITH_EVERYTHING = """<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
    g (float[N,2] x, bool c) => (float[N,2] y) <float[2] w = {1, 2}> {
        k = Constant<value = float[2] {3, 4}>()
        a = local.Scaled<by = 0.5>(x, w)
        y = If<then_branch = t () => (float[N,2] p) <float[2] v = {5, 6}> { p = Add(a, v) },
               else_branch = e () => (float[N,2] q) { q = Mul(a, k) }>(c) }
    <domain: "local", opset_import: ["" : 18]>
    Scaled<by>(x, w) => (y) { s = Constant<value_float: float = @by>() m = Mul(x, s) y = Add(m, w) }"""
WHOLE = onnx.parser.parse_model(WITH_EVERYTHING).SerializeToString()


def model_in(files):
    with tempfile.TemporaryDirectory() as name:
        folder, options = Path(name), ConvertOptions()
        for file, content in files.items():
            (folder / file).write_bytes(content)
        return cut_model(read(unpack(folder, list(files), folder, Limits()), options), options)


def stored_apart(tensor, location, **entries):
    """Gives the data, which the tensor then only points to."""
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    data = tensor.raw_data
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return data


PLACES = {
    "initializer": lambda graph: graph.initializer[0],
    "constant": lambda graph: graph.node[0].attribute[0].t,
    "subgraph": lambda graph: graph.node[2].attribute[0].g.initializer[0],
}


def with_external(place, location="w.bin", **entries):
    model = onnx.load_from_string(WHOLE)
    data = stored_apart(PLACES[place](model.graph), location, **entries)
    return {"net.onnx": model.SerializeToString(), "w.bin": data}


@pytest.mark.parametrize("place", PLACES)
def test_functions_subgraphs_and_external_data_are_read(forge, place):
    built, x = forge.files(with_external(place), to="onnx", verify=False), values((3, 2))
    scaled = x / 2 + np.float32([1, 2])
    assert_identical(built(x, np.array(True)), scaled + np.float32([5, 6]))
    assert_identical(built(x, np.array(False)), scaled * np.float32([3, 4]))


def test_a_graph_of_functions_alone_takes_their_opset(forge):
    """Softmax flattened its input before opset 13."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["local" : 1]>
        g (float[1,2,2] x) => (float[1,2,2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["" : 11]> F(x) => (y) { y = Softmax(x) }""")
    assert forge.model(model, to="onnx")(np.ones((1, 2, 2), "float32")).ravel().tolist() == [0.25] * 4


@pytest.mark.parametrize("place", PLACES)
def test_external_data_is_never_read_from_outside_the_upload(forge, place, tmp_path):
    (outside := tmp_path / "other.bin").write_bytes(bytes(8))
    for location in (outside, f"../{tmp_path.name}/other.bin", "a/../../w.bin", "..\\w.bin"):
        with pytest.raises(InputError, match=r'"net\.onnx" keeps its weights in .*, outside the upload'):
            forge.files(with_external(place, location), to="onnx")
    with pytest.raises(InputError, match=r'"other\.bin"; send that file too'):
        forge.files(with_external(place, "other.bin"), to="onnx")


def graph_of(nodes, opset=21):
    return {"net.onnx": parse_model(f"g (float[2] x) => (y) {{ {nodes} }}", opset).SerializeToString()}


def text(model):
    return {"net.onnx": onnx.parser.parse_model(model).SerializeToString()}


BRANCH_CYCLE = """c = Constant<value = bool {1}>()
    y = If<then_branch = t () => (p) { p = Neg(r) r = Neg(p) }, else_branch = e () => (q) { q = Neg(x) }>(c)"""
RECURSIVE = """<ir_version: 10, opset_import: ["" : 18, "local" : 1]> g (float[2] x) => (y) { y = local.F(x) }
    <domain: "local", opset_import: ["" : 18, "local" : 1]> F(x) => (y) { y = local.F(x) }"""
CLASSICAL = """<ir_version: 10, opset_import: ["ai.onnx.ml" : 1]>
    g (float[2] x) => (y) { y = ai.onnx.ml.Binarizer(x) }"""
BAD_FILES = {
    "empty": ({"net.onnx": b""}, '"net.onnx" is empty'),
    "pointer": ({"net.onnx": LFS}, '"net.onnx" is a Git LFS pointer'),
    "half": ({"net.onnx": WHOLE[: len(WHOLE) // 2]}, '"net.onnx" is cut short'),
    "cycle": (graph_of("a = Neg(y) y = Neg(a)"), '"net.onnx" has a cycle'),
    "cycle in a branch": (graph_of(BRANCH_CYCLE), '"net.onnx" has a cycle'),
    "recursion": (text(RECURSIVE), '"net.onnx" has functions that cannot be inlined'),
    "made twice": (graph_of("y = Neg(x) y = Abs(x)"), '"net.onnx" has two nodes that make'),
    "too old": (graph_of("y = Neg(x)", 6), '"net.onnx" has opset 6'),
    "too new": (graph_of("y = Neg(x)", 99), '"net.onnx" has opset 99'),
    "classical": (text(CLASSICAL), r"\(ai.onnx.ml.Binarizer\): this node type"),
    "short weights in a branch": (text(WITH_EVERYTHING.replace("{5, 6}", "{5}")), '"net.onnx" has weights "v"'),
    "wordy constant": (graph_of('y = Constant<value_float = "one">()'), '"net.onnx" has a constant "y"'),
    "broken name in a function": (
        {"net.onnx": WHOLE.replace(b"Constant", b"C\xc3nstant").replace(b"C\xc3n", b"Con", 1)},
        "not UTF-8",
    ),
    "short data": (with_external("initializer", offset=4, length=8), '"w.bin" is cut short'),
    "before the data": (with_external("initializer", offset=-4), '"w.bin" is cut short'),
    "wordy offset": (with_external("subgraph", offset="four"), '"net.onnx" has weights "v" whose data do not match'),
}


@pytest.mark.parametrize(("files", "complaint"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(forge, files, complaint):
    with pytest.raises(InputError, match=complaint):
        forge.files(files)


def test_a_file_that_ends_anywhere_before_its_functions_is_refused():
    without_functions = onnx.load_from_string(WHOLE)
    del without_functions.functions[:], without_functions.opset_import[1:]
    for size in range(without_functions.ByteSize()):
        with pytest.raises(InputError, match=r'"net\.onnx" is'):
            model_in({"net.onnx": WHOLE[:size]})


@EXAMPLES
@given(
    array=npst.arrays(st.sampled_from(DTYPES), npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)),
    storage=st.sampled_from(["raw", "typed", "external", "sparse"]),
    is_a_node=st.booleans(),
    padding=st.binary(min_size=1, max_size=9),
)
def test_weights_are_read_as_they_were_written(array, storage, is_a_node, padding):
    model, files = parse_model("g (float[1] x) => (y) { y = Identity(w) }"), {}
    tensor = numpy_helper.from_array(array, "w")
    if storage == "typed":
        tensor = helper.make_tensor("w", tensor.data_type, array.shape, array.ravel())
    if storage == "external":
        files["w.bin"] = padding + stored_apart(tensor, "w.bin", offset=len(padding), length=array.nbytes) + padding
    if storage == "sparse":
        parts = (numpy_helper.from_array(part, "w") for part in (array.ravel(), np.arange(array.size)))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, array.shape))
    elif is_a_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        model.graph.initializer.append(tensor)
    assert_identical(model_in(files | {"net.onnx": model.SerializeToString()}).weights["w"], array)


@EXAMPLES
@given(changes=st.lists(st.tuples(st.integers(0, len(WHOLE) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_changed_bytes_give_an_input_error_or_a_graph_in_order(changes):
    content = bytearray(WHOLE)
    for position, byte in changes:
        content[position] = byte
    with suppress(InputError):
        model = model_in({"net.onnx": bytes(content)})
        made = {"", *model.inputs, *model.weights}
        for node in model.nodes:
            assert made.issuperset(node.input)
            made.update(node.output)
        assert made.issuperset(model.outputs)
