"""`dataset.npz` checks any build, and one that does not fit is refused by the array's name."""

import io
import pickle
import zipfile

import numpy as np
import pytest

from opforge.errors import InputError, OpforgeError
from opforge.specs import Limits
from tests.support.building import FOREIGN_TARGET, Forge, parse_model
from tests.support.files import zipped
from tests.workers.precision.helpers import build, samples, source_outputs
from tests.workers.verification.helpers import npz

MODEL = parse_model("net (float[1,8] x) => (float[1,4] y) { a = MatMul(x, w) y = Tanh(a) }", w=(8, 4))
FILES, XS = {"net.onnx": MODEL.SerializeToString()}, samples(9, 1, 8)
YS = source_outputs(MODEL, XS)


@pytest.mark.parametrize(
    ("options", "subject"),
    [({}, "artifact"), ({"to": "openvino"}, "artifact"), ({"target": FOREIGN_TARGET}, "graph")],
)
def test_a_float_build_is_measured_on_it(forge, options, subject):
    arrays = {"input_0": XS, "output_0": YS, "labels": YS.argmax(-1).ravel()}
    accuracy = build(forge, MODEL, arrays, **options).manifest.accuracy
    assert (accuracy.samples, accuracy.subject, accuracy.top1, accuracy.float_nodes) == (9, subject, 1, [])
    assert (accuracy.outputs[0].cosine, accuracy.outputs[0].max_error) == pytest.approx((1, 0), abs=1e-5)


@pytest.mark.parametrize("options", [{"to": "onnx"}, {"to": "onnx", "precision": "int8"}, {"target": FOREIGN_TARGET}])
def test_one_wrong_output_in_the_middle_fails_the_build(forge, options):
    wrong = YS.copy()
    wrong[5, 0, 2] += 0.01
    with pytest.raises(InputError, match=r'differs from "dataset\.npz" in sample 5') as caught:
        build(forge, MODEL, {"input_0": XS, "output_0": wrong}, **options)
    assert caught.value.code == "verification_failed"


def test_an_artifact_that_is_wrong_on_one_sample_alone_fails(forge, monkeypatch):
    from opforge.loader import Context

    def faulty(self, inputs, outputs, right=Context.bind):
        def run():
            status = right(self, inputs, outputs)()
            outputs[0] += np.array_equal(inputs[0], XS[6])
            return status

        return run

    monkeypatch.setattr(Context, "bind", faulty)
    with pytest.raises(OpforgeError, match=r"disagrees with onnxruntime on dataset\.npz\[6\]"):
        build(forge, MODEL, XS)


def test_as_people_save_it(forge):
    """In a zip, with a browser's number, compressed, in NumPy's own float64, and in another order in memory."""
    np.savez_compressed(file := io.BytesIO(), input_0=np.asfortranarray(XS.astype(">f8")))
    upload = {"all.zip": zipped(FILES | {"Dataset (1).npz": file.getvalue()})}
    clean = build(forge, MODEL, XS, to="onnx", precision="int8").manifest.accuracy
    assert forge.files(upload, to="onnx", precision="int8").manifest.accuracy.outputs == clean.outputs


def with_nan():
    return np.where(np.arange(9)[:, None, None] == 4, np.nan, XS)


@pytest.mark.parametrize(
    ("arrays", "name", "text"),
    [
        (
            {"input_0": XS[:, 0]},
            "input_0",
            r'as \[9, 8\], but "x" is \[1, 8\]; .* \[samples, 1, 8\], as input_0\[:, None',
        ),
        ({"input_0": XS[..., :7]}, "input_0", r"as \[9, 1, 7\]"),
        ({"input_0": XS[:0]}, "input_0", "has 0 samples"),
        ({"input_0": np.float32(1)}, "input_0", "an axis that counts the samples"),
        ({"input_0": np.array([["a"]])}, "input_0", "no whole array of numbers"),
        ({"input_0": with_nan()}, "input_0", r"a NaN in input_0\[4\]"),
        ({"input_1": XS}, "input_0", "has no array input_0"),
        ({"input_0": XS, "input_1": XS}, "input_1", 'the inputs are "x"'),
        ({"arr_0": XS}, "arr_0", "name it input_0"),
        ({"input_0": XS, "label": np.zeros(9)}, "label", "name it labels"),
        ({"input_0": XS, "output_0": YS[:8]}, "output_0", "8 samples in output_0 and 9 in input_0"),
        ({"input_0": XS, "output_0": YS[..., :3]}, "output_0", r'"y" is \[1, 4\]'),
        ({"input_0": XS, "output_0": YS, "output_1": YS}, "output_1", 'the outputs are "y"'),
        ({"input_0": XS, "labels": np.eye(9)[:, :4]}, "labels", r"give them the shape \[9, 1\]"),
        ({"input_0": XS, "labels": np.arange(9)}, "labels", "has 4 in labels.* from 0 to 3"),
        ({"input_0": XS, "labels": np.full(9, 0.5)}, "labels", "has 0.5 in labels"),
    ],
)
@pytest.mark.parametrize("precision", ["int8", None])
def test_a_misfit_names_its_array(forge, arrays, name, text, precision):
    with pytest.raises(InputError, match=text) as caught:
        build(forge, MODEL, arrays, to="onnx", precision=precision)
    assert (caught.value.code, caught.value.details["array"]) == ("bad_dataset", name)
    assert name in caught.value.message


@pytest.mark.parametrize(
    ("ids", "text"), [([[0.5]], "save it as int32"), ([[2**40]], "cannot take"), ([[0], [9]], "1 ")]
)
def test_values_that_the_model_cannot_take(forge, ids, text):
    model = parse_model("net (int32[1] i) => (y) { y = Gather(w, i) }", w=(4, 2))
    with pytest.raises(InputError, match=text) as caught:
        build(forge, model, np.array(ids), to="onnx")
    assert caught.value.code == "bad_dataset"


def test_objects_are_never_unpickled(forge, monkeypatch):
    file = npz(input_0=np.array([{"x": 1}], object))
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("it was unpickled"))
    with pytest.raises(InputError, match="input_0, which is no whole array of numbers"):
        forge.files(FILES | {"dataset.npz": file}, to="onnx")


def test_a_header_that_promises_more_than_the_file_holds(forge):
    header = {"descr": "<f4", "fortran_order": False, "shape": (2**40, 1, 8)}
    np.lib.format.write_array_header_1_0(member := io.BytesIO(), header)
    with pytest.raises(InputError, match="input_0, which is no whole array"):
        forge.files(FILES | {"dataset.npz": zipped({"input_0.npy": member.getvalue()})}, to="onnx")


@pytest.mark.parametrize("file", [b"", b"no zip", npz(input_0=XS)[:-40]])
def test_a_damaged_file(forge, file):
    with pytest.raises(InputError, match=r'"dataset\.npz"'):
        forge.files(FILES | {"dataset.npz": file}, to="onnx")


def test_one_that_unpacks_past_the_limit(tmp_path):
    forge = Forge(tmp_path)
    forge.builder.limits = Limits(max_unpacked_bytes=2**16)
    with pytest.raises(InputError, match="unpacks to over 65536 bytes") as caught:
        forge.files(FILES | {"dataset.npz": zipped({"input_0.npy": bytes(2**17)}, zipfile.ZIP_DEFLATED)})
    assert caught.value.code == "too_large"


def test_one_under_another_name_does_not_go_unused(forge):
    with pytest.raises(InputError, match=r'"calibration\.npz" would not be used; name it dataset\.npz'):
        forge.files(FILES | {"calibration.npz": npz(input_0=XS)}, precision="int8")


def test_a_check_takes_the_same_request(forge):
    manifest = build(forge, MODEL, XS, to="check", precision="int8", accuracy={"min_cosine": 0.9}).manifest
    assert (manifest.report.converts["native"], "precision" in manifest.request) == (True, False)
