"""The cache's artifacts."""

from fastapi import Request, Response
from pydantic_core import from_json

from opforge.errors import InputError
from service.api.artifacts import find_artifact, page_of_artifacts
from service.api.context import Reader
from service.api.parameters import DEFAULT_PAGE_SIZE, Cursor, Text
from service.dashboard.rendering import Link, page_router, render
from service.dashboard.traits import ports_of, traits_of
from service.store import artifacts
from service.store.models import Artifact

LINK = Link("Cache", "/dashboard/cache", also=("/dashboard/artifacts/",))

router = page_router()


@router.get(LINK.url)
def cache_page(
    request: Request,
    caller: Reader,
    name: Text = "",
    shape: str = "",
    target: Text = "",
    pinned: bool | None = None,
    compare: Text = "",
    cursor: Cursor = None,
) -> Response:
    """`compare` is an artifact, for which another is being chosen."""
    service, error = caller.service, None
    # As the table writes it, and as a list does.
    sizes = shape.lower().replace("\N{MULTIPLICATION SIGN}", "x")
    try:
        rows, after = page_of_artifacts(caller, None, [sizes], target, pinned, cursor, DEFAULT_PAGE_SIZE, name.strip())
    except InputError as refusal:
        rows, after, error = [], None, refusal
    with service.engine.connect() as connection:
        used = artifacts.total_bytes(connection, caller.sees)
        ops, targets = (artifacts.values_of(connection, caller.sees, each) for each in (Artifact.op, Artifact.target))
    offered = sorted({*targets, target} - {""})
    manifests = [from_json(row.manifest) for row in rows]
    entries = [(row, ports_of(x["inputs"]), traits_of(x["request"])) for row, x in zip(rows, manifests, strict=True)]
    first = find_artifact(caller, compare) if compare else None
    filters = {"name": name, "shape": shape, "target": target, "pinned": pinned}
    page = {"entries": entries, "after": after, "used": used, "error": error, "filters": filters, "ops": ops}
    return render(request, "cache.html", error.status if error else 200, targets=offered, first=first, **page)
