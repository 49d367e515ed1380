"""Pages of text, and the OCR models that both opforge and RapidOCR read them with."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import httpx
import yaml
from PIL import Image, ImageDraw, ImageFont

EXAMPLE = Path(__file__).parents[1] / "examples" / "pipelines" / "ocr.yml"
RAPIDOCR_MODELS = Path(str(files("rapidocr") / "models"))
DIRECTION_MODEL = RAPIDOCR_MODELS / "ch_ppocr_mobile_v2.0_cls_mobile.onnx"
TEXT = """Invoice number 48213|Total 397.50|Next train to Cambridge|Handle with care|Weight 25 kg|Quiet coach
Payment is due within 30 days|Thank you for your order|Departures|Keep this receipt|Platform 9 at 14:35"""
LINES = TEXT.replace("\n", "|").split("|")


def page(width: int, height: int, lines: Sequence[str], size: int, upside_down: Sequence[int] = ()) -> Image.Image:
    """Black lines on white, evenly spaced."""
    image, font = Image.new("RGB", (width, height), "white"), ImageFont.load_default(size)
    for number, text in enumerate(lines):
        line = Image.new("RGB", (round(font.getlength(text)) + 4, size * 3 // 2), "white")
        ImageDraw.Draw(line).text((2, 0), text, "black", font)
        top = round((number + 0.5) * height / len(lines) - line.height / 2)
        image.paste(line.rotate(180 * (number in upside_down)), (size + number % 3 * size, top))
    return image


def encoded(image: Image.Image, kind: str = "PNG") -> bytes:
    image.save(data := io.BytesIO(), kind)
    return data.getvalue()


@dataclass(frozen=True)
class Models:
    """With no dictionary, the recogniser's file holds it."""

    detector: Path = RAPIDOCR_MODELS / "PP-OCRv6_det_small.onnx"
    recogniser: Path = RAPIDOCR_MODELS / "PP-OCRv6_rec_small.onnx"
    dictionary: Path | None = None

    def store(self, http: httpx.Client, threads: int = 1) -> str:
        """The id of the example's pipeline, with these models."""
        config = yaml.safe_load(EXAMPLE.read_bytes())
        steps = {settings["name"]: settings for step in config["MODEL"] for settings in step.values()}
        config["ENV"]["cpu_threads"] = threads
        models = {"det": self.detector, "direction": DIRECTION_MODEL, "rec": self.recogniser}
        uploads = {steps[name]["model_path"]: path for name, path in models.items()}
        if self.dictionary:
            steps["rec"]["PostProcess"] = [{"CTCLabelDecode": {"character_dict_path": "dictionary.txt"}}]
            uploads["dictionary.txt"] = self.dictionary
        parts = [("files", (name, path.read_bytes())) for name, path in uploads.items()]
        reply = http.post("/pipelines", files=[("config", ("ocr.yml", yaml.safe_dump(config).encode())), *parts])
        assert reply.status_code == 200, reply.text
        return str(reply.json()["id"])

    def in_rapidocr(self, threads: int = 1) -> Any:
        """With the example's settings. As every file is named, it downloads nothing."""
        from rapidocr import RapidOCR

        detection = {"limit_side_len": 960, "limit_type": "max", "box_thresh": 0.6, "unclip_ratio": 1.5}
        detection |= {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "use_dilation": False}
        settings = {
            "Global.log_level": "error",
            "EngineConfig.onnxruntime.intra_op_num_threads": threads,
            # Off by default, and faster.
            "EngineConfig.onnxruntime.enable_cpu_mem_arena": True,
            "Det.model_path": str(self.detector),
            "Cls.model_path": str(DIRECTION_MODEL),
            "Rec.model_path": str(self.recogniser),
            "Rec.rec_keys_path": self.dictionary and str(self.dictionary),
        }
        return RapidOCR(params=settings | {f"Det.{name}": value for name, value in detection.items()})


def run(http: httpx.Client, pipeline_id: str, name: str, content: bytes) -> list[dict[str, Any]]:
    reply = http.post(f"/pipelines/{pipeline_id}/run?wait=300", files=[("files", (name, content))], timeout=310)
    assert reply.status_code == 200, reply.text
    return list(reply.json()["result"])


def warm_up(http: httpx.Client, pipeline_id: str, name: str, content: bytes) -> list[dict[str, Any]]:
    """The records, once the builds that this file starts have ended."""
    run(http, pipeline_id, name, content)
    for build in http.get(f"/pipelines/{pipeline_id}").json()["builds"]:
        job = http.get(f"/jobs/{build['job']}?wait=300", timeout=310).json()
        assert job["status"] == "succeeded", job
    return run(http, pipeline_id, name, content)
