"""An op that is given a bad index fails a run only if its branch is taken, in a reader's graph and in an ONNX `If`."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from ops.plugins import load_registry
from tests.support.building import parse_model, run_onnxruntime, values
from workers.graph.if_conversion import IfConverter
from workers.graph.model import value_info
from workers.graph.types import TensorType

X = values((2, 2, 2, 2))
EACH = np.ones(X.shape, "int64")
# The node, which gives the shape of `x`; good indices, which are bad when multiplied by 99; the opset.
ROWS = [
    ("Gather(x, i)", [1, 0], 21),
    ("GatherElements(x, i)", EACH, 21),
    ("GatherND(x, i)", [[1], [0]], 21),
    ("ScatterElements(x, i, x)", np.indices(X.shape)[0][::-1], 21),
    ("ScatterND(x, i, x)", [[1], [0]], 21),
    ("ReverseSequence(x, i)", [2, 1], 21),
    ("RoiAlign<output_height=2, output_width=2>(x, boxes, i)", [1, 0], 21),
    ("MaxUnpool<kernel_shape=[1,1]>(x, i)", np.arange(X.size)[::-1].reshape(X.shape), 21),
    ("Scatter(x, i, x)", np.indices(X.shape)[0][::-1], 10),
]
BOXES = np.float32([[0, 0, 1, 1], [0, 1, 2, 2]])


def in_a_branch(node, indices, opset, is_constant):
    port = "" if is_constant else f", int64{list(np.shape(indices))} i"
    text = f"""g (float[2,2,2,2] x, bool c{port}) => (float[2,2,2,2] y) {{ y = If<
        then_branch = a () => (float[2,2,2,2] r) {{ r = {node} }},
        else_branch = b () => (float[2,2,2,2] s) {{ s = Neg(x) }}>(c) }}"""
    return parse_model(text, opset, boxes=BOXES, **{"i": indices} if is_constant else {})


@pytest.mark.parametrize(("node", "good", "opset"), ROWS)
def test_in_a_native_if(forge, node, good, opset):
    model, good, taken = in_a_branch(node, good, opset, False), np.array(good), np.array(True)
    built = forge.model(model, verify=False)
    np.testing.assert_allclose(built(X, taken, good), run_onnxruntime(model, X, taken, good)[0], 1e-5, 1e-6)
    np.testing.assert_array_equal(built(X, np.array(False), good * 99), -X)


@pytest.mark.parametrize(("node", "good", "opset"), [ROWS[0], ROWS[4]])
def test_constant_indices_in_a_native_if(forge, node, good, opset):
    built = forge.model(in_a_branch(node, np.array(good) * 99, opset, True), verify=False)
    np.testing.assert_array_equal(built(X, np.array(False)), -X)
    with pytest.raises(RuntimeError):
        built(X, np.array(True))


@pytest.mark.parametrize(("node", "good", "opset"), ROWS[:-1])
def test_in_a_readers_branch(node, good, opset):
    g, good, original = IfConverter(load_registry()), np.array(good), in_a_branch(node, good, opset, False)
    types = {"x": TensorType("float32", X.shape), "c": TensorType("bool", ()), "i": TensorType("int64", good.shape)}
    ports = {name: g.tensor(each) for name, each in types.items()}
    (inner,) = original.graph.node[0].attribute[0].g.node
    attrs = {each.name: helper.get_attribute_value(each) for each in inner.attribute}
    with g.only_if((ports["c"], True)):
        result = g.op(inner.op_type, *(ports.get(name, BOXES) for name in inner.input), **attrs)

    model = parse_model("g () => () {}")
    model.graph.node.extend(g.nodes)
    model.graph.input.extend(value_info(ports[name].name, each) for name, each in types.items())
    model.graph.output.append(helper.make_empty_tensor_value_info(result.name))
    constants = (each for each in g.values.values() if each.value is not None)
    model.graph.initializer.extend(numpy_helper.from_array(each.value, each.name) for each in constants)
    taken = (X, np.array(True), good)
    np.testing.assert_array_equal(run_onnxruntime(model, *taken), run_onnxruntime(original, *taken))
    assert run_onnxruntime(model, X, np.array(False), good * 99)[0].shape == X.shape
