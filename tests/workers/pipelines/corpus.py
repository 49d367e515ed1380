"""The corpus's configs on its real models. This needs `../shared`, so pytest runs it only when it is named."""

import json

import cv2
import numpy as np
import onnxruntime
import pytest
import yaml

from benchmarks.model_cases import CORPUS
from benchmarks.ocr_cases import EXAMPLE, run, warm_up
from tests.support.running import Server

CONFIGS, OCR = CORPUS / "pipelines" / "paddlecv-configs", CORPUS / "pipelines" / "ocr"
PAGES = json.loads((OCR / "expected.json").read_text())["images"]
FACES = CORPUS / "paddle" / "net_ultraface_ssd_legacy"


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), workers=2) as server:
        yield server.http


def paddle_files(case, stem):
    return {stem + end: (CORPUS / "paddle" / case / f"model{end}").read_bytes() for end in (".pdmodel", ".pdiparams")}


def store(http, config, files):
    text = config if isinstance(config, bytes) else yaml.safe_dump(config).encode()
    reply = http.post("/pipelines", files=[("config", ("config.yml", text)), *(("files", f) for f in files.items())])
    assert reply.status_code == 200, reply.text
    return reply.json()["id"]


def on_both_engines(http, pipeline_id, path):
    records = [call(http, pipeline_id, path.name, path.read_bytes())[0] for call in (run, warm_up)]
    assert [set(each["engines"].values()) for each in records] == [{"onnxruntime"}, {"native"}]
    return records


def ocr_files():
    return {
        **paddle_files("net_ppocr_v4_det", "ch_PP-OCRv3_det_infer/inference"),
        **paddle_files("net_ppocr_v4_rec", "ch_PP-OCRv3_rec_infer/inference"),
        "ch_dict.txt": (OCR / "ppocr_keys_v1.txt").read_bytes(),
    }


def assert_read(record, page, is_expected):
    assert len(record["rec_text"]) == len(page["lines"])
    for line, text, outline in zip(page["lines"], record["rec_text"], record["dt_polys"], strict=True):
        np.testing.assert_allclose(outline, line["reference"]["polygon"], atol=1)
        assert (text.replace(" ", "") == line["text"].replace(" ", "")) == is_expected(line)


def test_the_ocr_config_reads_every_upright_line(http):
    pipeline_id = store(http, (CONFIGS / "PP-OCRv3.yml").read_bytes(), ocr_files())
    for record in on_both_engines(http, pipeline_id, OCR / PAGES[0]["file"]):
        assert_read(record, PAGES[0], lambda line: True)
    for page in PAGES[1:]:
        (record,) = run(http, pipeline_id, page["file"], (OCR / page["file"]).read_bytes())
        assert_read(record, page, lambda line: line["rotation"] != 180)


def test_with_a_direction_classifier_it_reads_every_line(http):
    config = yaml.safe_load((CONFIGS / "PP-OCRv3.yml").read_bytes())
    direction, upright = yaml.safe_load(EXAMPLE.read_bytes())["MODEL"][2:4]
    direction["ClassificationOp"] |= {"model_path": "cls/model.pdmodel", "param_path": "cls/model.pdiparams"}
    config["MODEL"][2]["OcrCrnnRecOp"]["Inputs"] = ["upright.corr_image"]
    config["MODEL"][2:2] = direction, upright
    pipeline_id = store(http, config, ocr_files() | paddle_files("net_ppocr_v2_cls", "cls/model"))
    for page in PAGES:
        (record,) = run(http, pipeline_id, page["file"], (OCR / page["file"]).read_bytes())
        assert_read(record, page, lambda line: True)


def test_the_classification_config_agrees_with_the_publishers_onnx_file(http):
    path, config = OCR / "plain.png", (CONFIGS / "PP-LCNet.yml").read_bytes()
    files = paddle_files("net_ppocr_v2_cls", "PPLCNet_x1_0_infer/inference")
    pipeline_id = store(http, config, files | {"imagenet1k_label_list.txt": b"0 upright\n1 turned\n"})

    # Its short side is 256 already.
    middle = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)[16:240, 128:352]
    x = ((middle * 0.00392157 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype("float32")
    session = onnxruntime.InferenceSession(CORPUS / "onnx" / "net_ppocr_v2_cls" / "model.onnx")
    (((*scores,),),) = session.run(None, {"x": x.transpose(2, 0, 1)[None]})
    order = np.argsort(scores)[::-1]
    for record in on_both_engines(http, pipeline_id, path):
        assert record["label_names"] == [("upright", "turned")[each] for each in order]
        np.testing.assert_allclose(record["scores"], np.take(scores, order), atol=1e-4)


def test_the_detection_config_loads_and_with_the_models_own_sizes_finds_what_paddle_found(http):
    text, labels = (CONFIGS / "PP-PicoDet.yml").read_bytes(), {"categories": [{"id": 1, "name": "face"}]}
    files = paddle_files(FACES.name, "picodet_s_320_coco_lcnet/model") | {"coco_label_list.json": json.dumps(labels)}
    store(http, text, files)

    config = yaml.safe_load(text)
    resize, normalise, _ = config["MODEL"][0]["DetectionOp"]["PreProcess"]
    resize["Resize"] |= {"interp": 1, "target_size": [240, 320]}
    normalise["NormalizeImage"] = {"is_scale": False, "mean": [127] * 3, "std": [128] * 3}
    rows = np.load(FACES / "output_0.npy")
    for record in on_both_engines(http, store(http, config, files), FACES / "scene.png"):
        assert record["dt_cls_names"] == ["face"] * len(rows)
        np.testing.assert_allclose(np.c_[record["dt_scores"], record["dt_bboxes"]], rows[:, 1:], 1e-3, 1e-3)
