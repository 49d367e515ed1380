"""Answer a pipeline's requests for its models' bundles: from the cache, or by starting a build for next time."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from sqlalchemy import Connection

from service.store import artifacts, blobs, jobs, pipelines
from service.store.errors import STORAGE_FAULTS
from workers.pipelines.messages import BundleRequest, Description
from workers.sandbox.usage import misconduct
from workers.tasks.leased import fetch
from workers.tasks.workplace import Workplace


class ModelBuilds:
    """Of one warm child. They are conversions like any other, with the same keys."""

    def __init__(
        self,
        place: Workplace,
        project: str,
        pipeline_id: str,
        description: Description,
        files: Mapping[str, blobs.Content],
    ) -> None:
        self._place, self._pipeline_id, self._description, self._files = place, pipeline_id, description, files
        self._project = project

    def find_bundle(self, asked: BundleRequest, target: str, token_id: str | None, folder: Path) -> Path | None:
        """Where the bundle's zip now lies. A run goes on without one, whatever keeps it from being fetched."""
        request, files = self._conversion(asked.step, target)
        key = artifacts.request_key(self._project, "convert", request, files)
        with suppress(blobs.Damaged, *STORAGE_FAULTS):
            with self._place.engine.begin() as connection:
                artifact = artifacts.find_hit(connection, self._project, key)
                if artifact is None:
                    if self._may_build(connection, asked.step, key):
                        plugins = self._description.plugins
                        job, _ = jobs.enqueue(
                            connection, self._project, "convert", key, request, files, token_id, plugins
                        )
                        shapes = json.dumps([each["shape"] for each in request["inputs"] if "shape" in each])
                        pipelines.note_build(connection, self._pipeline_id, asked.step, shapes, job)
                    return None
                artifacts.reuse(connection, key, artifact.toolchain)
            path = folder / f"{artifact.id}.zip"
            fetch(self._place.engine, blobs.Content(artifact.sha256, artifact.size), path)
            return path
        return None

    def _conversion(self, step: str, target: str) -> tuple[dict[str, Any], dict[str, blobs.Content]]:
        try:
            recipe = self._description.models[step]
            files = {PurePosixPath(name).name: self._files[name] for name in recipe.files if name != pipelines.CONFIG}
        except KeyError:
            raise misconduct("asked for a bundle of no model of its own") from None
        fixed = {"to": "native", "target": target, "tune": 0.0, "profile": False}
        return recipe.options.model_copy(update=fixed).model_dump(exclude_none=True), files

    def _may_build(self, connection: Connection, step: str, key: str) -> bool:
        # Asked again under the lock, which most requests need not take.
        may_build = partial(pipelines.may_build, connection, self._pipeline_id, step, key)
        return may_build() and pipelines.lock(connection, self._pipeline_id) and may_build()
