"""The sign-in cookie, and the guard against requests that another site makes a browser send with it."""

import hmac

from fastapi import Request, Response

from service.api.errors import HttpError
from service.store.sign_ins import proof

SIGN_IN = "opforge_sign_in"
CSRF_HEADER = "X-CSRF-Token"


def csrf_token(cookie: str) -> str:
    """Only our pages can show it, and it does not give the cookie away."""
    return proof(cookie, b"csrf")


def refuse_forgery(request: Request, cookie: str, sent_token: str) -> None:
    is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if is_foreign or not cookie or not hmac.compare_digest(sent_token.encode(), csrf_token(cookie).encode()):
        problem = "this did not come from a current page of the dashboard; reload the page"
        raise HttpError(403, "bad_csrf_token", problem)


def set_cookie(request: Request, reply: Response, name: str, value: str, seconds: int | None) -> None:
    # Behind a proxy we see plain HTTP, but a browser's POST says where its page came from.
    schemes = (request.url.scheme, request.headers.get("x-forwarded-proto", ""), request.headers.get("origin", ""))
    is_secure = any(each.startswith("https") for each in schemes)
    reply.set_cookie(name, value, max_age=seconds, secure=is_secure, httponly=True, samesite="lax")
