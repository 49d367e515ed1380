"""Attributes, pose and mattes. Values marked so are those of PaddleCV's own Python."""

import io

import numpy as np
import pytest
from PIL import Image

from opforge.errors import InputError
from opforge.steps import Sample
from tests.workers.pipelines.loading import load, model_bytes, noise, run_files, saved
from workers.pipelines.builtin import registry

PLANES = {"model.onnx": model_bytes("g (float[1, 3, H, W] x) => (y) { y = Identity(x) }")}
UNIT = {"mean": [0, 0, 0], "std": [1, 1, 1]}


def scores(count):
    return (np.arange(count) * 7 % 16 / 16)[np.newaxis]


def spots():
    """Each colour peaks at a joint."""
    y, x = np.mgrid[:120, :160]
    joints = [(70.3, 40.6), (84.5, 61.2), (77.0, 83.8)]
    return np.dstack([250 * np.exp(-((x - a) ** 2 + (y - b) ** 2) / 50) for a, b in joints]).astype("uint8")


@pytest.mark.parametrize(
    ("entry", "count", "paddlecv"),
    [
        (
            "FaceAttribute",
            40,
            (
                "0010101001010101001010100101010100101010",
                [
                    "有吸引力",
                    "秃顶",
                    "厚嘴唇",
                    "金色头发",
                    "棕色头发",
                    "胖的",
                    "眼镜",
                    "浓妆",
                    "男性",
                    "胡子\uff0c髭",
                    "鸭蛋脸",
                    "尖鼻子",
                    "连鬓胡子",
                    "微笑",
                    "戴耳环",
                    "涂唇膏",
                    "戴领带",
                ],
            ),
        ),
        (
            "PersonAttribute",
            26,
            (
                "01101010010101010010101001",
                [
                    "Female",
                    "Age18-60",
                    "Back",
                    "Glasses: True",
                    "Hat: False",
                    "HoldObjectsInFront: True",
                    "HandBag",
                    "Upper: ShortSleeve UpperStride UpperPlaid",
                    "Lower:  LowerPattern Trousers Skirt&Dress",
                    "No boots",
                ],
            ),
        ),
        ("VehicleAttribute", 19, ("0010101001010101001", "Color: (black, prob: 0.9375), Type: (estate, prob: 0.875)")),
    ],
)
def test_attributes(entry, count, paddlecv):
    finish, sample = registry.transforms[entry, ""].function, Sample(noise(1, 1), noise(1, 1))
    found = finish([scores(count)], sample)
    assert ("".join(map(str, found["class_ids"])), found["label_names"]) == paddlecv
    assert found["scores"] == scores(count)[0, np.flatnonzero(found["class_ids"])].tolist()
    with pytest.raises(InputError, match=f"gives 1000 scores, and these attributes are {count}"):
        finish([scores(1000)], sample)


@pytest.mark.parametrize(
    ("use_dark", "paddlecv"),
    [
        (True, [[70.29, 40.584, 0.941], [84.509, 61.217, 0.961], [77.0, 83.809, 0.969]]),
        (False, [[69.667, 40.0, 0.941], [84.333, 61.333, 0.961], [77.0, 84.0, 0.969]]),
    ],
)
def test_joints_are_placed_in_the_whole_image(forge, use_dark, paddlecv):
    joints = {"name": "kpt", "model_path": "model.onnx", "Inputs": ["crop.crop_image", "crop.tl_point"]}
    joints["PreProcess"] = [{"TopDownEvalAffine": {"trainsize": [24, 32]}}, {"NormalizeImage": UNIT}, "Permute"]
    steps = [
        {"BboxExpandCropOp": {"name": "crop", "Inputs": ["input.image", "input.bbox"]}},
        {"KeypointOp": joints | {"PostProcess": [{"HRNetPostProcess": {"use_dark": use_dark}}]}},
        {"KptOutput": {"name": "out", "Inputs": ["input.image", "kpt.keypoints", "kpt.kpt_scores"]}},
    ]
    given = [{"fn": "one.png", "bbox": [[65.5, 30, 90, 95]]}, {"fn": "none.png", "bbox": []}]
    files = dict.fromkeys(["one.png", "none.png"], saved(spots()))
    (one, none), _ = run_files(forge, load(forge, steps, PLANES), files, given)
    np.testing.assert_allclose(one["keypoints"], [paddlecv], atol=0.01)
    assert none["keypoints"] == [] and "picture" in one and "picture" in none


@pytest.mark.parametrize(("output", "mode"), [("HumanSegOutput", "RGBA"), ("MattingOutput", "L")])
def test_a_matte_is_saved_exactly(forge, output, mode):
    segment = {"name": "seg", "model_path": "model.onnx", "PostProcess": ["SegPostProcess"], "Inputs": ["input.image"]}
    steps = [
        {"SegmentationOp": segment | {"PreProcess": [{"Normalize": UNIT}, "ToCHWImage"]}},
        {output: {"name": "out", "Inputs": ["input.fn", "input.image", "seg.seg_map"]}},
    ]
    (record,), folder = run_files(forge, load(forge, steps, PLANES), {"a.jpg": saved(spots(), "JPEG")})
    picture, image = Image.open(folder / record["picture"]), np.array(Image.open(io.BytesIO(saved(spots(), "JPEG"))))
    assert (record["picture"], picture.mode) == ("a.png", mode)
    np.testing.assert_allclose(np.array(picture.getchannel(mode[-1]), int), image[..., 1], atol=1)
    assert mode == "L" or np.array_equal(np.array(picture)[..., :3], image)
