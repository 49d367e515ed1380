"""One pipeline, in a forked child that lives from run to run. It never sees another pipeline's files or images."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from opforge.errors import OpforgeError
from opforge.manifest import Manifest, Verification
from opforge.plugin import Access
from workers.artifacts import write_zip
from workers.build import Builder
from workers.cores import available_cores
from workers.manifests import write_manifest
from workers.pipelines.bundles import Shapes
from workers.pipelines.images import read_frames
from workers.pipelines.pipeline import Pipeline
from workers.pipelines.results import write_results
from workers.sandbox.child import as_ours, move_in
from workers.sandbox.confinement import Confinement
from workers.sandbox.scratch import Scratch
from workers.sandbox.usage import Allowance
from workers.toolchain import toolchain

log = logging.getLogger(__name__)


class _Line:
    """To the worker."""

    def __init__(self, orders: int, replies: int) -> None:
        self._orders, self._replies = os.fdopen(orders, "rb"), os.fdopen(replies, "wb", buffering=0)

    def ask(self, message: object) -> Path | None:
        self._replies.write(json.dumps(message).encode() + b"\n")
        answer = json.loads(self._orders.readline() or "null")
        return Path(answer) if answer else None

    def next_order(self) -> Scratch | None:
        """Says that the last is done."""
        folder = self.ask(None)
        return Scratch(folder) if folder else None

    def fetch(self, step: str, shapes: Shapes) -> Path | None:
        return self.ask({"step": step, "shapes": shapes})


@dataclass(frozen=True)
class WarmChild:
    builder: Builder
    allowance: Allowance
    confinement: Confinement

    def __post_init__(self) -> None:
        # Read once, for every child.
        toolchain()
        available_cores()

    def serve(self, home: Scratch, orders: int, replies: int) -> None:
        """The first order is in its own folder, and loads the pipeline. Each later one is a run, in a folder within."""
        line, pipeline = _Line(orders, replies), None
        move_in(home)
        self.confinement.enter(home.folder, Access())
        with self._reporting(home):
            config, *files = _uploads(home)
            pipeline = Pipeline(config[1], dict(files), self.builder, line.fetch, home.folder)
            home.write_description(pipeline.describe())
        while (scratch := line.next_order()) and pipeline:
            move_in(scratch)
            with self._reporting(scratch):
                self._run(pipeline, scratch)

    def _run(self, pipeline: Pipeline, scratch: Scratch) -> None:
        write_results(pipeline, read_frames(_uploads(scratch), scratch.folder, self.builder.limits), scratch.records)
        unverified = Verification(status="not_run", reason="a run builds nothing")
        fields = {"request": scratch.read_order()[1], "toolchain": toolchain(), "verification": unverified}
        write_manifest(Manifest(name="results", to="pipeline", inputs=[], outputs=[], **fields), scratch.bundle)
        write_zip(scratch.bundle, scratch.archive)

    @contextmanager
    def _reporting(self, scratch: Scratch) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            ours = as_ours(error, self.allowance)
            log.error("failed: %s", ours, exc_info=not isinstance(error, OpforgeError))
            scratch.write_failure(ours)


def _uploads(scratch: Scratch) -> list[tuple[str, Path]]:
    """Numbered on the disk, so that no name decides where bytes go."""
    return [(name, scratch.uploads / str(number)) for number, name in enumerate(scratch.read_order()[2])]
