"""The tokens, the projects that they belong to, and the audit log."""

from fastapi import Request, Response

from service.api.context import Admin
from service.api.parameters import DEFAULT_PAGE_SIZE, Cursor
from service.api.projects import project_views
from service.dashboard.rendering import Link, page_router, render
from service.store import audit, tokens
from service.store.database import page
from service.store.models import AuditEvent, Token

LINK = Link("Tokens", "/dashboard/tokens", "admin")
RECENT_EVENTS = 10

router = page_router()


@router.get(LINK.url)
def tokens_page(request: Request, caller: Admin, cursor: Cursor = None) -> Response:
    with caller.service.engine.connect() as connection:
        rows, after = page(connection, tokens.visible(caller.sees), Token.id, cursor, DEFAULT_PAGE_SIZE)
        events, _ = page(connection, audit.visible(caller.sees), AuditEvent.id, None, RECENT_EVENTS)
        projects = project_views(caller, connection)
    return render(request, "tokens.html", tokens=rows, after=after, events=events, projects=projects)


@router.get(LINK.url + "/log")
def audit_page(request: Request, caller: Admin, cursor: Cursor = None) -> Response:
    with caller.service.engine.connect() as connection:
        events, after = page(connection, audit.visible(caller.sees), AuditEvent.id, cursor, DEFAULT_PAGE_SIZE)
    return render(request, "audit.html", events=events, after=after)
