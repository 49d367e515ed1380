"""docs/tutorial.md, as a reader would type it, against a running service."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.running import Server

PAGE = (Path(__file__).parents[3] / "docs" / "tutorial.md").read_text()
TOKEN = "the-tutorial-readers-token"


def test_the_tutorial_prints_what_it_says(tmp_path):
    script = "\n".join(re.findall("```sh\n(.*?)```", PAGE, re.S))
    with Server(tmp_path / "home", OPFORGE_ADMIN_TOKEN=TOKEN) as server:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"OPFORGE_URL": server.url, "OPFORGE_TOKEN": TOKEN, "PATH": path}
        run = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    shown = re.findall("```text\n(.*?)```", PAGE, re.S)
    assert len(shown) == 2
    assert "".join(shown) in run.stdout
    profile = re.findall(r"^(\S+) +[\d.]+ us +\d+%$", run.stdout, re.M)
    assert {"act", "pool"} <= {node for nodes in profile for node in nodes.split("+")}, run.stdout
    assert (tmp_path / "snake_op" / "snake.h").exists()
