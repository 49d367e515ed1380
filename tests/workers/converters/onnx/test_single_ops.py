"""`/compile` of ONNX ops that have no kernel of their own, or optional inputs and outputs."""

import numpy as np
import pytest

from opforge import InputError
from ops.catalogue import describe_ops
from ops.plugins import load_registry
from tests.support.building import assert_identical, parse_model, run_onnxruntime, values

X = np.array([[-2, 1, 4], [3, 0, -1]], "float32")
DATA = {"shape": [2, 3]}


def integers(value):
    return {"value": value, "dtype": "int64"}


DOUBLING = "g (int64 i, bool c, float[2,3] a) => (bool d, float[2,3] b) { d = Identity(c) b = Add(a, a) }"
CASES = {
    "absent input": ({"op": "onnx.Clip", "inputs": [DATA, None, {"value": 1}]}, [np.minimum(X, 1)]),
    "folded": ({"op": "onnx.Shape", "inputs": [DATA]}, [np.array([2, 3])]),
    "tensor attr": (
        {"op": "onnx.ConstantOfShape", "inputs": [integers([2])], "attrs": {"value": integers([7])}},
        [np.array([7, 7])],
    ),
    "optional output": ({"op": "onnx.Dropout", "inputs": [DATA], "outputs": 2}, [X, np.ones((2, 3), bool)]),
    "graph attr": ({"op": "onnx.Loop", "inputs": [integers(3), None, DATA], "attrs": {"body": DOUBLING}}, [8 * X]),
    "newer than the default opset": ({"op": "onnx.Swish", "inputs": [DATA], "attrs": {"alpha": 0}}, [X / 2]),
}


@pytest.mark.parametrize(("spec", "want"), CASES.values(), ids=CASES)
def test_an_op_compiles(forge, spec, want):
    built = forge.spec(**spec)
    got = built(*[X] * len(built.manifest.inputs))
    for ours, theirs in zip(got if len(want) > 1 else [got], want, strict=True):
        assert_identical(ours, theirs)


def test_a_recurrent_op_gives_all_its_outputs(forge):
    x, w, r, h = (values(shape) / 4 for shape in ((3, 1, 2), (1, 6, 2), (1, 6, 2), (1, 1, 2)))
    inputs = [{"shape": list(x.shape)}, {"value": w.tolist()}, {"value": r.tolist()}, None, None, {"shape": [1, 1, 2]}]
    got = forge.spec(op="onnx.GRU", inputs=inputs, attrs={"hidden_size": 2})(x, h)
    text = 'g (float[3,1,2] x, float[1,1,2] h) => (y, last) { y, last = GRU<hidden_size=2>(x, w, r, "", "", h) }'
    for ours, theirs in zip(got, run_onnxruntime(parse_model(text, w=w, r=r), x, h), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"op": "onnx.Clip", "inputs": [None, DATA]}, r"inputs\[0\]: is not optional"),
        ({"op": "exp", "inputs": [None]}, "only ONNX ops take null"),
        ({"op": "exp", "inputs": [DATA], "outputs": 2}, "has one output"),
        ({"op": "onnx.Dropout", "inputs": [DATA], "outputs": 3}, "from 1 to 2 outputs, not 3"),
        ({"op": "onnx.Swish", "inputs": [DATA], "opset": 13}, 'add "opset": 24'),
        ({"op": "onnx.LSTN", "inputs": [DATA]}, "did you mean onnx.LSTM"),
        ({"op": "onnx.Constant", "inputs": [], "attrs": {"value": {"shape": [1]}}}, "must be a tensor, as"),
        ({"op": "onnx.Loop", "inputs": [None, None, DATA], "attrs": {"body": "{"}}, "must be a graph in"),
        ({"op": "onnx.Loop", "inputs": [None, None], "attrs": {"body": "g () => (y) { y = Neg(z) }"}}, 'reads "z"'),
        ({"op": "onnx.SequenceConstruct", "inputs": [DATA]}, "is no tensor"),
    ],
)
def test_a_wrong_spec_is_refused_with_the_cause(forge, spec, complaint):
    with pytest.raises(InputError, match=complaint):
        forge.spec(**spec)


def test_the_list_of_ops_has_those_that_can_stand_alone():
    names = {op["name"] for op in describe_ops(load_registry())}
    assert {"onnx.LSTM", "onnx.Attention", "onnx.Shape", "onnx.Conv", "onnx.RandomNormal"} <= names
    assert not {"onnx.SequenceAt", "onnx.com.microsoft.Gelu"} & names
