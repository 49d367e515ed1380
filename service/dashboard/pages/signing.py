"""Signing in and out."""

import logging
import re
import secrets
from urllib.parse import parse_qsl

from fastapi import Request, Response

from opforge.errors import OpforgeError
from service.api import cookies
from service.api.bodies import read_short_body
from service.api.context import Service, admin_token, by_token
from service.api.errors import HttpError
from service.dashboard.rendering import page_router, redirect, render
from service.store import sign_ins

# Ties the form to the browser that asked for it, so that another site cannot sign a user in to its own token.
FORM_COOKIE = "opforge_form"
MAX_FORM_BYTES = 2**14

router = page_router()

log = logging.getLogger(__name__)


def _own_page(address: str) -> str:
    return address if re.fullmatch(r"/dashboard/[\w/-]*(\?[!-~]*)?", address, re.ASCII) else "/"


async def _fields(request: Request) -> dict[str, str]:
    """Anyone may send these, so no more is read than a form of ours could have."""
    body = await read_short_body(request, MAX_FORM_BYTES, "the form", "paste only the token")
    return dict(parse_qsl(body.decode(errors="replace")))


def _form(request: Request, destination: str, error: OpforgeError | None = None) -> Response:
    cookie = request.cookies.get(FORM_COOKIE, "")
    cookie = cookie if re.fullmatch("[0-9a-f]{32}", cookie) else secrets.token_hex(16)
    values = {"destination": _own_page(destination), "error": error, "csrf_token": cookies.csrf_token(cookie)}
    reply = render(request, "sign_in.html", error.status if error else 200, **values)
    cookies.set_cookie(request, reply, FORM_COOKIE, cookie, None)
    return reply


@router.get("/sign-in")
async def sign_in_page(request: Request, next: str = "/") -> Response:
    return _form(request, next)


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    service: Service = request.app.state.service
    fields = await _fields(request)
    destination = fields.get("next", "/")
    try:
        cookies.refuse_forgery(request, request.cookies.get(FORM_COOKIE, ""), fields.get("csrf_token", ""))
        caller = await by_token(service, fields.get("token", "").strip().encode())
    except HttpError as error:
        return _form(request, destination, error)
    await _end(request)
    cookie = await service.short.run(lambda connection: sign_ins.add(connection, caller.token_id, admin_token(service)))
    log.info("a browser has signed in", extra={"token_id": caller.token_id})
    reply = redirect(_own_page(destination))
    cookies.set_cookie(request, reply, cookies.SIGN_IN, cookie, sign_ins.LIFE_SECONDS)
    return reply


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    reply = redirect("/sign-in")
    if cookie := request.cookies.get(cookies.SIGN_IN):
        cookies.refuse_forgery(request, cookie, (await _fields(request)).get("csrf_token", ""))
        await _end(request)
        cookies.set_cookie(request, reply, cookies.SIGN_IN, "", 0)
    return reply


async def _end(request: Request) -> None:
    if cookie := request.cookies.get(cookies.SIGN_IN):
        await request.app.state.service.short.run(lambda connection: sign_ins.remove(connection, cookie))
