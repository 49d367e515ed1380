"""Every failure, in the one error shape."""

import json
import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from opforge.errors import InputError, OpforgeError, invalid
from service.store import counters
from service.store.errors import STORAGE_FAULTS, TryLater, cause_of, is_out_of_space

Found = TypeVar("Found")
log = logging.getLogger(__name__)


class HttpError(OpforgeError):
    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None, **details: Any
    ) -> None:
        super().__init__(code, message, details)
        self.status, self.headers = status, headers


def not_found(kind: str) -> HttpError:
    return HttpError(404, "not_found", f"there is no such {kind}; GET /{kind}s lists them")


def existing(kind: str, found: Found | None) -> Found:
    if found is None:
        raise not_found(kind)
    return found


def too_large(subject: str, limit: int, unit: str, setting: str) -> HttpError:
    return HttpError(413, "too_large", f"{subject} over {limit} {unit}; send less, or raise {setting}", limit=limit)


def json_reply(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # As ASCII, since users' text may hold lone surrogates.
    return Response(json.dumps(body) + "\n", status, headers, "application/json")


def field_error(errors: Sequence[Any], prefix: Sequence[str] = ()) -> InputError:
    """Pydantic's first complaint, under the field's name as a user would write it."""
    error = errors[0]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in (*prefix, *error["loc"]))
    problem = "is missing; add it" if error["type"] == "missing" else error["msg"].removeprefix("Value error, ")
    return invalid("bad_request", field.removeprefix(".") or "body", problem)


def as_ours(error: Exception) -> OpforgeError:
    if isinstance(error, OpforgeError):
        return error
    if isinstance(error, RequestValidationError):
        return field_error([each | {"loc": each["loc"][1:]} for each in error.errors()])
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail, error.headers)
    if isinstance(error, ClientDisconnect):
        return HttpError(400, "bad_request", "the request ended early; send it again")
    if is_out_of_space(error):
        place = "the API's disk" if isinstance(error, OSError) else "the database"
        log.error("%s is out of space: %s", place, cause_of(error))
        return TryLater(507, "out_of_space", f"{place} is out of space; try again when an admin has made room", 60)
    if isinstance(error, STORAGE_FAULTS):
        log.error("the database failed: %s", cause_of(error))
        return TryLater(503, "database_unavailable", "the database does not answer, or takes no writes; try again", 5)
    return OpforgeError("internal_error", "the service failed; its log has the cause")


async def _reply(request: Request, failure: Exception) -> Response:
    error = as_ours(failure)
    caller = getattr(request.state, "caller", None)
    counters.noted.add({(caller.project if caller else counters.NO_PROJECT, "errors", error.code): 1})
    # The route's pattern and not the path, in which a client may have put anything.
    route = getattr(request.scope.get("route"), "path", None)
    details = {"method": request.method, "route": route, "status": error.status, "code": error.code}
    log.debug("%s %s got %s", request.method, route, error.code, extra=details)
    return json_reply({"error": error.as_json()}, error.status, getattr(error, "headers", None))


async def _reply_if_full(request: Request, failure: Exception) -> Response:
    if not is_out_of_space(failure):
        raise failure
    return await _reply(request, failure)


def handle_errors(app: FastAPI) -> None:
    for kind in (OpforgeError, RequestValidationError, HTTPException, ClientDisconnect, *STORAGE_FAULTS, Exception):
        app.add_exception_handler(kind, _reply)
    app.add_exception_handler(OSError, _reply_if_full)
