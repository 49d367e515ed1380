"""Files and zips as people send them."""

import pickle
import zipfile

import onnx
import pytest

from opforge import InputError
from opforge.specs import Limits
from tests.support.building import parse_model, run_onnxruntime, values
from tests.support.files import LFS, zipped
from tests.support.models import assert_matches
from workers.converters.common.uploads import unpack

MODEL = parse_model("g (float[1,40] x) => (y) { y = MatMul(x, w) }", w=(40, 30))
ONNX = MODEL.SerializeToString()


KERAS_PARTS = {"metadata.json": b'{"keras_version": "3.12.0"}', "config.json": b"{}", "model.weights.h5": b"\x89HDF"}
KERAS = zipped(KERAS_PARTS, zipfile.ZIP_STORED)


def with_weights_in(location):
    model = onnx.load_from_string(ONNX)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


WEIGHTS = MODEL.graph.initializer[0].raw_data


@pytest.mark.parametrize(
    "files",
    [
        {"NET.ONNX": ONNX},
        {"download": ONNX},
        {"net.onnx": ONNX, "README.md": b"# A net"},
        {
            "a.zip": zipped(
                {"top/": b"", "top/net.onnx": ONNX, "__MACOSX/top/._net.onnx": b"\0\5", "top/.DS_Store": b"x"}
            )
        },
        {"a.ZIP": zipped({"top\\net.onnx": with_weights_in("data\\w.bin"), "top\\data\\w.bin": WEIGHTS})},
        {"a.zip": zipped({"./net.onnx": with_weights_in("w.bin")}), "w.bin": WEIGHTS},
    ],
    ids=range(6),
)
def test_a_model_is_found_however_it_is_packed(forge, files):
    assert_matches(forge.mapped(files, values((1, 40))), run_onnxruntime(MODEL, values((1, 40))))


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"net.onnx": b""}, '"net.onnx" is empty'),
        ({"net.onnx": LFS}, '"net.onnx" is a Git LFS pointer'),
        ({"net.onnx": with_weights_in("w.bin"), "w.bin": LFS}, '"w.bin" is a Git LFS pointer'),
        ({"net.onnx": with_weights_in("w.bin"), "w.bin": WEIGHTS[:-8]}, '"w" whose data do not match'),
        ({"net.onnx": with_weights_in("../w.bin"), "w.bin": WEIGHTS}, "outside the upload"),
        ({"net.onnx": with_weights_in("/w.bin"), "w.bin": WEIGHTS}, "outside the upload"),
        ({"net.onnx": b"\n<!DOCTYPE html>"}, "is a web page"),
        ({"net.caffemodel": ONNX, "net.onnx": ONNX}, "there are caffe and onnx files"),
        ({"net.tflite": ONNX}, '"net.tflite" is no tflite file, and looks like onnx'),
        ({"a.onnx": ONNX, "b.onnx": ONNX}, '"a.onnx" and "b.onnx" could each be the model'),
        ({"net.h5": b"\x89HDF\r\n"}, r"is a Keras model.*model\.export\("),
        ({"net.bin": b"\x89HDF\r\n"}, r"is an HDF5 file.*model\.export\("),
        *(({name: KERAS}, r"is a Keras model.*model\.export\(") for name in ("a.keras", "a.zip", "a.pb")),
        ({"a.zip": zipped({"best/a.keras": KERAS, "best/log.json": b"{}"})}, r"a\.keras.*model\.export\("),
        (KERAS_PARTS, r"model\.export\("),
        ({"net.ort": b"\x14\0\0\0ORTM"}, "ONNX Runtime's own .ort format"),
        ({"best.ckpt": b"PK\3\4"}, '"best.ckpt" is a training checkpoint'),
        ({"notes.txt": b"hello"}, '"notes.txt" is of no known format'),
        ({"a.zip": zipped({"net.onnx": ONNX})[:-40]}, '"a.zip" cannot be unzipped'),
        ({"a.zip": zipped({"../net.onnx": ONNX})}, "lies outside it"),
        ({"a.zip": zipped({"top/": b""})}, "holds no files"),
    ],
    ids=range(23),
)
def test_a_bad_upload_is_named_with_its_cause(forge, files, complaint):
    with pytest.raises(InputError, match=complaint):
        forge.files(files, to="onnx")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


# Its first bytes are also those of an ONNX file.
SAFETENSORS = (0x0408).to_bytes(8, "little") + b'{"w": {}}'.ljust(0x0408)


@pytest.mark.parametrize(
    ("files", "lines"),
    [
        ({"best.pt": zipped({"best/data.pkl": pickle.dumps(Trap())})}, ["torch.load('best.pt')", "torch.export.save("]),
        ({"old.pth": pickle.dumps(Trap(), 2)}, ["torch.load('old.pth')", "convert(model, example_inputs)"]),
        ({"model.safetensors": SAFETENSORS}, ["load_file('model.safetensors')", "opforge convert FOLDER"]),
        ({"a.zip": zipped({"a/config.json": b"{}", "a/model.safetensors": SAFETENSORS})}, ["pip install torch"]),
        ({"config.json": b"{}", "pytorch_model.bin": pickle.dumps(Trap())}, ["opforge convert FOLDER"]),
    ],
)
def test_pytorchs_weights_get_the_lines_that_export_them(forge, files, lines):
    with pytest.raises(InputError) as caught:
        forge.files(files)
    assert caught.value.code == "unsupported_format"
    assert [line for line in lines if line not in caught.value.message] == []


@pytest.mark.parametrize("files", [{"net.pt": ONNX}, {"net.onnx": ONNX, "model.safetensors": SAFETENSORS}])
def test_a_model_beside_such_weights_or_with_their_name_converts(forge, files):
    assert forge.files(files, to="check").manifest.report.format == "onnx"


def test_zips_unpack_to_no_more_than_the_limit_together(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.zip").write_bytes(zipped({f"{name}.onnx": bytes(600)}))
    assert list(unpack(tmp_path, ["a.zip"], tmp_path, Limits(max_unpacked_bytes=1000)).paths) == ["a.onnx"]
    with pytest.raises(InputError, match=r'"b\.zip" unpacks to over 1000 bytes'):
        unpack(tmp_path, ["a.zip", "b.zip"], tmp_path, Limits(max_unpacked_bytes=1000))
