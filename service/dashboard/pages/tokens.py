"""The tokens."""

from fastapi import Request, Response

from service.api.context import Admin
from service.api.parameters import DEFAULT_PAGE_SIZE, Cursor
from service.dashboard.rendering import Link, page_router, render
from service.store import tokens
from service.store.database import page
from service.store.models import Token

LINK = Link("Tokens", "/dashboard/tokens", "admin")

router = page_router()


@router.get(LINK.url)
def tokens_page(request: Request, caller: Admin, cursor: Cursor = None) -> Response:
    with caller.service.engine.connect() as connection:
        rows, after = page(connection, tokens.visible(caller.sees), Token.id, cursor, DEFAULT_PAGE_SIZE)
    return render(request, "tokens.html", tokens=rows, after=after)
