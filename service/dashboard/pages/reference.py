"""The API reference: Swagger UI, from the files of an installed package."""

from contextlib import suppress

from fastapi import Request, Response

from opforge.errors import OpforgeError
from service.api.context import authenticate
from service.dashboard.rendering import Link, page_router, render
from service.store.errors import STORAGE_FAULTS

LINK = Link("API", "/docs", None)

router = page_router()


@router.get(LINK.url)
async def reference_page(request: Request) -> Response:
    with suppress(OpforgeError, *STORAGE_FAULTS):  # Anyone may read it.
        request.state.caller = await authenticate(request)
    return render(request, "reference.html")
