"""Turn a template into a reply, and a page's failure into a page."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute

from opforge.errors import OpforgeError
from service.api import cookies
from service.api.context import Caller
from service.api.errors import as_ours
from service.dashboard.advice import WORDING
from service.dashboard.filters import FILTERS
from service.store.errors import STORAGE_FAULTS

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("service.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= FILTERS
_templates.globals["wording"] = WORDING


@dataclass(frozen=True)
class Link:
    """An entry of the navigation, for tokens that have the scope. With no scope, it is for anyone."""

    label: str
    url: str
    scope: str | None = "read"
    # The start of other pages' paths that belong under it.
    also: tuple[str, ...] = ()

    def is_for(self, caller: Caller | None) -> bool:
        return self.scope is None or (caller is not None and caller.may(self.scope))

    def holds(self, path: str) -> bool:
        return path == self.url or path.startswith((f"{self.url}/", *self.also))


def origin_of(request: Request) -> str:
    """Behind a proxy only the browser knows our address, so page.js puts that in place of this one."""
    return str(request.base_url).rstrip("/")


def render(request: Request, template: str, status_code: int = 200, /, **values: Any) -> Response:
    cookie = request.cookies.get(cookies.SIGN_IN)
    shared = {
        "request": request,
        "origin": origin_of(request),
        "signed_in": getattr(request.state, "caller", None),
        "csrf_token": cookies.csrf_token(cookie) if cookie else "",
        "navigation": request.app.state.navigation,
    }
    # Users' text may hold lone surrogates.
    page = _templates.get_template(template).render(shared | values).encode(errors="replace")
    return HTMLResponse(page, status_code, HEADERS)


def redirect(url: str) -> Response:
    return RedirectResponse(url, 303, HEADERS)


def _failure_page(request: Request, error: OpforgeError) -> Response:
    if error.status == 401:
        here = request.url.path + (f"?{request.url.query}" if request.url.query else "")
        return redirect("/sign-in" + ("" if here == "/" else f"?{urlencode({'next': here})}"))
    return render(request, "failure.html", error.status, error=error, title=HTTPStatus(error.status).phrase)


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_page(request: Request) -> Response:
            try:
                return await handle(request)
            except (OpforgeError, RequestValidationError, *STORAGE_FAULTS) as failure:
                # A script asks for JSON, and shows the error in the page that it is on.
                if "application/json" in request.headers.get("accept", ""):
                    raise
                return _failure_page(request, as_ours(failure))

        return handle_as_page


def page_router() -> APIRouter:
    return APIRouter(route_class=_PageRoute, include_in_schema=False)
