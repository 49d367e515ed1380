"""Read request bodies, within their limits. JSON is JSON whatever its Content-Type, so a bare `curl -d` works."""

import json
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain
from typing import Annotated, Any, BinaryIO, TypeVar

from fastapi import Request
from pydantic import BaseModel, Field, RootModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.types import Message

from opforge.errors import InputError, invalid
from opforge.specs import ConvertOptions
from service.api.errors import HttpError, field_error, too_large
from service.api.forms import read_form, too_many_files, too_much_text
from service.settings import Settings

Model = TypeVar("Model", bound=BaseModel)
MAX_NAME_BYTES = 255
# Longer JSON is parsed in a thread, so that other requests go on meanwhile.
QUICK_JSON_BYTES = 2**16
# The API reference needs a schema for each.
REFERENCED_MODELS: list[type[BaseModel]] = []


class StoredFiles(RootModel[dict[str, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]]]):
    """Files that are named and not sent: the SHA-256 of each, by its name."""


def _limited(request: Request, limit: int, setting: str) -> Request:
    def check(size: int) -> None:
        if size > limit:
            raise too_large("the request is", limit, "bytes", setting)

    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        check(received)
        return message

    check(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f'the key "{key[:100]}" is given twice')
        result[key] = value
    return result


def _is_deeper(data: Any, depth: int) -> bool:
    level: list[Any] = [[data]]
    for _ in range(depth + 1):
        inner = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for item in inner if isinstance(item, list | dict)]):
            return False
    return True


def parse_json(text: bytes | str, model: type[Model], *prefix: str, max_depth: int | None = None) -> Model:
    field = ".".join(prefix) or "body"
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
        if max_depth and _is_deeper(data, max_depth):
            raise RecursionError
    except RecursionError:
        problem = f"is nested over {max_depth} deep; flatten it, or raise OPFORGE_MAX_JSON_DEPTH"
        raise invalid("bad_json", field, problem, limit=max_depth) from None
    except ValueError as error:
        raise invalid("bad_json", field, f"is not valid JSON ({error}); send one JSON object") from None
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise field_error(error.errors(), prefix) from None


async def _parsed(text: bytes, settings: Settings, model: type[Model], *prefix: str) -> Model:
    parse = partial(parse_json, text, model, *prefix, max_depth=settings.max_json_depth)
    return await run_in_threadpool(parse) if len(text) > QUICK_JSON_BYTES else parse()


async def read_short_body(request: Request, limit: int, subject: str, advice: str) -> bytes:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > limit:
            raise HttpError(413, "too_large", f"{subject} is over {limit} bytes; {advice}")
    return body


async def read_json(request: Request, settings: Settings, model: type[Model]) -> Model:
    text = await _limited(request, settings.max_json_bytes, "OPFORGE_MAX_JSON_BYTES").body()
    return await _parsed(text, settings, model)


@asynccontextmanager
async def read_uploads(
    request: Request, settings: Settings, fields: Collection[str], advice: str
) -> AsyncIterator[tuple[FormData, list[tuple[str, BinaryIO | str]]]]:
    """The form, and its uploads with the names that they were sent under. They are open until the block ends.

    A stored file is only its hash. `advice` says where a value belongs that is none of the `fields`.
    """
    async with read_form(_limited(request, settings.max_upload_bytes, "OPFORGE_MAX_UPLOAD_BYTES"), settings) as form:
        uploads = [part for part in form.getlist("files") if isinstance(part, UploadFile)]
        stored = (await json_part(form, "stored", settings, StoredFiles)).root
        if len(uploads) < len(form.getlist("files")):
            raise no_files()
        if len(uploads) + len(stored) > settings.max_files:
            raise too_many_files(settings)
        if unknown := sorted(set(form) - {"files", "stored", *fields}):
            raise invalid("bad_request", unknown[0][:100], f"is no part of this form; {advice}")
        yield form, [*((upload.filename or "", upload.file) for upload in uploads), *stored.items()]


def no_files() -> InputError:
    return invalid("bad_request", "files", "send each as a multipart file, as in curl -F files=@NAME")


def by_name(uploads: Sequence[tuple[str, BinaryIO | str]], name_of: Callable[[str], str]) -> dict[str, BinaryIO | str]:
    files = {name_of(name): file for name, file in uploads}
    if len(files) < len(uploads):
        raise invalid("bad_request", "files", "two files have the same name; send each once")
    return files


@asynccontextmanager
async def read_conversion(
    request: Request, settings: Settings
) -> AsyncIterator[tuple[ConvertOptions, dict[str, BinaryIO | str]]]:
    async with read_uploads(request, settings, ["options"], 'put it in the JSON of "options"') as (form, uploads):
        if not uploads:
            raise no_files()
        yield await json_part(form, "options", settings, ConvertOptions), by_name(uploads, file_name)


async def json_part(form: FormData, name: str, settings: Settings, model: type[Model]) -> Model:
    if len(form.getlist(name)) > 1:
        raise invalid("bad_request", name, "is given twice; send one JSON object")
    part = form.get(name) or "{}"
    text = await part.read(settings.max_json_bytes + 1) if isinstance(part, UploadFile) else part.encode()
    if len(text) > settings.max_json_bytes:
        raise too_much_text(settings)
    return await _parsed(text, settings, model, name)


def file_name(path: str) -> str:
    """Without its folders, which some clients send."""
    name = path.replace("\\", "/").rpartition("/")[2]
    if name in ("", ".", "..") or not name.isprintable() or len(name.encode()) > MAX_NAME_BYTES:
        problem = f"each file needs a printable name of up to {MAX_NAME_BYTES} bytes; rename it"
        raise invalid("bad_request", "files", problem)
    return name


def documented_body(media_type: str, schema: dict[str, Any], **more: Any) -> dict[str, Any]:
    """The API reference's entry for a body that a route reads itself."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema, **more}}}}


def schema_reference(model: type[BaseModel]) -> dict[str, str]:
    REFERENCED_MODELS.append(model)
    return {"$ref": f"#/components/schemas/{model.__name__}"}
