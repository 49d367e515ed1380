"""The dashboard's pages and files, as part of the application."""

from importlib import import_module
from importlib.resources import files

from fastapi import FastAPI, Response
from fastapi.staticfiles import StaticFiles

from service.api.context import Reader
from service.api.errors import HttpError
from service.dashboard.rendering import page_router

# In the order of the navigation.
NAMES = "overview compiling converting pipelines jobs cache artifact comparing tokens reference signing"
PAGES = [import_module(f"service.dashboard.pages.{name}") for name in NAMES.split()]

_fallback = page_router()


@_fallback.get("/dashboard/{path:path}")
def no_such_page(caller: Reader, path: str) -> Response:
    raise HttpError(404, "not_found", "there is no such page; check the address")


class _Files(StaticFiles):
    async def get_response(self, path: str, scope: dict) -> Response:  # type: ignore[override]
        reply = await super().get_response(path, scope)
        # So that a browser does not keep the files of an older opforge.
        reply.headers.update({"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"})
        return reply


def add_dashboard(app: FastAPI) -> None:
    """After the API's routes, so that their requests are matched first."""
    app.state.navigation = [page.LINK for page in PAGES if hasattr(page, "LINK")]
    for router in (*(page.router for page in PAGES), _fallback):
        app.include_router(router)
    app.mount("/static/swagger", _Files(directory=str(files("fastapi_offline") / "static")))
    app.mount("/static", _Files(directory=str(files("service.dashboard") / "static")))
