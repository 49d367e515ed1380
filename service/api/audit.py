"""`/audit`"""

from fastapi import APIRouter, Response

from service.api import schemas
from service.api.context import Admin
from service.api.errors import json_reply
from service.api.parameters import DEFAULT_PAGE_SIZE, Cursor, PageSize
from service.api.reference import (
    replies,
)
from service.api.views import event_view
from service.store import audit
from service.store.database import page
from service.store.models import AuditEvent

router = APIRouter(tags=["projects"])


@router.get("/audit", responses=replies(schemas.page_of(schemas.AuditEvent)))
def list_events(
    caller: Admin,
    action: audit.Action | None = None,
    kind: audit.Kind | None = None,
    cursor: Cursor = None,
    limit: PageSize = DEFAULT_PAGE_SIZE,
) -> Response:
    """Who made, revoked, pinned or deleted what, the newest first."""
    with caller.service.engine.connect() as connection:
        rows, after = page(connection, audit.matching(caller.sees, action, kind), AuditEvent.id, cursor, limit)
    return json_reply({"items": list(map(event_view, rows)), "next": after})
