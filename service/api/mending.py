"""A download that finds its artifact damaged has it built again, as a job of the token that asked."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import Response
from sqlalchemy import Row
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from service.api.context import Caller
from service.broker import send_build
from service.store import artifacts, jobs, reads
from service.store.blobs import Damaged
from service.store.errors import STORAGE_FAULTS, TryLater

REBUILD_SECONDS = 30


class MendingReply(Response):
    """Damage in the first chunk costs the client a wait. Later damage cuts the reply short of its Content-Length."""

    def __init__(self, caller: Caller, artifact: Row[Any], reply_with: Callable[[Row[Any]], Response]) -> None:
        super().__init__()
        self._service, self._token_id = caller.service, caller.token_id
        self._artifact, self._reply_with = artifact, reply_with

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reads.note_download(self._artifact.id)
        try:
            reply = await self._reply(self._artifact)
        except Damaged:
            reply = await self._reply(await self._rebuilt())
        try:
            await reply(scope, receive, send)
        except* Damaged:
            with suppress(TryLater, *STORAGE_FAULTS):
                await run_in_threadpool(self._start_rebuild)
        except* STORAGE_FAULTS:
            pass  # The client can resume with a Range.

    async def _reply(self, artifact: Row[Any] | None) -> Response:
        if artifact is None or artifact.damaged:
            raise Damaged
        return await run_in_threadpool(self._reply_with, artifact)

    async def _rebuilt(self) -> Row[Any] | None:
        if job_id := await run_in_threadpool(self._start_rebuild):
            await self._service.watcher.wait(job_id, REBUILD_SECONDS)
        project, artifact_id = self._artifact.project, self._artifact.id
        return await self._service.short.run(lambda connection: artifacts.get(connection, project, artifact_id))

    def _start_rebuild(self) -> str | None:
        """The job to wait for, if there is one that a worker can take."""
        artifact = self._artifact
        with self._service.engine.begin() as connection:
            request = artifacts.request_of(connection, artifact.project, artifact.id)
            if request is None:
                return None
            job, is_new = jobs.enqueue(
                connection, artifact.project, artifact.kind, artifact.request_key, request, {}, self._token_id
            )
        if is_new:
            send_build(self._service.celery, job["id"])
        return None if job.get("blocked") else job["id"]
