"""The corpus's configs on its real models. This needs `../shared`, so pytest runs it only when it is named."""

import json
import re
from pathlib import Path

import cv2
import faiss
import numpy as np
import onnxruntime
import pytest
import yaml

from benchmarks.model_cases import CORPUS
from benchmarks.ocr_cases import EXAMPLE, run, warm_up
from opforge.errors import InputError
from tests.support.running import Server
from tests.workers.pipelines.documents import CLASSES, TABLE_DICTIONARY, tokenizer_bytes
from tests.workers.pipelines.loading import load, saved, video
from tests.workers.pipelines.test_pipeline_retrieval import ID_MAP, gallery
from workers.pipelines.steps.geometry import overlaps

CONFIGS, OCR = CORPUS / "pipelines" / "paddlecv-configs", CORPUS / "pipelines" / "ocr"
PAGES = json.loads((OCR / "expected.json").read_text())["images"]
FACES = CORPUS / "paddle" / "net_ultraface_ssd_legacy"
FOR_FACES = [
    {"Resize": {"interp": 1, "keep_ratio": False, "target_size": [240, 320]}},
    {"NormalizeImage": {"is_scale": False, "mean": [127] * 3, "std": [128] * 3}},
    "Permute",
]
PUBLISHED = {path.stem: path for path in sorted((CORPUS.parent / "cases" / "paddlecv").glob("*/*.yml"))}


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
    config["MODEL"][0]["DetectionOp"]["PreProcess"] = FOR_FACES
    rows = np.load(FACES / "output_0.npy")
    for record in on_both_engines(http, store(http, config, files), FACES / "scene.png"):
        assert record["dt_cls_names"] == ["face"] * len(rows)
        np.testing.assert_allclose(np.c_[record["dt_scores"], record["dt_bboxes"]], rows[:, 1:], 1e-3, 1e-3)


def test_faces_keep_their_ids_as_the_camera_pans(http):
    config = yaml.safe_load(PUBLISHED["PP-Human"].read_bytes())
    config["MODEL"][0]["DetectionOp"]["PreProcess"] = FOR_FACES
    pipeline_id = store(http, config, paddle_files(FACES.name, "mot_ppyoloe_l_36e_pphuman/model"))
    scene, faces = cv2.imread(str(FACES / "scene.png"), cv2.IMREAD_COLOR_RGB), np.load(FACES / "output_0.npy")[:, 2:]
    records = run(http, pipeline_id, "pan.mp4", video([np.roll(scene, frame, axis=1) for frame in range(12)]))
    ids = []
    for frame, record in enumerate(records):
        shares = overlaps(faces + np.tile([frame, 0], 2), np.array(record["tk_bboxes"]))
        assert shares.max(1).min() > 0.6
        ids.append(tuple(np.take(record["tk_ids"], shares.argmax(1))))
    assert len(ids) == 12 and len(set(ids)) == 1 and len(set(ids[0])) == len(faces)


def test_joints_lie_at_the_peaks_that_tensorflow_found(http):
    case, config = (
        CORPUS / "tensorflow" / "net_pose_cpm_mobilenetv2",
        yaml.safe_load(PUBLISHED["PP-TinyPose"].read_bytes()),
    )
    step = config["MODEL"][2]["KeypointOp"]
    step |= {"model_path": "model.pb", "param_path": None, "Inputs": ["input.image"]}
    step |= {"PreProcess": [{"TopDownEvalAffine": {"trainsize": 192}}]}
    step["convert"] = {"outputs": ["Convolutional_Pose_Machine/stage_5_out"]}
    pipeline_id = store(http, {"MODEL": config["MODEL"][2:]}, {"model.pb": (case / "model.pb").read_bytes()})
    person, maps = np.load(case / "input_0.npy")[0].astype("uint8"), np.load(case / "output_0.npy")[0]
    joints = np.array(warm_up(http, pipeline_id, "person.png", saved(person))[0]["keypoints"])
    rows, columns = np.divmod(maps.reshape(-1, len(joints)).argmax(0), maps.shape[1])
    is_sure, scale = maps.max((0, 1)) > 0.3, len(person) / len(maps)
    np.testing.assert_allclose(joints[:, 2], maps.max((0, 1)), atol=1e-3)
    np.testing.assert_allclose(joints[is_sure, :2], scale * np.c_[columns, rows][is_sure], atol=scale)
    assert is_sure.sum() >= 5


def stand_in(path):
    """Loading a pipeline converts its models, and runs none."""
    if path.endswith((".pdmodel", ".pdiparams")):
        return (CORPUS / "paddle" / "op_conv_bn_hard_swish_legacy" / f"model{Path(path).suffix}").read_bytes()
    if "table_structure_dict" in path or "class_list" in path:
        return TABLE_DICTIONARY if "table" in path else CLASSES
    made = {".json": b'{"categories": [{"name": "a"}]}', ".pkl": ID_MAP, ".index": gallery(faiss.IndexFlatIP(3))}
    return made.get(Path(path).suffix, b"0 a\n1 b\n")


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_loads_unchanged(forge, name):
    text = PUBLISHED[name].read_text()
    files = {path: stand_in(path) for path in re.findall(r"paddlecv://([^\s\"']+)", text) if not path.endswith(".ttf")}
    files["tokenizer.json"] = tokenizer_bytes()
    if name.endswith(("-IE", "-SA", "-TTS")):
        with pytest.raises(InputError, match="hands its work to Paddle"):
            load(forge, text, files)
    else:
        assert len(load(forge, text, files).describe().steps) == len(yaml.safe_load(text)["MODEL"])
