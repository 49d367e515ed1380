"""One try at checking or running a pipeline, in its warm child."""

import json
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row

from opforge.errors import InputError
from service.store import artifacts, blobs, claims, jobs, pipelines
from workers.pipelines.messages import Description
from workers.sandbox.pipeline_client import PipelineSandbox
from workers.sandbox.scratch import Scratch
from workers.tasks.leased import Ending, LeasedWork, fetch
from workers.tasks.model_builds import ModelBuilds
from workers.tasks.workplace import Workplace


@dataclass(frozen=True, eq=False)
class Loaded:
    pipeline_id: str
    child: PipelineSandbox
    description: Description
    builds: ModelBuilds


class PipelineAttempt(LeasedWork):
    """Afterwards `loaded` is the child, if that can take another run."""

    def __init__(self, place: Workplace, job: Row[Any], loaded: Loaded | None) -> None:
        super().__init__(place, job)
        self._server, self.loaded = place.fork_server, loaded
        self._request = json.loads(job.request)

    def _work(self) -> Ending:
        self.loaded = self.loaded or self._load()
        if self.loaded is None:
            return partial(claims.release, job=self._job)
        return self._add_pipeline(self.loaded.description) if self._job.kind == jobs.CHECK else self._run(self.loaded)

    def _load(self) -> Loaded | None:
        pipeline_id, child = self._job.pipeline_id or self._job.id, PipelineSandbox(self._server, self._place.folder)
        try:
            with self._timed("load"):
                files = self._files(pipelines.files_of if self._job.pipeline_id else jobs.files_of, pipeline_id)
                if not files:
                    raise InputError("not_found", "the pipeline was deleted; upload it again")
                self._prepare(child.home, sorted(files), [files[name] for name in sorted(files)])
                if self._carry_out(child, child.home):
                    description = child.home.read_description()
                    builds = ModelBuilds(self._place, self._job.project, pipeline_id, description, files)
                    return Loaded(pipeline_id, child, description, builds)
        except BaseException:
            child.close()
            raise
        child.close()
        return None

    def _files(self, read: Callable[[Connection, str], Mapping[str, blobs.Content]], owner: str) -> Any:
        def attempt() -> Mapping[str, blobs.Content]:
            with self._place.engine.connect() as connection:
                return read(connection, owner)

        return self._place.patiently(attempt)

    def _prepare(self, scratch: Scratch, names: list[str], contents: list[blobs.Content]) -> None:
        for number, content in enumerate(contents):
            self._place.patiently(partial(fetch, self._place.engine, content, scratch.uploads / str(number)))
        request = {"pipeline": self._job.pipeline_id, "inputs": self._request.get("inputs", [])}
        scratch.write_request(self._job.kind, json.dumps(request), names)

    def _carry_out(self, child: PipelineSandbox, scratch: Scratch) -> bool:
        """False if the job was taken from us, or we are stopping. Only a fault of the input spares the child."""
        try:
            status = self._follow(child, scratch)
            if status is not None:
                self._raise_failure(scratch, status, is_complete=True)
        except BaseException as error:
            if not isinstance(error, InputError):
                child.abort()
            raise
        return status is not None

    def _add_pipeline(self, description: Description) -> Ending:
        def succeed(connection: Connection) -> None:
            if claims.renew(connection, self._job, self._place.settings.lease_seconds):
                pipelines.add(connection, self._job, self._request["name"], description.model_dump_json())
                claims.succeed(connection, self._job, None, pipeline_id=self._job.id)

        return succeed

    def _run(self, loaded: Loaded) -> Ending:
        child, names, target = loaded.child, self._request["files"], self._request["target"]
        ability = self._server.targets.get(target)
        target = target if ability and ability.runs == "native" else self._server.host_target
        child.find_bundle = partial(
            loaded.builds.find_bundle, target=target, token_id=self._job.token_id, folder=child.home.folder
        )
        with tempfile.TemporaryDirectory(dir=child.home.folder, ignore_cleanup_errors=True) as folder:
            scratch = Scratch(Path(folder))
            with self._timed("fetch"):
                files = self._files(jobs.files_of, self._job.id)
                # A job that has been cancelled has none.
                self._prepare(scratch, names, [files[name] for name in sorted(files, key=int)])
            with self._timed("run"):
                if not (files and self._carry_out(child, scratch)):
                    return partial(claims.release, job=self._job)
            with self._timed("store"):
                return self._store(scratch)

    def _store(self, scratch: Scratch) -> Ending:
        manifest, records = scratch.read_manifest(), scratch.read_records(self._place.settings.max_json_bytes)
        if records is None:
            self._output += (
                "the records take over OPFORGE_MAX_JSON_BYTES, so only the artifact's result.json has them\n"
            )
        with tempfile.TemporaryFile(dir=self._place.folder) as archive:
            scratch.copy_archive(archive)
            content = blobs.Content.of(archive)
            self._place.patiently(partial(blobs.write, self._place.engine, content, archive))

        def succeed(connection: Connection) -> None:
            if claims.renew(connection, self._job, self._place.settings.lease_seconds):
                self._make_room(connection, content)
                artifact_id = artifacts.add(connection, self._job, self._server.toolchain, manifest, content, True)
                claims.succeed(connection, self._job, artifact_id, result=records)

        return succeed
