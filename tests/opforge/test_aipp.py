"""An AIPP file gives the numbers of AIPP's own integer arithmetic."""

import numpy as np
import pytest

from opforge.errors import InputError
from opforge.omg.aipp import read_aipp
from tests.support.building import parse_model

FRAME = np.random.default_rng(0).integers(0, 256, (18, 16), "uint8")
IMAGE = np.random.default_rng(1).integers(0, 256, (12, 16, 3), "uint8")
YUV = np.dstack([FRAME[:12], FRAME[12:].reshape(6, 8, 2).repeat(2, 0).repeat(2, 1)]).astype("int64")
JPEG = np.array([[256, 0, 359], [256, -88, -183], [256, 454, 0]])
NV12, RGB = "input_format: YUV420SP_U8", "input_format: RGB888_U8"
SOURCE = "src_image_size_w: 16 src_image_size_h: 12"


def fields(matrix):
    return " ".join(f"matrix_r{r}c{c}: {number}" for (r, c), number in np.ndenumerate(matrix))


def converted(pixels, matrix, before=0, after=0):
    return ((((pixels.astype("int64") - before) @ np.transpose(matrix) + 128) >> 8) + after).clip(0, 255)


BGR = converted(YUV, [[298, 516, 0], [298, -100, -208], [298, 0, 409]], [16, 128, 128])
CASES = {
    "defaults": (f"{NV12} csc_switch: true min_chn_1: 117", BGR - [0, 117, 0]),
    "a matrix on NV21": (
        f"{NV12} csc_switch: true rbuv_swap_switch: true {fields(JPEG)} input_bias_0: 0",
        converted(YUV[..., [0, 2, 1]], JPEG, [0, 128, 128]),
    ),
    "no conversion": (f"{NV12} {fields(JPEG)}", YUV),
    "BGR to grey": (
        f"{RGB} csc_switch: true rbuv_swap_switch: true {fields([[76, 150, 30]])} output_bias_0: 3",
        converted(IMAGE[..., ::-1], [[76, 150, 30]], after=3),
    ),
    "a crop and padding": (
        f"""{NV12} {SOURCE} csc_switch: true crop: true load_start_pos_h: 2 load_start_pos_w: 4 mean_chn_0: 10
        var_reci_chn_2: 0.5 padding: true left_padding_size: 2 bottom_padding_size: 1 padding_value: 7""",
        np.pad((BGR[2:8, 4:14] - [10, 0, 0]) * [1, 1, 0.5], [(0, 1), (2, 0), (0, 0)], constant_values=7),
    ),
    "a resize by half": (f"{RGB} {SOURCE} resize: true", IMAGE.reshape(6, 2, 8, 2, 3).mean((1, 3))),
}


@pytest.mark.parametrize(("block", "pixels"), CASES.values(), ids=CASES)
def test_a_static_block(forge, tmp_path, block, pixels):
    want = pixels.transpose(2, 0, 1)[np.newaxis]
    (tmp_path / "aipp.cfg").write_text(f"aipp_op {{ aipp_mode: static {block} }}")
    steps = read_aipp(tmp_path / "aipp.cfg")[0].preprocess("x", want.shape, "NCHW")
    model = parse_model(f"g (float{list(want.shape)} x) => (y) {{ y = Identity(x) }}")
    built = forge.model(model, inputs=[{"name": "x", "preprocess": steps}])
    np.testing.assert_array_equal(built((FRAME if NV12 in block else IMAGE)[np.newaxis]), want)


@pytest.mark.parametrize(
    ("block", "words"),
    [
        (f"{RGB} padding: true left_padding_size: -2", "left_padding_size: -2 is negative"),
        (f"{RGB} crop: true resize: true crop_size_h: -4", "crop_size_h: -4 is negative"),
        (f"{NV12} resize: true src_image_size_w: 11", "src_image_size_w: .* has even sides"),
    ],
)
def test_a_size_that_cannot_be_is_refused_by_its_field(tmp_path, block, words):
    (tmp_path / "aipp.cfg").write_text(f"aipp_op {{ {block} }}")
    with pytest.raises(InputError, match=words):
        read_aipp(tmp_path / "aipp.cfg")[0].preprocess("x", [1, 3, 8, 8], "NCHW")
