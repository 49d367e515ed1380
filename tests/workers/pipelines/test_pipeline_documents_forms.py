"""The steps for key information. Values are those of PaddleCV's own Python, unless a test says how it differs."""

import numpy as np
import pytest

from opforge.errors import InputError
from opforge.steps import Sample
from tests.workers.pipelines.documents import CLASSES, class_model, link_model, tokenizer_bytes
from tests.workers.pipelines.loading import load, on_disk, plain, run_files, saved
from workers.pipelines.builtin import registry
from workers.pipelines.paths import Paths
from workers.pipelines.settings import bound
from workers.pipelines.steps.form_fields import list_entities, read_links
from workers.pipelines.steps.form_tokens import Chunk, chunks_of

PAGE = plain(height=300, width=200)
FILES = {
    "ser/model.onnx": class_model(6),
    "ser/tokenizer.json": tokenizer_bytes(),
    "re/model.onnx": link_model(6),
    "classes.txt": CLASSES,
}
CLASSING = """MODEL:
  - PPStructureKieSerOp:
      name: ser
      model_path: ser/model.onnx
      PreProcess:
        - VQATokenLabelEncode: {order_method: tb-yx}
        - VQATokenPad: {max_seq_len: 6}
        - VQASerTokenChunk: {max_seq_len: 6}
        - Resize: {size: [8, 8]}
        - KeepKeys: {keep_keys: [input_ids, bbox, attention_mask, token_type_ids, image, labels]}
      PostProcess: [VQASerTokenLayoutLMPostProcess: {class_path: classes.txt}]
      Inputs: [input.image, input.dt_polys, input.rec_text]
"""
CLASS_OUTPUT = "  - PPStructureSerOutput: {name: vis, Inputs: [ser.pred_id, ser.pred, ser.dt_polys, ser.rec_text]}\n"
LINKING = """\
  - PPStructureKieReOp:
      name: re
      model_path: re/model.onnx
      PreProcess: [ReInput]
      PostProcess: [VQAReTokenLayoutLMPostProcess]
      Inputs: [input.image, ser.pred_id, ser.pred, ser.dt_polys, ser.rec_text, ser.inputs]
  - PPStructureReOutput: {name: vis, Inputs: [re.head, re.tail]}
"""


def outline(left, top):
    return [[left, top], [left + 50, top], [left + 50, top + 10], [left, top + 10]]


def read(forge, pipeline, *texts):
    given = {"dt_polys": [outline(10, 30 * n) for n in range(len(texts))], "rec_text": list(texts)}
    return run_files(forge, pipeline, {"form.png": saved(PAGE)}, [given])[0][0]


@pytest.fixture(scope="module")
def classing(forge):
    return load(forge, CLASSING + CLASS_OUTPUT, FILES)


@pytest.fixture(scope="module")
def linking(forge):
    return load(forge, CLASSING + LINKING, FILES)


def test_lines_become_padded_tokens_and_boxes_row_by_row(tmp_path):
    outlines = [outline(100, 50), outline(10, 55), outline(120, 0), outline(10, 5)]
    sample = Sample(PAGE, PAGE, {"dt_polys": outlines, "rec_text": ["ada 36", "name", "form", "x"], "max_seq_len": 6})
    entry = registry.transforms["VQATokenLabelEncode", "PPStructureKieSerOp"]
    bound(entry.function, {"order_method": "tb-yx"}, Paths(on_disk(FILES, tmp_path)[1]))(sample)
    ((_, chunk),) = chunks_of(sample, has_image=False)
    assert {name: each.tolist() for name, each in chunk.tensors.items()} == {
        "input_ids": [6, 0, 2, 4, 5, 1],
        "bbox": [[600, 0, 850, 33], [50, 16, 300, 50], [50, 183, 300, 216], *[[500, 166, 750, 200]] * 2, [0] * 4],
        "attention_mask": [1, 1, 1, 1, 1, 0],
        "token_type_ids": [0] * 6,
    }


def test_a_line_has_the_class_of_most_of_its_tokens(forge, classing):
    record = read(forge, classing, "form", "ada name age", "36", "x")
    assert (record["pred"], record["pred_id"]) == (["HEADER", "QUESTION", "ANSWER", "O"], [5, 1, 3, 0])
    assert record["picture"] == "form.png"


def test_an_empty_line_does_not_shift_the_classes(forge, classing):
    """In PaddleCV, each later line gets the class of the next."""
    assert read(forge, classing, "", "name", " ", "ada")["pred"] == ["O", "QUESTION", "O", "ANSWER"]


def test_a_page_longer_than_the_model_is_read_in_parts(forge, classing):
    """PaddleCV gives no class to the lines past the limit."""
    record = read(forge, classing, "name " * 4, "ada " * 4, "form " * 9, "age")
    assert record["pred"] == ["QUESTION", "ANSWER", "HEADER", "QUESTION"]


def test_a_page_without_text_gives_empty_lists(forge, classing, linking):
    assert read(forge, classing)["pred"] == read(forge, linking)["head"] == []


def test_inputs_that_have_the_keys_names_are_fed_by_name(forge):
    files = FILES | {"ser/model.onnx": class_model(6, ("attention_mask", "bbox", "input_ids"))}
    assert read(forge, load(forge, CLASSING, files), "name", "ada")["pred"] == ["QUESTION", "ANSWER"]


def test_entities_and_pairs_are_counted_in_their_first_row():
    chunk = Chunk({"input_ids": np.zeros(5)}, [(0, 1), (1, 2), (2, 4), (4, 5)])
    lines = [{"pred": name} for name in ("ANSWER", "O", "QUESTION", "ANSWER")]
    list_entities(sample := Sample(PAGE, PAGE, {"chunk": chunk, "lines": lines}))
    assert {name: each.tolist() for name, each in sample.facts["tensors"].items()} == {
        "entities": [[3, 3, 3], [0, 1, 2], [2, 4, 1], [4, 5, 2], [-1, -1, -1], [-1, -1, -1]],
        "relations": [[2, 2], [1, 0], [1, 2]],
    }
    with pytest.raises(InputError, match='entities_labels has no class "ANSWER"'):
        list_entities(sample, entities_labels={"QUESTION": 1})
    with pytest.raises(InputError, match=r"none is \[1, n, 7, 2\]"):
        read_links([np.zeros((1, 5, 7))], sample)


def test_an_answer_has_one_question_from_its_own_part_of_the_page(forge, linking):
    record = read(forge, linking, "x", "name", "age", "ada x ada", "age", "36")
    assert [[line["rec_text"] for line in record[key]] for key in ("head", "tail")] == [
        ["name", "age"],
        ["ada x ada", "36"],
    ]
    assert record["tail"][1] == {"dt_polys": outline(10, 150), "rec_text": "36", "pred": "ANSWER"}
    assert record["picture"] == "form.png"


def test_without_an_answer_the_model_is_not_asked(forge, linking):
    record = read(forge, linking, "name", "age")
    assert (record["head"], list(record["engines"])) == ([], ["ser"])


def test_the_classes_of_another_model_are_refused(forge):
    record = read(forge, load(forge, CLASSING, FILES | {"classes.txt": b"DATE\n"}), "name")
    assert "the model has 7 tags, and class_path gives 3" in record["error"]["message"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, 'no upload is named "tokenizer.json"'),
        (b"{}", "is no tokenizer"),
        (tokenizer_bytes(["<unk>"]), "no <pad>"),
    ],
    ids=["missing", "broken", "unpadded"],
)
def test_a_tokenizer_must_be_uploaded(forge, content, message):
    files = {name: data for name, data in (FILES | {"ser/tokenizer.json": content}).items() if data}
    with pytest.raises(InputError, match=message):
        load(forge, CLASSING, files)
