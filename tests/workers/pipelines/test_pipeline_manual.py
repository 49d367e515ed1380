"""The manual's page on adding steps, and its list of the built-in ones."""

import re
from pathlib import Path

import cv2
import numpy as np

from opforge.plugin import Registry
from ops.pipeline_steps import describe_steps
from ops.plugins import load_registry
from tests.support.building import Forge
from tests.workers.pipelines.loading import load, plain, run_files, saved

DOCS = Path(__file__).parents[3] / "docs"


def test_a_step_of_each_kind(tmp_path):
    page, example, registry = (DOCS / "pipeline-steps.md").read_text(), {}, Registry()
    exec("\n".join(re.findall("```python\n(.*?)```", page, re.S)), example)
    example["test_strips_run_from_left_to_right"]()
    registry.include(load_registry())
    registry.include(example["registry"])
    forge = Forge(tmp_path, registry)
    pipeline = load(forge, re.search("```yaml\n(.*?)```", page, re.S)[1])

    image = np.hstack([plain((51, 51, 51)), plain((153, 204, 255))])
    (record,), folder = run_files(forge, pipeline, {"image.png": saved(image)})
    assert record["brightness"] == [0.2, 0.8]
    assert cv2.imread(str(folder / record["picture"]))[0, ::16, 0].tolist() == [51, 204]


def test_every_step_and_entry_is_documented():
    page = (DOCS / "pipelines.md").read_text() + (DOCS / "pipeline-documents.md").read_text()
    assert [each["name"] for each in describe_steps(load_registry()) if f"`{each['name']}`" not in page] == []
