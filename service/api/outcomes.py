"""Wait for a job, and answer with it or with its bundle."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from sqlalchemy import Connection, Row

from service.api.context import Caller, Service
from service.api.downloads import bundle_download
from service.api.errors import HttpError, existing, json_reply
from service.api.views import job_view
from service.store import artifacts, jobs, projects


@dataclass(frozen=True)
class Outcome:
    job: Mapping[str, Any]
    artifact: Row[Any] | None = None

    @classmethod
    def of_each(cls, connection: Connection, found: Sequence[Mapping[str, Any]]) -> list["Outcome"]:
        # A job's artifact is of its own project.
        built = artifacts.by_ids(connection, projects.EVERY, {job["artifact_id"] for job in found} - {None})
        return [cls(job, built.get(job["artifact_id"])) for job in found]

    def view(self) -> dict[str, Any]:
        return job_view(self.job, self.artifact)


async def look_up(caller: Caller, job_id: str) -> Outcome:
    return await _look_up(caller.service, caller.sees, job_id)


async def _look_up(service: Service, project: str, job_id: str) -> Outcome:
    def read(connection: Connection) -> Outcome:
        return Outcome.of_each(connection, [existing("job", jobs.get(connection, project, job_id))])[0]

    return await service.short.run(read)


async def wait_for(service: Service, outcome: Outcome, seconds: float) -> Outcome:
    deadline, stop = time.monotonic() + seconds, service.stop
    while outcome.job["status"] in jobs.UNDER_WAY and (left := deadline - time.monotonic()) > 0:
        if stop.is_due or (stop.is_asked and outcome.job.get("blocked")):
            break
        await service.watcher.wait(outcome.job["id"], left)
        outcome = await _look_up(service, outcome.job["project"], outcome.job["id"])
    return outcome


def _cancelled(job: Mapping[str, Any]) -> HttpError:
    by = f" by {json.loads(job['cancelled_by'])['name']}" if job["cancelled_by"] else ""
    return HttpError(409, "cancelled", f"the job was cancelled{by}; send the request again to build it", job=job["id"])


def submission_reply(request: Request, service: Service, outcome: Outcome) -> Response:
    if "application/zip" in request.headers.get("accept", "").lower():
        return bundle_reply(request, service, outcome)
    job, view = outcome.job, outcome.view()
    if job["status"] in jobs.UNDER_WAY:
        return json_reply(view, 202, {"Location": f"/jobs/{job['id']}"})
    if job["status"] == "cancelled":
        return json_reply(view | {"error": _cancelled(job).as_json()}, 409)
    return json_reply(view, job.get("error_status") or 200)


def bundle_reply(request: Request, service: Service, outcome: Outcome) -> Response:
    job = outcome.job
    headers = {"X-Opforge-Job": job["id"], "X-Opforge-Cached": json.dumps(job["cached"])}
    if job["status"] in jobs.UNDER_WAY:
        advice = job.get("blocked") or "ask again, and add ?wait=300 to wait for it"
        message = f"the job is still {job['status']}; {advice}"
        raise HttpError(504, "not_finished", message, headers | {"Location": f"/jobs/{job['id']}"}, job=job["id"])
    if job["status"] == "cancelled":
        raise _cancelled(job)
    if job["status"] == "failed":
        return json_reply(outcome.view(), job["error_status"], headers)
    if outcome.artifact is None:
        problem = "the job's artifact was deleted or evicted; send the request again to rebuild it"
        raise HttpError(404, "not_found", problem)
    return bundle_download(request, service, outcome.artifact, headers)
