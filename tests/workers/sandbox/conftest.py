import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from opforge.specs import Limits
from tests.support.building import HOST
from workers.sandbox.client import ForkServer, Sandbox
from workers.sandbox.scratch import Scratch

LIMITS = Limits(max_build_memory_bytes=2**28, max_tensor_bytes=2**22, max_unpacked_bytes=2**22, max_files=5)
STATEMENT_BEGINS = "stage compile begins\n"


class Box:
    """A sandbox whose data folder lies inside a folder of installed packages, which builds must read."""

    def __init__(self, packages):
        self.packages, self.home = packages, packages / "deep" / "home"
        (self.home / "scratch" / "other").mkdir(parents=True)
        for name in ("admin-token", "scratch/other/model.onnx"):
            (self.home / name).write_text("secret")
        (packages / "shortcut").symlink_to(self.home / "scratch")
        (packages / "deep" / "loop").symlink_to(packages)
        self.server = ForkServer(self.home / "zig-cache", LIMITS)
        self.sandbox = Sandbox(self.server)

    @contextmanager
    def started(self, kind, request, files=None):
        with tempfile.TemporaryDirectory(dir=self.home / "scratch") as folder:
            scratch = Scratch(Path(folder))
            scratch.uploads.mkdir()
            for name, content in (files or {}).items():
                (scratch.uploads / name).write_bytes(content)
            request = {"name": "built", "target": HOST, "verify": {}, **request}
            scratch.write_request(kind, json.dumps(request), list(files or ()))
            scratch.log.touch()
            self.sandbox.start(scratch)
            yield scratch

    def running(self, statement):
        return self.started(
            "compile", {"op": "probe.run", "inputs": [{"shape": [4]}], "attrs": {"statement": statement}}
        )

    def finish(self, scratch):
        """The failure, if any."""
        status = self.sandbox.wait(120)
        if status is None:
            self.sandbox.abort()
        assert status == 0, scratch.log.read_text()
        return scratch.read_failure()

    def output(self, statement):
        with self.running(f"{statement}\nsys.stdout.flush()\nos._exit(0)") as scratch:
            self.finish(scratch)
            assert STATEMENT_BEGINS in scratch.log.read_text()
            return self.printed(scratch)

    def printed(self, scratch):
        """What the statement has written so far."""
        return scratch.log.read_text().partition(STATEMENT_BEGINS)[2]

    def failure(self, statement):
        with self.running(statement) as scratch:
            return self.finish(scratch)


@pytest.fixture(scope="module")
def any_box(tmp_path_factory):
    packages = tmp_path_factory.mktemp("sandbox") / "packages"
    shutil.copytree(Path(__file__).parent / "plugin", packages)
    # A checkout on the path, with settings in it.
    checkout = packages.with_name("checkout")
    checkout.mkdir()
    (checkout / ".env").write_text("secret")
    (checkout / "lazily_imported.py").write_text("ANSWER = 42")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{packages}:{checkout}")
        patch.setenv("OPFORGE_ADMIN_TOKEN", "secret")
        box = Box(packages)
        yield box
        box.sandbox.abort()
        box.server.close()


@pytest.fixture
def box(any_box):
    if missing := any_box.server.missing_protections:
        pytest.skip(missing[0])
    return any_box
