"""The manual's generated page, links and examples."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from opforge.plugin import Registry
from ops.plugins import load_registry
from service.settings import Settings
from tests.support.building import Forge, values

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_node_tables_are_those_of_the_registries():
    tables = runpy.run_path(ROOT / "docs" / "node_tables.py")
    assert tables["PAGE"].read_text() == tables["page"](), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        headings = re.findall("^#+ (.*)", (page.parent / (path or page.name)).read_text("latin-1"), re.M)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings)]


def test_every_setting_is_documented():
    listed = re.findall(r"^\| `OPFORGE_(\w+)`", (ROOT / "docs" / "operations.md").read_text(), re.M)
    assert sorted(listed) == sorted(name.upper() for name in Settings.model_fields)


def test_the_page_on_devices_quotes_the_tested_example():
    source = (ROOT / "examples" / "plugin" / "acme_ops" / "device.py").read_text()
    quotes = re.findall("```python\n(.*?)```", (ROOT / "docs" / "devices.md").read_text(), re.S)
    assert [quote in source for quote in quotes] == [True, True]


def test_the_plugin_examples_work(tmp_path):
    example, registry = {}, Registry()
    exec("\n".join(re.findall("```python\n(.*?)```", (ROOT / "docs" / "plugins.md").read_text(), re.S)), example)
    registry.include(load_registry())
    registry.include(example["registry"])
    forge, x = Forge(tmp_path, registry), values(40)
    for factor, kernel in ((2, "acme_double"), (3, "acme_triple"), (0.5, "vector")):
        built = forge.op("acme.scale", x, attrs={"factor": factor})
        assert built.kernels == [kernel]
        np.testing.assert_array_equal(built(x), x * factor)
