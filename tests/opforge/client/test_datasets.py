"""`opforge dataset`, and how a data set is sent."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from opforge.client.uploads import Uploads
from opforge.errors import InputError
from opforge.project.config import Project
from tests.opforge.client.helpers import command, json_of

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 4, 6, 3), "uint8")


def save(name, content, **options):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_bytes(content.encode())
    elif path.suffix == ".npy":
        np.save(path, content)
    else:
        Image.fromarray(content).save(path, **options)


def made(line):
    command(f"dataset {line}")
    with np.load("dataset.npz") as arrays:
        return dict(arrays)


@pytest.fixture
def photos():
    for name, pixels in zip(("cat/a.png", "cat/b c.PNG", "dog/a.bmp"), PIXELS, strict=True):
        save(f"photos/{name}", pixels)
    for name in ("notes.txt", "cat/._a.png", ".git/x.png"):
        save(f"photos/{name}", "no image")


def test_images_are_normalised_in_the_layout_of_the_shape(photos):
    arrays = made("photos -i x=1x3x4x6 --reverse-channels --mean 1,2,3 --std 2 --labels folders")
    want = ((PIXELS[..., ::-1] - [1, 2, 3]) / 2).transpose(0, 3, 1, 2)[:, None]
    np.testing.assert_array_equal(arrays["input_0"], want.astype("float32"), strict=True)
    assert arrays["labels"].tolist() == [0, 0, 1]
    np.testing.assert_array_equal(made("photos -i 4x6x3:uint8")["input_0"], PIXELS, strict=True)


def test_proportions(photos):
    np.testing.assert_array_equal(made("photos -i 4x4x3 --fit crop")["input_0"], PIXELS[:, :, 1:5])
    padded = np.pad(PIXELS, [(0, 0), (1, 1), (0, 0), (0, 0)])
    np.testing.assert_array_equal(made("photos -i 6x6x3 --fit pad")["input_0"], padded)
    assert made("photos -i 1x1x8x5 --limit 2")["input_0"].shape == (2, 1, 1, 8, 5)


def test_images_as_cameras_and_editors_save_them():
    turned, grey = Image.Exif(), PIXELS[0, ..., 0]
    turned[0x0112] = 6
    save("odd/1.png", np.rot90(grey), exif=turned)
    save("odd/2.png", grey.astype("uint16") * 257)
    save("odd/3.png", np.dstack([grey, np.full_like(grey, 255)]))
    save("odd/4.png", np.zeros((4, 6, 4), "uint8"))
    np.testing.assert_array_equal(made("odd -i 4x6")["input_0"], [grey, grey, grey, np.full_like(grey, 255)])


def test_arrays_are_matched_by_name_across_folders():
    for name, number in (("b", 2), ("a", 1)):
        save(f"ids/{name}.npy", np.full((1, 3), number))
        save(f"masks/{name}.npy", np.full(3, number == 1))
        save(f"results/{name}.npy", np.float32([number]))
    save("labels.csv", '\ufefffile,class\r\n"b.npy",7\r\n\r\na 5\r\n')
    arrays = made("ids masks -i 1x3:int32 -i 1x3 --expected results --labels labels.csv")
    assert {name: (each.dtype.name, each.tolist()) for name, each in arrays.items()} == {
        "input_0": ("int32", [[[1] * 3], [[2] * 3]]),
        "input_1": ("bool", [[[True] * 3], [[False] * 3]]),
        "output_0": ("float32", [[1], [2]]),
        "labels": ("int64", [5, 7]),
    }


def test_the_same_folder_gives_the_same_bytes(photos, monkeypatch):
    assert json_of("dataset photos -i 3x4x6")["samples"] == 3
    monkeypatch.setattr("time.time", lambda: 2e9)
    command("dataset photos -i 3x4x6 -o again.npz")
    assert Path("dataset.npz").read_bytes() == Path("again.npz").read_bytes()


@pytest.mark.parametrize(
    ("line", "files", "text"),
    [
        ("nowhere", {}, 'there is no folder "nowhere"'),
        ("photos", {}, "--input: images need the input's shape"),
        ("photos -i 8x3x4x6", {}, "is not one image"),
        ("photos -i ?x3x4x6", {}, "has an open size"),
        ("photos -i 3x4x6:real", {}, '"real" is no dtype'),
        ("photos -i 3x4x6:uint8 --mean 128", {}, "values that uint8 cannot hold"),
        ("photos -i 3x4x6 --mean 1,2", {}, "--mean: give one value, or one for each of the 3"),
        ("photos -i 3x4x6 --std 0", {}, "--std: must not be 0"),
        ("photos -i 3x4x6", {"photos/z.jpg": "text"}, 'z.jpg" cannot be read as an image'),
        ("photos -i 3x4x6 --labels l.txt", {"l.txt": "cat/a.png 1"}, 'no line for "cat/b c.PNG"'),
        ("photos -i 3x4x6 --labels l.txt", {"l.txt": "a 1\nb cat"}, 'line 2 of "l.txt"'),
        ("photos -i 3x4x6 --expected y", {"y/cat/a.npy": np.ones(1)}, '"y" has no file for the sample'),
        ("x", {"x/a.npy": np.ones(2), "x/b.npy": np.ones(3)}, 'b.npy" has the shape [3], and not [2]'),
        ("x", {"x/a.npy": np.array([{}])}, "is no whole NumPy file of numbers"),
        ("x --mean 3", {"x/a.npy": np.ones(2)}, "are for images"),
        ("x --labels folders", {"x/a.npy": np.ones(2)}, "is in no subfolder"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(photos, line, files, text):
    for name, content in files.items():
        save(name, content)
    assert text in command(f"dataset {line}", 2).stderr
    assert not Path("dataset.npz").exists()


def test_a_data_set_is_sent_under_its_known_name():
    for name in ("net.onnx", "data/calibration.npz", "dataset.npz"):
        save(name, name)
    save("opforge.toml", '[models.net]\nfiles = "net.onnx"\ndataset = "data/calibration.npz"\nprecision = "int8"')
    (entry,) = Project(Path("opforge.toml")).entries
    assert entry.request == {"name": "net", "precision": "int8", "target": "host"}
    with Uploads(*entry.sent) as uploads:
        assert {name: each.path.name for name, each in uploads.by_name.items()} == {
            "net.onnx": "net.onnx",
            "dataset.npz": "calibration.npz",
        }
    with pytest.raises(InputError, match="are both data sets"):
        Uploads(["net.onnx", "dataset.npz"], "data/calibration.npz")
    with pytest.raises(InputError, match=r"make a \.npz of it with `opforge dataset`"):
        Uploads("net.onnx", "data")
