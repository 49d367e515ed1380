"""A config is checked when it is loaded, and a fault is named."""

import pytest

from opforge.errors import InputError
from opforge.pipelines.files import as_pairs, files_for
from opforge.plugin import Registry
from ops.plugins import load_registry
from tests.workers.pipelines.loading import COLOUR_CONFIG, COLOUR_FILES, load, plain, record_of
from workers.pipelines.paths import Paths

OUTPUT = "  - ClasOutput:"
WANT = {"class_ids": [1, 2], "scores": [0.8, 0.4], "label_names": ["green", "blue"]}


def before_output(step):
    return OUTPUT, f"  - {step}\n{OUTPUT}"


def turning(inputs, settings="class_num: 2, threshold: 1"):
    return f"ClsCorrectionOp: {{name: turn, {settings}, Inputs: [{inputs}]}}"


TURNED = "input.image, cls.class_ids, cls.scores"
FAULTS = [
    ("ClassificationOp", "ClasificationOp", "unknown_step", 'no step "ClasificationOp"; did you mean ClassificationOp'),
    ("ToCHWImage", "ToCHW", "unknown_step", 'cls.PreProcess: there is no PreProcess entry "ToCHW"'),
    ("cls.scores", "cls.score", "unknown_key", 'vis.Inputs: no step writes "cls.score"; use one of cls.class_ids'),
    ("- input.image", "- crop.crop_image", "unknown_key", 'no step writes "crop.crop_image"'),
    ("cls.scores, ", "", "missing_key", "ClasOutput draws scores"),
    (*before_output(turning("input.image")), "missing_key", "reads image, class_ids, scores, and 1 are given"),
    (*before_output(turning("cls.class_ids, input.image, cls.scores")), "bad_config", "in the place of image"),
    (*before_output(turning(TURNED, "class_num: 2")), "bad_config", "turn.threshold: is missing"),
    (*before_output(turning(TURNED, "class_num: 3, threshold: 1")), "bad_config", "turn.class_num: .* 2 or 4"),
    ("- input.image\n", f"- turn.corr_image\n  - {turning(TURNED)}\n", "cycle", "cls -> turn -> cls form a cycle"),
    ("name: vis", "name: cls", "bad_config", '"cls" is taken'),
    ("      name: vis\n", "", "bad_config", r"MODEL\[1\].ClasOutput.name: is missing"),
    (*before_output("SegOutput: {name: seg, Inputs: [input.image]}"), "bad_config", "both outputs"),
    ("colours/model.onnx", "det/inference.pdmodel", "missing_file", 'cls.model_path: .* "det/inference.pdmodel"'),
    ("paddlecv://dict/labels.txt", __file__, "missing_file", "Topk.* no upload has a name"),
    ("colours/model.onnx", "labels.txt", "unsupported_format", "cls.model_path"),
    ("model_path", "modelpath", "bad_config", "cls.modelpath: there is no such setting; use model_path"),
    ("topk: 2", "top_k: 2", "bad_config", "Topk.top_k: there is no such setting; use topk"),
    ("topk: 2", "topk: 0", "bad_config", "cls.PostProcess.Topk.topk"),
    ("topk: 2", "topk: 2\n            topk: 3", "bad_config", 'line 19: "topk" is given twice'),
    ("std: [1, 1, 1]", "std: [1, 0, 1]", "bad_config", "std: must not be 0"),
    ("'1./255.'", "len('a')/255", "bad_config", "NormalizeImage.scale: .* number"),
    ("topk: 2", "topk: !!python/object/apply:len [[1]]", "bad_config", "line 18: .*write plain YAML"),
    ("      name: cls", "\tname: cls", "bad_config", "line 7"),
    ("- ToCHWImage:", "- ToCHWImage:\n        - CropImage: {size: 2}", "bad_config", "put it before ToCHWImage"),
    ("      PostProcess:", "      PostProcess: []\n      delete_pass:", "bad_config", "end this list with Topk"),
    ("batch_size: 8", "topk: 1", "bad_config", "cls.topk: there is no such setting; .* under its PreProcess or Post"),
    ("name: vis", "name: vis\n      colour: red", "bad_config", "vis.colour: .* ClasOutput takes font_path, so remove"),
    (*before_output("BboxCropOp: {name: b, image_shape: 2, Inputs: [input.image, cls.scores]}"), "bad_config", "none"),
    ("MODEL:", "Global:", "bad_config", 'has no "MODEL"'),
]


@pytest.mark.parametrize(("old", "new", "code", "cause"), FAULTS, ids=[row[3] for row in FAULTS])
def test_a_fault_is_named(forge, old, new, code, cause):
    assert old in COLOUR_CONFIG
    with pytest.raises(InputError, match=cause) as caught:
        load(forge, COLOUR_CONFIG.replace(old, new))
    assert (caught.value.status, caught.value.code) == (422, code)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [(b"", "is empty"), ("0 red".encode("utf-16"), "not UTF-8"), (b"0 red\n0 green", "line 2 must have a new id")],
)
def test_a_bad_file_of_labels_is_named(forge, labels, cause):
    with pytest.raises(InputError, match=f"class_id_map_file: .*{cause}"):
        load(forge, COLOUR_CONFIG, COLOUR_FILES | {"labels.txt": labels})


@pytest.mark.parametrize(
    "config",
    [
        COLOUR_CONFIG,
        COLOUR_CONFIG.replace("\n", " \r\n").encode("utf-8-sig"),
        COLOUR_CONFIG.encode("utf-16"),
        COLOUR_CONFIG.replace("paddlecv://models/colours/", "C:\\models\\colours\\"),
        "best: &best 2\n" + COLOUR_CONFIG.replace("topk: 2", "topk: *best").replace("ToCHWImage:", "ToCHWImage"),
    ],
    ids=["plain", "windows", "utf-16", "backslashes", "anchors"],
)
def test_a_config_as_people_save_it(forge, config):
    pipeline = load(forge, config)
    assert pipeline.describe().notices == []
    rest = {"fn": "image.png", "engines": {"cls": "onnxruntime"}, "picture": "image.png"}
    assert record_of(forge, pipeline, plain()) == WANT | rest


def test_settings_of_paddles_engine_change_nothing(forge):
    engine = "batch_size: 3\n      image_shape: [3, 8, 8]\n      delete_pass: [fc_fuse_pass]"
    assert record_of(forge, load(forge, COLOUR_CONFIG.replace("batch_size: 8", engine)), plain()).items() > WANT.items()


def test_a_missing_font_is_a_notice(forge):
    pipeline = load(forge, COLOUR_CONFIG + "      font_path: paddlecv://fonts/simfang.ttf\n")
    (font,) = pipeline.describe().notices
    assert "simfang.ttf" in font
    assert "picture" in record_of(forge, pipeline, plain())


def test_pictures_can_be_turned_off(forge):
    pipeline = load(forge, COLOUR_CONFIG.replace("ENV:", "ENV:\n  save_img: False"))
    assert "picture" not in record_of(forge, pipeline, plain())


def test_a_path_means_the_upload_with_most_of_its_end():
    paths = Paths(dict.fromkeys(["model.pdmodel", "det/model.pdmodel", "a/rec/x.txt", "b/rec/x.txt"]))
    assert paths.name_of("paddlecv://models/det/model.pdmodel") == "det/model.pdmodel"
    assert paths.name_of("paddlecv://models/my_det/model.pdmodel") == "model.pdmodel"
    with pytest.raises(InputError, match=r'could be "a/rec/x\.txt" or "b/rec/x\.txt"'):
        paths.name_of("rec/x.txt")


def test_the_client_finds_a_configs_files_only_in_the_folders_given(tmp_path):
    for name in ("project/labels.txt", "project/unused.txt", "zoo/colours/model.onnx", "private.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    config = tmp_path / "project" / "config.yml"
    config.write_text(f"{COLOUR_CONFIG}others: [../private.txt, {tmp_path}/private.txt]")
    assert files_for(config, as_pairs(tmp_path / "zoo")) == {
        "colours/model.onnx": tmp_path / "zoo/colours/model.onnx",
        "labels.txt": tmp_path / "project/labels.txt",
    }


def test_a_steps_name_is_its_own():
    with pytest.raises(ValueError, match="BboxCropOp"):
        (registry := Registry()).include(load_registry())
        registry.step("BboxCropOp", kind="connector")(lambda image: {})


def test_a_tokenizer_is_found_though_no_config_names_it(tmp_path):
    (tmp_path / "tokenizer.json").touch()
    (config := tmp_path / "ser.yml").write_text("PreProcess:\n  - VQATokenLabelEncode:\n")
    assert files_for(config, []) == {"tokenizer.json": tmp_path / "tokenizer.json"}
