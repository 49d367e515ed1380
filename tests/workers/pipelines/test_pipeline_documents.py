"""The steps for pages and tables. Values are those of PaddleCV's own Python, unless a test says how it differs."""

import io
import subprocess
import sys

import numpy as np
import openpyxl
import pytest

from opforge.errors import InputError
from opforge.steps import Sample
from tests.workers.pipelines.documents import STRUCTURE, TABLE_DICTIONARY, constant_model, table_outputs
from tests.workers.pipelines.loading import load, model_bytes, noise, on_disk, plain, run_files, saved
from workers.pipelines.builtin import registry
from workers.pipelines.paths import Paths
from workers.pipelines.settings import bound
from workers.pipelines.steps.spreadsheets import workbook_of

IMAGE = noise(50, 80)
BOXES = [[0, 20, 80, 40], [0, 40, 40, 60], [40, 40, 80, 60]]


def step(name, *inputs, **settings):
    return bound(registry.steps[name].function, settings, Paths({}))(*inputs)


def html_of(wide, left, right):
    rows = f'<tr><td colspan="2">{wide}</td></tr><tr><td>{left}</td><td>{right}</td></tr>'
    return f"<html><body><table>{rows}</table></body></html>"


def sheets_of(data):
    return openpyxl.load_workbook(io.BytesIO(data)).worksheets


@pytest.mark.parametrize(
    ("label", "settings", "quarters"),
    [
        ("0", {}, 0),
        ("90", {}, 1),
        ("180", {}, 2),
        ("270", {}, 3),
        ("90", {"thresh": 0.5}, 0),
        ("90", {"rotate_map": {90: 0}}, 3),
    ],
)
def test_a_page_is_turned_by_its_best_label(label, settings, quarters):
    turned = step("OCRRotateOp", IMAGE, [label, "180"], [0.5, 0.4], **settings)["image"]
    np.testing.assert_array_equal(turned, np.rot90(IMAGE, quarters))


def test_a_table_is_resized_by_its_long_side_and_padded():
    sample, entries = Sample(plain(height=50, width=80), IMAGE), registry.transforms_for("", "PreProcess")
    sample.image = entries["ResizeTableImage"].function(sample, max_len=30)
    padded = entries["PaddingTableImage"].function(sample, size=(32, 40))
    assert (padded.shape, padded[:18, :30].all(), np.count_nonzero(padded)) == ((32, 40, 3), True, 18 * 30 * 3)
    with pytest.raises(InputError, match="30x18 pixels, more than 20x20"):
        entries["PaddingTableImage"].function(sample, size=(20, 20))


@pytest.fixture
def decode(tmp_path):
    def call(outputs, file=TABLE_DICTIONARY, merge=True):
        paths = Paths(on_disk({"tokens.txt": file}, tmp_path)[1])
        settings = {"character_dict_path": "tokens.txt", "merge_no_span_structure": merge}
        return bound(registry.transforms["TableLabelDecode", ""].function, settings, paths)(
            outputs, Sample(IMAGE, IMAGE)
        )

    return call


@pytest.mark.parametrize("order", [1, -1])
def test_tokens_and_cells_are_decoded_from_outputs_in_either_order(decode, order):
    table = decode(table_outputs()[::order])
    assert (table["structures"], table["scores"]) == (STRUCTURE, 0.75)
    assert table["dt_bboxes"].tolist() == [[0, 0, 80, 25], [0, 25, 40, 50], [40, 25, 80, 50]]


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [
        (table_outputs(length=len(STRUCTURE)), {}, "does not end within the model's 10 tokens"),
        (table_outputs()[1:], {}, "not a box and scores"),
        (table_outputs(), {"file": b"<tr>\n</tr>"}, "12 classes, and the dictionary gives 5"),
        (table_outputs(), {"file": b"<tr>\n<b>"}, "line 2 is not a table's token"),
    ],
)
def test_a_table_that_cannot_be_decoded_is_refused(decode, outputs, options, message):
    with pytest.raises(InputError, match=message):
        decode(outputs, **options)


@pytest.mark.parametrize(("is_filtered", "wide"), [(False, "title a b"), (True, "a b")])
def test_a_line_goes_to_the_cell_that_it_overlaps_most_or_else_the_nearest(is_filtered, wide):
    lines = {"title": [5, 2, 70, 12], "a": [2, 22, 30, 38], "b": [40, 22, 70, 44], "c": [85, 45, 95, 55]}
    outlines = [[[a, b], [c, b], [c, d], [a, d]] for a, b, c, d in lines.values()]
    table = step("TableMatcherOp", BOXES, STRUCTURE, outlines, list(lines), filter_ocr_result=is_filtered)
    assert table["html"] == html_of(wide, "", "c")


def test_cells_stay_text_in_html_and_in_a_spreadsheet():
    """PaddleCV escapes nothing."""
    texts = ["<b>a</b> &amp; b", "=SUM(A1:A2)", "007\x01"]
    html = step("TableMatcherOp", BOXES, STRUCTURE, BOXES, texts)["html"]
    assert html == html_of("&lt;b&gt;a&lt;/b&gt; &amp;amp; b", *texts[1:])
    (sheet,) = sheets_of(workbook_of({"Table": html}))
    assert list(sheet.values) == [(texts[0], None), (texts[1], "007")]
    assert (sheet["A2"].data_type, str(sheet.merged_cells)) == ("s", "A1:B1")


def test_a_spreadsheet_is_written_without_the_hosts_media_types(tmp_path):
    """The sandbox refuses to open them."""
    (unreadable := tmp_path / "mime.types").write_bytes(b"\xff")
    code = f"""import mimetypes, {workbook_of.__module__} as module
mimetypes.knownfiles.append({str(unreadable)!r})
module.workbook_of({{"Table": "<td>a</td>"}})"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_text_stays_out_of_a_tag_that_the_model_left_open():
    html = step("TableMatcherOp", BOXES[:1], ["<td", ' colspan="2"', "</td>", ">"], BOXES[:1], ["a=b"])["html"]
    assert '<table><td colspan="2">a=b</td></table>' in html


def test_a_table_without_cells_is_empty():
    assert "<table></table>" in step("TableMatcherOp", [], [], BOXES[:1], ["a"], filter_ocr_result=True)["html"]


def test_spans_end_at_the_last_row_and_do_not_overlap():
    html = '<tr><td>a</td><td rowspan="9">b</td></tr><tr><td colspan="3">c</td><td>d</td></tr>'
    (sheet,) = sheets_of(workbook_of({"Table": html}))
    assert (list(sheet.values), str(sheet.merged_cells)) == ([("a", "b", None), ("c", None, "d")], "B1:B2")


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("OCRRotateOp", (IMAGE, [], [1.0]), "class_id_map_file"),
        ("OCRRotateOp", (IMAGE, [1], [1.0]), "label_names is not a list of texts"),
        ("TableMatcherOp", (STRUCTURE, BOXES, [], []), "structures is not a table's tokens"),
        ("TableMatcherOp", (BOXES[:2], STRUCTURE, [], []), "dt_bboxes has 2, cells has 3"),
        ("TableMatcherOp", (BOXES, STRUCTURE, BOXES, ["a"]), "dt_polys has 3, rec_text has 1"),
        ("TableMatcherOp", (BOXES, STRUCTURE, [[1, 2, 3]], ["a"]), "dt_polys is not a list of boxes"),
        ("TableMatcherOp", (BOXES, STRUCTURE, BOXES[:1], [0.5]), "rec_text is not a list of texts"),
        ("PPStructureResultConcatOp", ([], [], BOXES, [], [], [], [[]], [[]]), "layout_bboxes has 3, regions has 1"),
    ],
)
def test_lists_that_do_not_fit_are_refused(name, inputs, message):
    with pytest.raises(InputError, match=message):
        step(name, *inputs)


PAGE_CONFIG = """MODEL:
  - DetectionOp:
      name: layout
      model_path: layout.onnx
      PreProcess: [Permute]
      PostProcess: [ParserDetResults: {label_list: [text, table, figure]}]
      Inputs: [input.image]
  - BboxCropOp: {name: region, Inputs: [input.image, layout.dt_bboxes]}
  - OcrDbDetOp:
      name: det
      model_path: det.onnx
      PreProcess: [NormalizeImage: {mean: [0, 0, 0], std: [1, 1, 1]}, ToCHWImage]
      PostProcess: [DBPostProcess: {unclip_ratio: 0.1}]
      Inputs: [region.crop_image]
  - PolyCropOp: {name: crop, Inputs: [region.crop_image, det.dt_polys]}
  - OcrCrnnRecOp:
      name: rec
      model_path: rec.onnx
      PreProcess: [ToCHWImage]
      PostProcess: [CTCLabelDecode: {character_dict_path: letters.txt}]
      Inputs: [crop.crop_image]
  - PPStructureFilterOp:
      name: tables
      keep_keys: [table]
      Inputs: &regions [layout.dt_cls_names, region.crop_image, det.dt_polys, rec.rec_text]
  - PPStructureFilterOp: {name: texts, keep_keys: [text], Inputs: *regions}
  - PPStructureTableStructureOp:
      name: table
      model_path: table.onnx
      PreProcess: [ResizeTableImage: {max_len: 32}, PaddingTableImage: {size: [32, 32]}, ToCHWImage]
      PostProcess: [TableLabelDecode: {character_dict_path: tokens.txt, merge_no_span_structure: true}]
      Inputs: [tables.image]
  - TableMatcherOp: {name: match, Inputs: [table.dt_bboxes, table.structures, tables.dt_polys, tables.rec_text]}
  - PPStructureResultConcatOp:
      name: all
      Inputs: [table.structures, match.html, layout.dt_bboxes, table.dt_bboxes,
               tables.dt_polys, tables.rec_text, texts.dt_polys, texts.rec_text]
  - PPStructureOutput: {name: vis, Inputs: [all.dt_polys, all.rec_text, all.dt_bboxes, all.html, all.cell_bbox]}
"""
TABLE, FIGURE, TEXT = [0, 40, 80, 100], [80, 0, 100, 100], [0, 0, 80, 40]
REGIONS = np.array([[1, 0.9, *TABLE], [2, 0.8, *FIGURE], [0, 0.7, *TEXT]])
# Any bright patch is a line, and it reads as the first letter of its colour.
PAGE_FILES = {
    "layout.onnx": constant_model("1, 3, H, W", REGIONS),
    "det.onnx": model_bytes("det (float[1, 3, H, W] x) => (float[1, 1, H, W] y) { y = ReduceMax(x, a) }", a=[1]),
    "rec.onnx": model_bytes(
        """rec (float[1, 3, H, W] x) => (float[1, 1, 4] y) {
            means = ReduceMean<keepdims = 0>(x, axes)
            y = MatMul(means, letters) }""",
        axes=[2, 3],
        letters=np.eye(3, 4, 1, "float32")[None],
    ),
    "letters.txt": b"r\ng\nb",
    "table.onnx": constant_model("1, 3, 32, 32", *table_outputs()),
    "tokens.txt": TABLE_DICTIONARY,
}


def page():
    image = plain((0, 0, 0), 100, 100)
    image[10:25, 10:60, 2] = image[45:60, 10:70, 0] = image[75:90, 45:75, 1] = 255
    return saved(image)


def test_each_region_of_a_page_keeps_its_own_box(forge):
    """PaddleCV leaves dt_bboxes in the detector's order, with the regions that no filter kept."""
    (record,), folder = run_files(forge, load(forge, PAGE_CONFIG, PAGE_FILES), {"page.png": page()})
    assert (record["dt_bboxes"], record["rec_text"]) == ([TEXT, TABLE], [["b"], ["r", "g"]])
    assert record["html"] == ["", html_of("r", "", "g")]
    assert record["cell_bbox"] == [[], [[0, 0, 80, 30], [0, 30, 40, 60], [40, 30, 80, 60]]]
    assert (record["picture"], record["files"]) == ("page.png", ["page.xlsx"])
    assert [list(sheet.values) for sheet in sheets_of((folder / "page.xlsx").read_bytes())] == [
        [("r", None), (None, "g")]
    ]


@pytest.mark.parametrize(("labels", "html"), [("[text, list, list]", [""]), ("[list]", [])])
def test_a_page_without_tables_has_no_spreadsheet(forge, labels, html):
    pipeline = load(forge, PAGE_CONFIG.replace("[text, table, figure]", labels), PAGE_FILES)
    (record,), _ = run_files(forge, pipeline, {"page.png": page()})
    assert (record["html"], "picture" in record, "files" in record) == (html, True, False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("table.structures, tables.dt_polys", "table.structures, texts.dt_polys", "belongs to the crops of texts"),
        ("dt_cls_names, region.crop_image", "dt_cls_names, input.image", "selects among crops, and is given none"),
    ],
)
def test_keys_of_the_wrong_regions_are_refused_at_upload(forge, old, new, message):
    with pytest.raises(InputError, match=message):
        load(forge, PAGE_CONFIG.replace(old, new), PAGE_FILES)


def test_a_table_that_a_run_gives_is_filled_and_drawn(forge):
    keys = {"dt_bboxes": BOXES, "structures": STRUCTURE, "dt_polys": BOXES, "rec_text": ["a", "b", "c"]}
    config = [
        {"TableMatcherOp": {"name": "match", "Inputs": [f"input.{key}" for key in keys]}},
        {"OCRTableOutput": {"name": "vis", "Inputs": ["input.dt_bboxes", "match.html"]}},
    ]
    (record,), _ = run_files(forge, load(forge, config, {}), {"table.png": saved(IMAGE)}, [keys])
    assert (record["html"], record["picture"], record["files"]) == (html_of(*"abc"), "table.png", ["table.xlsx"])
