"""How the service is doing, now and over time."""

from typing import Literal

from fastapi import Request, Response

from service.api.context import Reader
from service.api.status import worker_views
from service.dashboard.charts import chart
from service.dashboard.pages.jobs import page_of_jobs
from service.dashboard.rendering import Link, page_router, redirect, render
from service.dashboard.targets import target_groups
from service.store import history, jobs

LINK = Link("Overview", "/")
# Each one's words, the minutes of a bar, and the number of bars.
SPANS = {
    "hour": ("1 hour", 1, 60),
    "day": ("24 hours", 30, 48),
    "week": ("7 days", 180, 56),
    "month": ("30 days", 720, 60),
}
RECENT_JOBS = 6

router = page_router()


@router.get(LINK.url)
def overview_page(request: Request, caller: Reader, span: Literal["hour", "day", "week", "month"] = "hour") -> Response:
    with caller.service.engine.connect() as connection:
        now = history.figures_now(connection, caller.sees)
        periods = history.periods(connection, caller.sees, *SPANS[span][1:])
        workers = worker_views(connection, caller.sees)
        recent, _ = page_of_jobs(connection, caller.sees, jobs.visible(caller.sees), None, RECENT_JOBS)
    return render(
        request,
        "overview.html",
        spans={name: words for name, (words, *_) in SPANS.items()},
        span=span,
        now=now,
        totals={name: sum(getattr(period, name) for period in periods) for name in history.TOTALS},
        charts={
            "requests": chart(periods, {"hits": "Hits", "misses": "Misses"}),
            "saved": chart(periods, {"saved_seconds": "Saved"}, in_seconds=True),
            "queue": chart(periods, {"running": "Peak running", "queued": "Peak waiting"}),
            "workers": chart(periods, {"workers": "Live"}),
        },
        targets=target_groups(caller.service),
        workers=workers,
        recent=recent,
    )


@router.get("/dashboard")
@router.get("/dashboard/")
async def to_overview() -> Response:
    return redirect(LINK.url)
