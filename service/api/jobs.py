"""`/jobs`"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse

from service.api.context import Builder, Caller, Reader, Service
from service.api.errors import HttpError, json_reply
from service.api.outcomes import Outcome, bundle_reply, look_up, wait_for
from service.api.parameters import DEFAULT_PAGE_SIZE, Cursor, PageSize, Text, Wait
from service.store import jobs
from service.store.database import page
from service.store.models import Job

router = APIRouter(prefix="/jobs", tags=["jobs"])


async def _awaited(caller: Caller, job_id: str, wait: float) -> Outcome:
    return await wait_for(caller.service, await look_up(caller.service, job_id), wait)


@router.get("")
def list_jobs(
    caller: Reader,
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"] | None = None,
    kind: Annotated[Text | None, Query(description="Such as `compile` or `convert`.")] = None,
    cursor: Cursor = None,
    limit: PageSize = DEFAULT_PAGE_SIZE,
) -> Response:
    """The newest first."""
    with caller.service.engine.connect() as connection:
        rows, after = page(connection, jobs.matching(status, kind), Job.id, cursor, limit)
        found = Outcome.of_each(connection, jobs.explained(connection, (row._asdict() for row in rows)))
    return json_reply({"items": [outcome.view() for outcome in found], "next": after})


@router.get("/{job_id}")
async def get_job(caller: Reader, job_id: Text, wait: Wait = 0) -> Response:
    return json_reply((await _awaited(caller, job_id, wait)).view())


@router.get("/{job_id}/bundle")
async def get_job_bundle(request: Request, caller: Reader, job_id: Text, wait: Wait = 0) -> Response:
    """The zip, or an error: 422 or 500 if the job failed, 409 if it was cancelled, 504 if it has not ended."""
    return bundle_reply(request, caller.service, await _awaited(caller, job_id, wait))


async def log_of(service: Service, job: Mapping[str, Any]) -> str:
    text = await service.short.run(lambda connection: jobs.read_log(connection, job["id"]))
    if job["cached"]:
        return text + "served from the cache\n"
    if job["status"] == "queued":
        return text + f"queued: {job['blocked'] or 'waiting for a worker to be free'}\n"
    return text


@router.get("/{job_id}/log", response_class=PlainTextResponse)
async def get_job_log(caller: Reader, job_id: Text) -> Response:
    text = await log_of(caller.service, (await look_up(caller.service, job_id)).job)
    return PlainTextResponse(text, headers={"X-Content-Type-Options": "nosniff"})


@router.post("/{job_id}/cancel")
async def cancel_job(caller: Builder, job_id: Text) -> Response:
    """Ends the job for everyone who waits on it, and stops its build."""
    await caller.service.short.run(lambda connection: jobs.cancel(connection, job_id))
    outcome = await look_up(caller.service, job_id)
    if outcome.job["status"] != "cancelled":
        problem = f"the job has already {outcome.job['status']}, so there is nothing to cancel"
        raise HttpError(409, "already_finished", problem)
    return json_reply(outcome.view())
