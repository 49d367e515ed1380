"""The attributes of faces, people and vehicles, from the scores of PaddleClas's models. Their labels are PaddleCV's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.errors import InputError
from opforge.steps import Sample
from workers.pipelines.registry import registry
from workers.pipelines.steps.classification import KEYS

# CelebA's forty, in the model's order.
FACE = """短胡子 弯眉毛 有吸引力 眼袋 秃顶 刘海 厚嘴唇 大鼻子 黑色头发 金色头发 模糊 棕色头发 浓眉毛 胖的 双下巴 眼镜
山羊胡子 灰白头发 浓妆 高颧骨 男性 嘴巴微张 胡子\uff0c髭 小眼睛 没有胡子 鸭蛋脸 皮肤苍白 尖鼻子 发际线后移 连鬓胡子
红润双颊 微笑 直发 卷发 戴耳环 戴帽子 涂唇膏 戴项链 戴领带 年轻""".split()  # noqa: SIM905
COLOURS = ("yellow", "orange", "green", "gray", "red", "blue", "white", "golden", "brown", "black")
VEHICLES = ("sedan", "suv", "van", "hatchback", "mpv", "pickup", "bus", "truck", "estate")
UPPER = ("UpperStride", "UpperLogo", "UpperPlaid", "UpperSplice")
LOWER = ("LowerStripe", "LowerPattern", "LongCoat", "Trousers", "Shorts", "Skirt&Dress")
BAGS, AGES = ("HandBag", "ShoulderBag", "Backpack"), ("AgeLess18", "Age18-60", "AgeOver60")
SIDES = ("Front", "Side", "Back")
PERSON = (
    "Hat",
    "Glasses",
    "ShortSleeve",
    "LongSleeve",
    *UPPER,
    *LOWER,
    "Boots",
    *BAGS,
    "Hold",
    *AGES,
    "Female",
    *SIDES,
)


def _scores(outputs: list[np.ndarray], names: Sequence[str]) -> dict[str, float]:
    scores = np.atleast_2d(outputs[0])[0].ravel().tolist()
    if len(scores) != len(names):
        problem = f"the model gives {len(scores)} scores, and these attributes are {len(names)}"
        raise InputError("wrong_model", f"{problem}; check this step's model_path")
    return dict(zip(names, scores, strict=True))


def _written(scores: dict[str, float], present: Sequence[str], labels: Any) -> dict[str, Any]:
    """`class_ids` has a 1 or a 0 for each attribute, and `scores` those of the ones."""
    values = [int(name in present) for name in scores], [scores[name] for name in present], labels
    return dict(zip(KEYS, values, strict=True))


@registry.postprocess("FaceAttribute", writes=KEYS)
def face_attributes(outputs: list[np.ndarray], sample: Sample, *, threshold: float = 0.5) -> dict[str, Any]:
    """Those of 40 that a face has."""
    scores = _scores(outputs, FACE)
    present = [name for name in FACE if scores[name] > threshold]
    return _written(scores, present, present)


@registry.postprocess("VehicleAttribute", writes=KEYS)
def vehicle_attributes(
    outputs: list[np.ndarray], sample: Sample, *, color_threshold: float = 0.5, type_threshold: float = 0.5
) -> dict[str, Any]:
    """A vehicle's colour and type, in one text."""
    scores, present, parts = _scores(outputs, COLOURS + VEHICLES), [], []
    for title, names, least in (("Color", COLOURS, color_threshold), ("Type", VEHICLES, type_threshold)):
        best = max(names, key=scores.__getitem__)
        parts.append(f"{title}: ({best}, prob: {scores[best]})" if scores[best] >= least else f"{title} unknown")
        present += [name for name in names if scores[name] > least]
    return _written(scores, present, ", ".join(parts))


@registry.postprocess("PersonAttribute", writes=KEYS)
def person_attributes(
    outputs: list[np.ndarray],
    sample: Sample,
    *,
    threshold: float = 0.5,
    glasses_threshold: float = 0.3,
    hold_threshold: float = 0.6,
) -> dict[str, Any]:
    """A person's sex, age, direction, clothes and bag."""
    scores, own = _scores(outputs, PERSON), {"Glasses": glasses_threshold, "Hold": hold_threshold}
    present = [name for name in PERSON if scores[name] > own.get(name, threshold)]

    def best(*names: str) -> str:
        return max(names, key=scores.__getitem__)

    labels = [
        "Female" if "Female" in present else "Male",
        best(*AGES),
        best(*SIDES),
        *(f"{name}: {name in present}" for name in ("Glasses", "Hat")),
        f"HoldObjectsInFront: {'Hold' in present}",
        best(*BAGS) if best(*BAGS) in present else "No bag",
        " ".join(["Upper:", best("ShortSleeve", "LongSleeve"), *(name for name in UPPER if name in present)]),
        " ".join(["Lower: ", *([name for name in LOWER if name in present] or [best(*LOWER)])]),
        "Boots" if "Boots" in present else "No boots",
    ]
    return _written(scores, present, labels)
