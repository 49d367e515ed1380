"""The five PP-Structure configs, unchanged, through HTTP: real OCR models, and stand-ins in Paddle's format.

This needs `../shared`, so pytest runs it only when it is named.
"""

import numpy as np
import pytest

from benchmarks.model_cases import CORPUS
from benchmarks.ocr_cases import encoded, page, run
from tests.support.formats.paddle_building import op, pdmodel
from tests.support.running import Server
from tests.workers.pipelines.corpus import ocr_files, store
from tests.workers.pipelines.documents import CLASSES, TABLE_DICTIONARY, TAGS, table_outputs, tokenizer_bytes

SYSTEMS = CORPUS.parent / "cases" / "paddlecv" / "system"
PAGE = page(320, 240, ["form", "name", "ada"], 36)
TEXT, TABLE = [0, 0, 320, 80], [0, 80, 320, 240]
ROWS = ["<tr>", "<td></td>", "</tr>"] * 2


def constant(shape, *arrays):
    weights = {f"c{n}": each.astype("float32") for n, each in enumerate(arrays)}
    ops = [op("reduce_mean", "x", "mean", dim=[0], reduce_all=True), op("scale", "mean", "zero", scale=0.0, bias=0.0)]
    ops += [op("elementwise_add", {"X": name, "Y": "zero"}, f"y{name}", axis=-1) for name in weights]
    return pdmodel(ops, {"x": shape}, " ".join(f"y{name}" for name in weights), weights)


def stand_ins():
    tokens = {f"x_{n}": np.zeros((1, 512, 4) if n == 1 else (1, 512), "int64") for n in range(4)}
    pairs = {"x_5": np.zeros((1, 513, 3), "int64"), "x_6": np.zeros((1, 2, 2), "int64")}
    tagging = op("lookup_table_v2", {"Ids": "x_0", "W": "tags"}, "y", padding_idx=-1)
    linking = op("gather", {"X": "x_6", "Index": "columns"}, "flat", axis=2)
    models = {
        "text_image_orientation": constant((1, 3, 224, 224), np.array([[0.1, 0.7, 0.1, 0.1]])),
        "ch_PP-StructureV2_picodet_lcnet_x1_0_fgd_layout": constant(
            (1, 3, 800, 608), np.array([[1, 0.9, *TABLE], [0, 0.8, *TEXT]])
        ),
        "ch_PP-StructureV2_SLANet": constant((1, 3, 488, 488), *table_outputs(ROWS, [[0, 0, 1, 0.6], [0, 0.6, 1, 1]])),
        "PP-Structure_ser_vi_layoutxlm_xfund": pdmodel(
            [tagging], tokens, "y", {"tags": np.eye(7, dtype="float32")[TAGS]}
        ),
        "PP-Structure_re_vi_layoutxlm_xfund": pdmodel(
            [linking, op("reshape2", "flat", "y", shape=[1, -1, 7, 2])],
            tokens | pairs,
            "y",
            {"columns": np.array([0] * 6 + [1] * 8)},
        ),
    }
    return {
        f"{folder}_infer/{name.replace('net', 'inference')}": content
        for folder, files in models.items()
        for name, content in files.items()
    }


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    files = {
        "text_image_orientation_label_list.txt": b"0 0\n1 90\n2 180\n3 270\n",
        "layout_publaynet_dict.txt": b"text\ntable\n",
        "table_structure_dict_ch.txt": TABLE_DICTIONARY,
        "class_list_xfun.txt": CLASSES,
        "tokenizer.json": tokenizer_bytes(),
    }
    with Server(tmp_path_factory.mktemp("home"), workers=1) as server:

        def call(name, image=PAGE):
            stored = store(server.http, (SYSTEMS / f"{name}.yml").read_bytes(), files | ocr_files() | stand_ins())
            (record,) = run(server.http, stored, "page.png", encoded(image))
            assert record.get("picture") == "page.png", record
            return record

        yield call


def test_the_table_config(read):
    record = read("PP-Structure-table")
    assert "<tr><td>form name</td></tr><tr><td>ada</td></tr>" in record["html"]
    assert record["files"] == ["page.xlsx"]


@pytest.mark.parametrize(("name", "angle"), [("PP-Structure-layout-table", 0), ("PP-Structure", -90)])
def test_the_layout_configs(read, name, angle):
    record = read(name, PAGE.rotate(angle, expand=True))
    assert (record["dt_bboxes"], record["rec_text"]) == ([TEXT, TABLE], [["form"], ["name", "ada"]])
    assert "<tr><td>name</td></tr><tr><td>ada</td></tr>" in record["html"][1]


def test_the_ser_config(read):
    assert read("PP-Structure-ser")["pred"] == ["HEADER", "QUESTION", "ANSWER"]


def test_the_re_config(read):
    record = read("PP-Structure-re")
    assert [line["rec_text"] for line in record["head"] + record["tail"]] == ["name", "ada"]
