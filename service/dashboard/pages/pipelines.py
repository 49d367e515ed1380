"""Store a pipeline, drop images on it, and see what it finds."""

import json

from fastapi import Request, Response

from opforge.pipelines.tables import Table
from service.api.context import Reader
from service.api.errors import not_found
from service.api.outcomes import Outcome
from service.api.parameters import DEFAULT_PAGE_SIZE, Cursor, Text
from service.api.pipelines import detailed_view
from service.api.views import pipeline_view
from service.dashboard.rendering import Link, page_router, render
from service.store import jobs, pipelines
from service.store.database import page
from service.store.models import Pipeline

LINK = Link("Pipelines", "/dashboard/pipelines", "read")
MAX_RECORDS_SHOWN = 30

router = page_router()


@router.get(LINK.url)
def pipelines_page(request: Request, caller: Reader, cursor: Cursor = None) -> Response:
    with caller.service.engine.connect() as connection:
        rows, after = page(connection, pipelines.visible(caller.sees), Pipeline.id, cursor, DEFAULT_PAGE_SIZE)
    return render(request, "pipelines.html", pipelines=[(row, pipeline_view(row)) for row in rows], after=after)


@router.get(LINK.url + "/{pipeline_id}")
def pipeline_page(request: Request, caller: Reader, pipeline_id: Text, run: Text | None = None) -> Response:
    """`run` is the job whose records to show."""
    with caller.service.engine.connect() as connection:
        pipeline = detailed_view(caller, connection, pipeline_id)
        job = jobs.get(connection, caller.sees, run) if run else None
        if run and not (job and job["kind"] == jobs.RUN and job["pipeline_id"] == pipeline_id):
            raise not_found("job")
        artifact = Outcome.of_each(connection, [job])[0].artifact if job else None
    records = json.loads(job["result"] or "[]") if job else []
    shown = [(record, Table.of(record)) for record in records[:MAX_RECORDS_SHOWN]]
    found = {"artifact": artifact, "shown": shown, "count": len(records)}
    return render(request, "pipeline.html", pipeline=pipeline, job=job, **found)
