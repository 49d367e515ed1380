"""Store a pipeline, drop images on it, and see what it finds."""

import json
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi import Query, Request, Response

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
RECORDS_A_PAGE = 30
ORDERS = {"name": "By name", "found": "Most found first", "errors": "Errors first"}

router = page_router()


@router.get(LINK.url)
def pipelines_page(request: Request, caller: Reader, cursor: Cursor = None) -> Response:
    with caller.service.engine.connect() as connection:
        rows, after = page(connection, pipelines.visible(caller.sees), Pipeline.id, cursor, DEFAULT_PAGE_SIZE)
    return render(request, "pipelines.html", pipelines=[(row, pipeline_view(row)) for row in rows], after=after)


def _by_name(record: Mapping[str, Any]) -> tuple[list[Any], int]:
    """With 2.png before 10.png, and a video's frames in their order."""
    parts = re.split(r"([0-9]+)", str(record.get("fn")).casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], record.get("frame_id", 0)


def sorted_records(records: list[dict[str, Any]], order: str) -> list[dict[str, Any]]:
    named = sorted(records, key=_by_name)
    if order == "found":
        return sorted(named, key=lambda record: -Table.count_in(record))
    return sorted(named, key=lambda record: order == "errors" and "error" not in record)


@router.get(LINK.url + "/{pipeline_id}")
def pipeline_page(
    request: Request,
    caller: Reader,
    pipeline_id: Text,
    run: Text | None = None,
    order: Literal["name", "found", "errors"] = "name",
    number: Annotated[int, Query(alias="page", ge=1)] = 1,
) -> Response:
    """`run` is the job whose records to show."""
    with caller.service.engine.connect() as connection:
        pipeline = detailed_view(caller, connection, pipeline_id)
        job = jobs.get(connection, caller.sees, run) if run else None
        if run and not (job and job["kind"] == jobs.RUN and job["pipeline_id"] == pipeline_id):
            raise not_found("job")
        artifact = Outcome.of_each(connection, [job])[0].artifact if job else None
    records = sorted_records(json.loads(job["result"] or "[]") if job else [], order)
    pages = max(math.ceil(len(records) / RECORDS_A_PAGE), 1)
    number = min(number, pages)
    shown = [(record, Table.of(record)) for record in records[(number - 1) * RECORDS_A_PAGE :][:RECORDS_A_PAGE]]
    found = {"artifact": artifact, "shown": shown, "count": len(records), "page": number, "pages": pages}
    return render(request, "pipeline.html", pipeline=pipeline, job=job, order=order, orders=ORDERS, **found)
