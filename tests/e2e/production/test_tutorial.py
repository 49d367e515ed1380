"""The tutorials, as a reader would type them, against a running service."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.running import Server

DOCS = Path(__file__).parents[3] / "docs"
TOKEN = "the-tutorial-readers-token"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), OPFORGE_ADMIN_TOKEN=TOKEN) as running:
        yield running


def follow(name, server, folder):
    """What its commands print, and what it says that they do."""
    page = (DOCS / name).read_text()
    script = "\n".join(re.findall("```sh\n(.*?)```", page, re.S))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"OPFORGE_URL": server.url, "OPFORGE_TOKEN": TOKEN, "PATH": path}
    run = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout, re.findall("```text\n(.*?)```", page, re.S)


def test_the_tutorial_prints_what_it_says(server, tmp_path):
    printed, shown = follow("tutorial.md", server, tmp_path)
    assert len(shown) == 2
    assert "".join(shown) in printed
    profile = re.findall(r"^(\S+) +[\d.]+ us +\d+%$", printed, re.M)
    assert {"act", "pool"} <= {node for nodes in profile for node in nodes.split("+")}, printed
    assert (tmp_path / "snake_op" / "snake.h").exists()


def test_the_tutorial_on_tvm_prints_what_it_says(server, tmp_path):
    printed, shown = follow("tvm-tutorial.md", server, tmp_path)
    assert [each in printed for each in shown] == [True] * 3, printed
    assert re.findall(r"time +[\d.,]+ us on one thread, with (.*)", printed) == ["its own schedule", "our schedules"]
