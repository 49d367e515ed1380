"""The API reference. Routes read their bodies and write their replies themselves, so they declare both with these."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from service.api.bodies import REFERENCED_MODELS, schema_reference
from service.api.schemas import ErrorReply, Job

# By status, as FastAPI's `responses` takes them.
Replies = dict[int | str, dict[str, Any]]

ZIP, BYTES = "application/zip", "application/octet-stream"
BINARY, TEXT = {"schema": {"type": "string", "format": "binary"}}, {"schema": {"type": "string"}}
MEANINGS = {
    200: "Done.",
    201: "Made.",
    202: "Still under way.",
    204: "Done.",
    206: "The range that was asked for.",
    207: "Some items have failed.",
    304: "The ETag is still current.",
    400: "The body is malformed, or ended early.",
    401: "The token is missing, unknown, revoked or expired.",
    403: "The token lacks the scope, or names another project.",
    404: "There is no such thing in the token's project.",
    409: "The state of things forbids it; `error.code` says why.",
    413: "The body is past a limit.",
    416: "The range is outside the file.",
    422: "The request is at fault.",
    429: "The token has too many jobs waiting.",
    500: "The fault is the service's.",
    503: "The service cannot answer now; send the request again.",
    504: "The job has not ended yet.",
    507: "The service is out of space.",
}
HEADERS = {
    "Location": "The job's path.",
    "Retry-After": "The seconds to wait.",
    "ETag": "For `If-None-Match` and `If-Range`.",
    "Content-Disposition": "It has the file's name.",
    "Content-Range": "The bytes that are sent, and the size of the whole.",
    "X-Opforge-Job": "The job's id, if its zip was asked for.",
    "X-Opforge-Cached": "`true` for a cache hit, if its zip was asked for.",
}
OF_A_FILE, OF_A_JOB = ("ETag", "Content-Disposition"), ("X-Opforge-Job", "X-Opforge-Cached")
# What any route with a token may answer, and any that reads a body.
ANY_ROUTE, ANY_BODY = (401, 403, 404, 422, 500, 503, 507), (400, 413)


def as_json(*models: type[BaseModel]) -> dict[str, Any]:
    first, *others = schemas = list(map(schema_reference, models))
    return {"application/json": {"schema": {"anyOf": schemas} if others else first}}


def reply(status: int, content: Mapping[str, Any] | None = None, *headers: str, meaning: str = "") -> Replies:
    described: dict[str, Any] = {"description": meaning or MEANINGS[status]}
    described |= {"content": dict(content)} if content else {}
    described |= {"headers": {name: {"description": HEADERS[name], **TEXT} for name in headers}} if headers else {}
    return {status: described}


def refusals(*statuses: int) -> Replies:
    found: Replies = {}
    for status in statuses:
        found |= reply(status, as_json(ErrorReply), *["Retry-After"] * (status in (429, 503, 507)))
    return found


def replies(model: type[BaseModel], *refused: int) -> Replies:
    """200 with this as JSON, and the errors that are the route's own."""
    return reply(200, as_json(model)) | refusals(*refused)


def file_replies(*media_types: str, headers: tuple[str, ...] = ()) -> Replies:
    content = dict.fromkeys(media_types, BINARY)
    whole = reply(200, content, *OF_A_FILE, *headers)
    part = reply(206, content, *OF_A_FILE, "Content-Range", *headers)
    return whole | part | reply(304, None, "ETag", *headers) | refusals(416)


def failures(model: type[BaseModel]) -> Replies:
    """A refusal has only `error`. A job that has ended badly is sent whole, and has that key too."""
    either = as_json(model, ErrorReply)
    return {
        **reply(409, either, meaning="The job was cancelled, or the request was refused; `error.code` says why."),
        **reply(422, either, *OF_A_JOB, meaning="The request is at fault, or its job failed on its input."),
        **reply(500, either, *OF_A_JOB),
        **reply(504, either, "Location", *OF_A_JOB, meaning="A zip was asked for, and the job has not ended yet."),
    }


def job_replies(model: type[BaseModel] = Job) -> Replies:
    """Of a POST that starts a job."""
    done = reply(
        200, as_json(model) | {ZIP: BINARY}, *OF_A_FILE, *OF_A_JOB, meaning=f"Done. `Accept: {ZIP}` gives the bundle."
    )
    return done | reply(202, as_json(Job), "Location") | failures(Job) | refusals(429)


def complete_reference(app: FastAPI) -> None:
    """Add what FastAPI cannot see: the token, the schemas, and what all routes have in common."""
    reference = app.openapi()
    for operation in (each for methods in reference["paths"].values() for each in methods.values()):
        _complete_operation(operation)
    models = [(model, "validation") for model in dict.fromkeys(REFERENCED_MODELS)]
    schemas = models_json_schema(models, ref_template="#/components/schemas/{model}")[1]["$defs"]  # type: ignore[arg-type]
    reference["components"] = {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
    reference["security"] = [{"token": []}]


def _complete_operation(operation: dict[str, Any]) -> None:
    own = operation["responses"]
    # FastAPI's own, for a body that we never send.
    if own.get("422", {}).get("description") == "Validation Error":
        del own["422"]
    if operation.get("security") != []:
        common = refusals(*ANY_ROUTE, *(ANY_BODY if "requestBody" in operation else ()))
        own = {str(status): each for status, each in common.items()} | own
    operation["responses"] = dict(sorted(own.items()))
    if "206" in own:
        operation["parameters"] += [{"name": name, "in": "header", **TEXT} for name in ("Range", "If-None-Match")]
