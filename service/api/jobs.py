"""`/jobs`"""

import json
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from sqlalchemy import Connection

from service.api import schemas
from service.api.context import Builder, Caller, Reader, Service
from service.api.errors import HttpError, existing, json_reply
from service.api.outcomes import Outcome, bundle_reply, look_up, wait_for
from service.api.parameters import DEFAULT_PAGE_SIZE, Cursor, PageSize, Text, Wait
from service.api.reference import (
    OF_A_JOB,
    ZIP,
    failures,
    file_replies,
    replies,
)
from service.store import audit, interests, jobs
from service.store.database import page
from service.store.models import Job

router = APIRouter(prefix="/jobs", tags=["jobs"])


async def _awaited(caller: Caller, job_id: str, wait: float) -> Outcome:
    return await wait_for(caller.service, await look_up(caller, job_id), wait)


@router.get("", responses=replies(schemas.page_of(schemas.Job)))
def list_jobs(
    caller: Reader,
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"] | None = None,
    kind: Annotated[Text | None, Query(description="Such as `compile` or `convert`.")] = None,
    cursor: Cursor = None,
    limit: PageSize = DEFAULT_PAGE_SIZE,
) -> Response:
    """The newest first."""
    with caller.service.engine.connect() as connection:
        rows, after = page(connection, jobs.matching(caller.sees, status, kind), Job.id, cursor, limit)
        found = Outcome.of_each(connection, jobs.explained(connection, (row._asdict() for row in rows)))
    return json_reply({"items": [outcome.view() for outcome in found], "next": after})


@router.get("/{job_id}", responses=replies(schemas.Job))
async def get_job(caller: Reader, job_id: Text, wait: Wait = 0) -> Response:
    return json_reply((await _awaited(caller, job_id, wait)).view())


@router.get("/{job_id}/bundle", responses=file_replies(ZIP, headers=OF_A_JOB) | failures(schemas.Job))
async def get_job_bundle(request: Request, caller: Reader, job_id: Text, wait: Wait = 0) -> Response:
    """The zip, or an error: 422 or 500 if the job failed, 409 if it was cancelled, 504 if it has not ended."""
    return bundle_reply(request, caller.service, await _awaited(caller, job_id, wait))


async def log_of(service: Service, job: Mapping[str, Any]) -> str:
    text = await service.short.run(lambda connection: jobs.read_log(connection, job["id"]))
    if job["cached"]:
        return text + "served from the cache\n"
    if job["status"] == "queued":
        return text + f"queued: {job['blocked'] or 'waiting for a worker to be free'}\n"
    if job["cancelled_by"]:
        return text + f"cancelled by {json.loads(job['cancelled_by'])['name']}\n"
    return text


@router.get("/{job_id}/log", response_class=PlainTextResponse)
async def get_job_log(caller: Reader, job_id: Text) -> Response:
    text = await log_of(caller.service, (await look_up(caller, job_id)).job)
    return PlainTextResponse(text, headers={"X-Content-Type-Options": "nosniff"})


def _cancel(caller: Caller, job_id: str, force: bool, connection: Connection) -> int:
    """How many tokens it goes on for."""
    if not interests.lock_under_way(connection, caller.sees, job_id):
        return 0
    if not force and interests.has_asked(connection, job_id, caller.actor):
        return interests.withdraw(connection, job_id, caller.actor)
    caller.require("admin", "other tokens have asked for this job, and cancelling it for them")
    job = existing("job", jobs.get(connection, caller.sees, job_id))
    jobs.cancel(connection, Job.id == job_id, caller.actor)
    audit.record(connection, caller.actor, "cancelled", audit.Subject(job["project"], "job", job_id, job["kind"]))
    return 0


@router.post("/{job_id}/cancel", responses=replies(schemas.Job, 409))
async def cancel_job(
    caller: Builder,
    job_id: Text,
    force: Annotated[bool, Query(description="End it for every token that asked for it. Needs `admin`.")] = False,
) -> Response:
    """Withdraws this token's request. The job stops unless others have asked for it too, whom `wanted_by` counts.

    An admin who did not ask for the job ends it for everyone.
    """
    others = await caller.service.short.run(partial(_cancel, caller, job_id, force))
    outcome = await look_up(caller, job_id)
    if not others and outcome.job["status"] != "cancelled":
        problem = f"the job has already {outcome.job['status']}, so there is nothing to cancel"
        raise HttpError(409, "already_finished", problem)
    return json_reply(outcome.view() | {"wanted_by": others})
