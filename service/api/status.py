"""How the service is doing."""

from typing import Any

from fastapi import APIRouter, Response
from sqlalchemy import Connection

from service.api import schemas
from service.api.context import Reader
from service.api.errors import json_reply
from service.api.reference import (
    replies,
)
from service.api.views import worker_view
from service.broker import broker_answers
from service.store import folders, projects, workers
from service.store.database import check_writable
from service.store.errors import TryLater

router = APIRouter(tags=["status"])


@router.get("/healthz", responses=replies(schemas.Health), openapi_extra={"security": []})
async def health() -> Response:
    return json_reply({"status": "ok"})


@router.get("/readyz", responses=replies(schemas.Readiness))
def readiness(caller: Reader) -> Response:
    """503 unless the database takes writes, any object store answers and a worker takes jobs, broker or no broker."""
    with caller.service.engine.connect() as connection:
        check_writable(connection)
        live = [worker_view(worker, [], False) for worker in workers.live(connection)]
    folders.check(caller.service.engine)
    facts = {
        "workers": sum(worker["state"] == "idle" for worker in live),
        "broker": "up" if broker_answers(caller.service.celery) else "down",
        "missing_protections": sorted({sentence for worker in live for sentence in worker["missing_protections"]}),
    }
    if not facts["workers"]:
        cause = "takes jobs (GET /workers says why)" if live else "is up"
        problem = f"no worker {cause}, so only cache hits are served; run `opforge worker`"
        raise TryLater(503, "no_workers", problem, 5, **facts)
    return json_reply({"status": "ready", **facts})


@router.get("/workers", responses=replies(schemas.page_of(schemas.Worker)))
def list_workers(caller: Reader) -> Response:
    """Those that are live."""
    with caller.service.engine.connect() as connection:
        return json_reply({"items": worker_views(connection, caller.sees), "next": None})


def worker_views(connection: Connection, project: str) -> list[dict[str, Any]]:
    """A worker that builds for another project is busy, with no job to show."""
    live, running = workers.live(connection), workers.running_jobs(connection)
    busy, own = {job.worker for job in running}, [job for job in running if project in (job.project, projects.EVERY)]
    return [worker_view(each, [job.id for job in own if job.worker == each.name], each.name in busy) for each in live]
