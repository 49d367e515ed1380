"""One pipeline, in a forked child that lives from run to run. It never sees another pipeline's files or images."""

import json
import os
from pathlib import Path

from opforge.manifest import Manifest, Verification
from opforge.plugin import Access
from opforge.specs import Limits
from workers.artifacts import write_zip
from workers.manifests import write_manifest
from workers.pipelines.given import Given
from workers.pipelines.images import read_frames
from workers.pipelines.pipeline import Pipeline
from workers.pipelines.results import write_results
from workers.sandbox.child import Child, move_in
from workers.sandbox.scratch import Scratch
from workers.toolchain import toolchain


class _Worker:
    def __init__(self, from_worker: int, to_worker: int) -> None:
        self._input, self._output = os.fdopen(from_worker, "rb"), os.fdopen(to_worker, "wb", buffering=0)

    def _ask(self, message: object) -> Path | None:
        self._output.write(json.dumps(message).encode() + b"\n")
        answer = json.loads(self._input.readline() or "null")
        return Path(answer) if answer else None

    def next_request(self) -> Scratch | None:
        """Says that the last is done."""
        folder = self._ask(None)
        return Scratch(folder) if folder else None

    def fetch(self, step: str) -> Path | None:
        return self._ask({"step": step})


def serve_pipeline(child: Child, home: Scratch, from_worker: int, to_worker: int) -> None:
    """The first request is in its own folder, and loads the pipeline. Each later one is a run, in a folder within."""
    worker, pipeline = _Worker(from_worker, to_worker), None
    move_in(home)
    child.confinement.enter(home.folder, Access())
    with child.reporting(home):
        config, *files = _uploads(home)
        pipeline = Pipeline(config[1], dict(files), child.builder, worker.fetch, home.folder)
        home.write_description(pipeline.describe())
    while (scratch := worker.next_request()) and pipeline:
        move_in(scratch)
        with child.reporting(scratch):
            _run(pipeline, scratch, child.builder.limits)


def _run(pipeline: Pipeline, scratch: Scratch, limits: Limits) -> None:
    request = scratch.read_request()[1]
    frames = read_frames(_uploads(scratch), scratch.folder, limits, pipeline.takes_whole_videos)
    write_results(pipeline, frames, scratch.records, Given(request.pop("inputs")))
    unverified = Verification(status="not_run", reason="a run builds nothing")
    fields = {"request": request, "toolchain": toolchain(), "verification": unverified}
    write_manifest(Manifest(name="results", to="pipeline", inputs=[], outputs=[], **fields), scratch.bundle)
    write_zip(scratch.bundle, scratch.archive)


def _uploads(scratch: Scratch) -> list[tuple[str, Path]]:
    """Numbered on the disk, so that no name decides where bytes go."""
    return [(name, scratch.uploads / str(number)) for number, name in enumerate(scratch.read_request()[2])]
