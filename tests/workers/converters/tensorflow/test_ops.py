"""TensorFlow's ops, one at a time."""

import numpy as np
import pytest

from opforge.errors import InputError
from tests.support.formats.tensorflow_cases import (
    CUBE,
    ELEMENTWISE,
    FILTERS,
    IMAGE,
    LABELS,
    LAYERS,
    MOVES,
    REDUCTIONS,
    STEPS,
    X,
)
from tests.support.formats.tensorflow_files import INT, Case, assert_outputs, const, frozen, node, nodes, placeholder
from tests.support.formats.tensorflow_references import conv

CASES = ELEMENTWISE | REDUCTIONS | MOVES | LAYERS


@pytest.mark.parametrize("name", CASES)
def test_mapping(forge, name):
    CASES[name].check(forge, to="onnx", verify=False)


@pytest.mark.parametrize("to", ["native", "openvino"])
@pytest.mark.parametrize("name", ["Conv2D pads more at the end", "FloorMod", "LRN"])
def test_other_outputs(forge, name, to):
    CASES[name].check(forge, to=to)


def test_partitioned_rows_are_stitched_in_a_library(forge):
    """As an embedding that is kept in shards is looked up."""
    sources = [placeholder("x", X.shape), placeholder("shards", [3], INT), const("places", [0, 1, 2])]
    parts = [node(f"{name} DynamicPartition {x} shards", num_partitions=2) for name, x in (("a", "x"), ("b", "places"))]
    built = forge.files(frozen(*sources, *parts, *nodes("negated Neg a:1; y DynamicStitch b b:1 a negated")))
    assert_outputs(built(X, np.int32([1, 0, 1])), [X * [[-1], [1], [-1]]])


def test_decoded_labels_are_made_dense_in_a_library(forge):
    decoder = node("best CTCGreedyDecoder x lengths", merge_repeated=True)
    sources = [placeholder("x", LABELS.shape), const("lengths", [4, 2]), const("none", np.int64(-1))]
    built = forge.files(frozen(*sources, decoder, node("y SparseToDense best best:2 best:1 none")))
    assert_outputs(built(LABELS), [np.int64([[0, 0], [1, -1]])])


# The operands, the attributes, and what the refusal names.
REFUSED = {
    "Relu": ([X], {"leak": 0.1}, 'attribute "leak"'),
    "Conv2D": ([IMAGE, FILTERS], {"strides": [2, 1, 1, 1], "padding": "SAME"}, "across the batch"),
    "DepthwiseConv2dNative": ([IMAGE, FILTERS], {"holes": 2, **STEPS}, 'attribute "holes"'),
    "BiasAdd": ([IMAGE, X[0]], {"data_format": "NCHW_VECT_C"}, "NCHW_VECT_C"),
    "Cast": ([X], {"DstT": np.dtype("float16"), "Truncate": True}, "truncates"),
    "GatherNd": ([X, [[5]]], {"bad_indices_policy": "IGNORE"}, "IGNORE"),
    "MatrixDiagPartV3": ([X, 1, 0.0], {}, "other than the main"),
    "Reshape": ([X, [5, 2]], {}, "does not reshape"),
    "RandomGamma": ([[2], 1.0], {}, "node type"),
    "_FusedMatMul": ([X, X.T], {"fused_ops": ["Mish"]}, "Mish"),
}


@pytest.mark.parametrize("op", REFUSED)
def test_what_is_not_honoured_is_refused(forge, op):
    operands, attrs, cause = REFUSED[op]
    with pytest.raises(InputError, match=rf'"y" \({op}\).*{cause}'):
        forge.files(Case(op, [], *operands, **attrs).files(), to="onnx")


def test_an_export_pads_for_the_size_that_it_is_run_on(forge):
    members = [placeholder("x", [None, None, None, 4]), const("w", FILTERS), node("y Conv2D x w", **STEPS)]
    built = forge.files(frozen(*members), to="onnx")
    for image in (IMAGE, IMAGE[:1, 1:, 1:]):
        assert_outputs(built(image), [conv(image, FILTERS, (2, 2))])


TURN = np.exp(0.3j * np.arange(4)).astype("complex64")
SPECTRUM = np.fft.fft(CUBE)
COMPLEX = {
    "s RFFT x four; y ComplexAbs s": np.abs(np.fft.rfft(CUBE)),
    "s RFFT x three; y IRFFT s three": CUBE[..., :3],
    "s RFFT2D x both; t Conj s; y IRFFT2D t both": np.fft.irfft2(np.fft.rfft2(CUBE[:, :2]).conj()),
    "s FFT z; t Mul s turn; u IFFT t; y Real u": np.fft.ifft(SPECTRUM * TURN).real,
    "s FFT2D z; t Sub s turn; y Imag t": (np.fft.fft2(CUBE) - TURN).imag,
    "s FFT z; t Exp turn; u RealDiv s t; y Angle u": np.angle(SPECTRUM / np.exp(TURN)),
    "s FFT z; t ConcatV2 s z last; y Imag t": np.concatenate([SPECTRUM, CUBE], -1).imag,
}


def on_complex_numbers(text):
    constants = {"four": [4], "three": [3], "both": [2, 4], "last": -1, "turn": TURN}
    sources = [placeholder("x", CUBE.shape), node("z Cast x", DstT=TURN.dtype)]
    return frozen(*sources, *(const(*each) for each in constants.items()), *nodes(text))


@pytest.mark.parametrize("text", COMPLEX)
def test_complex_numbers_inside_a_model(forge, text):
    assert_outputs(forge.mapped(on_complex_numbers(text), CUBE, outputs=["y"]), [COMPLEX[text]])


def test_other_ops_on_complex_numbers_are_refused(forge):
    with pytest.raises(InputError, match=r"\(Tanh\).*complex numbers"):
        forge.files(on_complex_numbers("s Tanh z; y Real s"), to="onnx", outputs=["y"])
