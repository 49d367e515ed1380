"""`preprocess` on a camera's frames, against OpenCV."""

import io

import cv2
import numpy as np
import pytest

from opforge import ConvertOptions
from opforge.errors import InputError
from tests.support.building import parse_model

FRAME = np.random.default_rng(0).integers(16, 236, (54, 48), "uint8")
IMAGE = np.random.default_rng(1).integers(0, 256, (36, 48, 3), "uint8")
MEAN, STD = [120, 110, 100], [50, 60, 70]


def convert(forge, shape, steps, kind="float", opset=21, **options):
    model = parse_model(f"g ({kind}[{', '.join(map(str, shape))}] x) => (y) {{ y = Identity(x) }}", opset)
    return forge.model(model, inputs=[{"name": "x", "preprocess": steps}], **options)


def as_nchw(image):
    return image.astype("float32").transpose(2, 0, 1)[np.newaxis]


@pytest.mark.parametrize(("to", "opset"), [("native", 7), ("onnx", 21), ("openvino", 11)])
def test_a_frame_is_cropped_converted_resized_padded_and_normalised(forge, to, opset):
    steps = {"pixel_format": "nv21", "size": [36, 48], "crop": {"top": 3, "left": 5, "height": 31, "width": 40}}
    steps |= {"resize": "linear", "reverse_channels": True, "mean": MEAN, "std": STD}
    steps |= {"padding": {"top": 1, "bottom": 2, "right": 3, "value": [1, 2, 3]}}
    built = convert(forge, (1, 3, 14, 53), steps, opset=opset, to=to)
    colours = cv2.cvtColor(FRAME, cv2.COLOR_YUV2BGR_NV21)[3:34, 5:45].astype("float32")
    padded = cv2.copyMakeBorder(cv2.resize(colours, (50, 11)), 1, 2, 0, 3, cv2.BORDER_CONSTANT, value=(1, 2, 3))
    got = built(FRAME[np.newaxis])[0].transpose(1, 2, 0) * STD + MEAN
    # OpenCV's coefficients have three decimals.
    assert abs(got - padded).max() <= 1.001 and abs(got - padded).mean() < 0.1
    assert (built.manifest.inputs[0].shape, built.manifest.inputs[0].dtype) == ([1, 54, 48], "uint8")
    assert built.manifest.verification.status == "passed"


def test_frames_come_in_batches_for_a_model_of_bytes_with_channels_last(forge):
    steps = {"pixel_format": "NV12", "color_matrix": "bt601_full"}
    built = convert(forge, ("n", 36, 48, 3), steps, "uint8", dims={"n": {"max": 3}})
    luma, chroma = FRAME[:36], FRAME[36:].reshape(18, 24, 2).repeat(2, 0).repeat(2, 1)
    wanted = cv2.cvtColor(np.dstack([luma, chroma[..., ::-1]]), cv2.COLOR_YCrCb2RGB)
    got = built(np.stack([FRAME, FRAME]))
    assert got.shape == (2, 36, 48, 3) and abs(got.astype(int) - wanted).max() <= 1


def test_int8_is_calibrated_on_frames(forge):
    model = parse_model("g (float[1, 3, 16, 16] x) => (y) { y = Conv(x, w) }", w=(8, 3, 3, 3))
    inputs = [{"name": "x", "preprocess": {"pixel_format": "NV12", "size": [36, 48], "resize": "linear", "std": STD}}]
    np.savez(frames := io.BytesIO(), input_0=np.stack([FRAME, FRAME[::-1]])[:, np.newaxis])
    files = {"net.onnx": model.SerializeToString(), "dataset.npz": frames.getvalue()}
    built = forge.files(files, inputs=inputs, precision="int8")
    wanted = forge.model(model, inputs=inputs, to="onnx")(FRAME[np.newaxis])
    assert "integer_conv" in built.kernels
    np.testing.assert_allclose(built(FRAME[np.newaxis]), wanted, atol=abs(wanted).max() / 30)


@pytest.mark.parametrize(("method", "flag"), [("linear", cv2.INTER_LINEAR), ("nearest", cv2.INTER_NEAREST)])
@pytest.mark.parametrize("size", [(9, 100), (36, 7)])
def test_an_image_is_resized_as_opencv_does(forge, method, flag, size):
    steps = {"dtype": "uint8", "layout": "NHWC", "size": [36, 48], "resize": method}
    wanted = cv2.resize(IMAGE.astype("float32"), size[::-1], interpolation=flag)
    got = convert(forge, (1, 3, *size), steps, to="onnx")(IMAGE[np.newaxis])
    np.testing.assert_allclose(got, as_nchw(wanted), atol=2e-3)


def test_a_matrix_rounds_halves_up_and_takes_open_sizes(forge):
    matrix = {"rows": [[0.5, 1.25, -1]], "input_offsets": [1, 0, 2], "output_offsets": [3]}
    steps = {"dtype": "uint8", "layout": "NHWC", "color_matrix": matrix}
    built = convert(forge, (1, 1, "h", 48), steps, dims={"h": {"max": 40}})
    wanted = (((IMAGE.astype(int) - [1, 0, 2]) @ [2, 5, -4] + 2 >> 2) + 3).clip(0, 255)
    np.testing.assert_array_equal(built(IMAGE[np.newaxis])[0, 0], wanted)


@pytest.mark.parametrize(
    ("shape", "steps", "words"),
    [
        ((1, 3, 9, 8), {"pixel_format": "NV12"}, "even sides"),
        ((1, 1, 8, 8), {"pixel_format": "NV12"}, "takes 1 channels; give as many rows"),
        ((1, 3, "h", 8), {"pixel_format": "NV12"}, "height or width is open"),
        ((3, 8, 8), {"pixel_format": "NV12"}, "four dimensions"),
        ((1, 3, 8, 8), {"size": [9, 8]}, 'add "resize"'),
        ((1, 3, 8, 8), {"size": [9, 8], "crop": {"top": 2, "height": 8, "width": 8}}, "passes the edge"),
        ((1, 3, 8, 8), {"padding": {"left": 8}}, "leaves nothing"),
        ((1, 3, 8, 8), {"padding": {"left": 1, "value": [1, 2]}}, "one for each channel"),
    ],
)
def test_a_frame_that_does_not_fit_is_refused(forge, shape, steps, words):
    with pytest.raises(InputError, match=words):
        convert(forge, shape, steps, to="onnx")


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ({"pixel_format": "NV12", "layout": "NHWC"}, "planes of uint8"),
        ({"resize": "linear"}, 'give its "size"'),
        ({"color_matrix": "srgb"}, "one of bt601"),
        ({"color_matrix": {"rows": [[1, 0], [1]]}}, "rows of one length"),
    ],
)
def test_steps_that_make_no_sense_are_refused_at_once(steps, words):
    with pytest.raises(ValueError, match=words):
        ConvertOptions.model_validate({"inputs": [{"name": "x", "preprocess": steps}]})
