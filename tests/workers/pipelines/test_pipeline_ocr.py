"""The example's OCR on real models, against the text that was drawn and against RapidOCR."""

import numpy as np
import pytest

from benchmarks.ocr_cases import DIRECTION_MODEL, EXAMPLE, LINES, Models, page
from tests.workers.pipelines.loading import load, plain, record_of


@pytest.fixture(scope="module")
def pipeline(forge):
    files = {path.name: path.read_bytes() for path in (Models.detector, DIRECTION_MODEL, Models.recogniser)}
    joining = "  - FragmentCompositionOp: {name: join, Inputs: [rec.rec_text]}\n"
    return load(
        forge, EXAMPLE.read_text().replace("rec.rec_score]", "rec.rec_score, join.merged_text]") + joining, files
    )


def test_upright_and_upside_down_lines_are_read_as_rapidocr_reads_them(forge, pipeline):
    image = page(480, 256, LINES[:4], 28, upside_down=[2])
    record, peer = record_of(forge, pipeline, image), Models().in_rapidocr()(image)
    assert record["rec_text"] == LINES[:4] == list(peer.txts)
    assert record["merged_text"] == " ".join(LINES[:4])
    np.testing.assert_allclose(record["dt_polys"], peer.boxes, atol=1)
    np.testing.assert_allclose(record["rec_score"], peer.scores, atol=0.01)


@pytest.mark.parametrize("sides", [(100, 200), (1, 1)])
def test_a_page_without_text_gives_empty_lists(forge, pipeline, sides):
    record = record_of(forge, pipeline, plain((255,) * 3, *sides))
    assert [record[key] for key in ("dt_polys", "rec_text", "rec_score")] == [[], [], []]
