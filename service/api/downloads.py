"""Stream a bundle, one file in it or its wheel, with ETag and Range."""

import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import PurePosixPath
from typing import IO, Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import Row

from opforge.manifest import Manifest
from service.api.context import Service
from service.api.errors import HttpError
from service.api.mending import MendingReply
from service.store.blobs import CHUNK_BYTES, Content, open_blob
from service.wheels.wheel import wheel_of

TEXT = "text/plain; charset=utf-8"
MEDIA_TYPES = {".zip": "application/zip", ".json": "application/json", ".h": TEXT, ".c": TEXT, ".py": TEXT}
MEDIA_TYPES |= {".png": "image/png", ".jpg": "image/jpeg", ".mp4": "video/mp4"}


def bundle_stem(artifact: Row[Any]) -> str:
    """With the target, so that one op's downloads for two of them do not overwrite each other."""
    return re.sub(r"[^\w+.-]", "_", f"{artifact.name}-{artifact.target}", flags=re.ASCII)


def bundle_download(
    request: Request, service: Service, artifact: Row[Any], headers: dict[str, str] | None = None
) -> Response:
    def reply_with(sound: Row[Any]) -> Response:
        open_stream = partial(open_blob, service.engine, Content(sound.sha256, sound.size))
        read = partial(_chunks, open_stream)
        return _download(request, read, sound.size, sound.sha256, f"{bundle_stem(sound)}.zip", headers or {})

    return MendingReply(request.state.caller, artifact, reply_with)


def file_download(request: Request, service: Service, artifact: Row[Any], name: str) -> Response:
    def reply_with(sound: Row[Any]) -> Response:
        archive = zipfile.ZipFile(open_blob(service.engine, Content(sound.sha256, sound.size)))
        if name not in archive.namelist():
            raise HttpError(404, "not_found", f"the bundle has no such file; it has {', '.join(archive.namelist())}")
        size, tag = archive.getinfo(name).file_size, f"{sound.sha256}-{name}"
        return _download(request, partial(_chunks, partial(archive.open, name)), size, tag, name.rpartition("/")[2], {})

    return MendingReply(request.state.caller, artifact, reply_with)


def wheel_download(request: Request, service: Service, artifact: Row[Any], version: str | None) -> Response:
    def reply_with(sound: Row[Any]) -> Response:
        bundle = zipfile.ZipFile(open_blob(service.engine, Content(sound.sha256, sound.size)))
        wheel = wheel_of(Manifest.model_validate_json(sound.manifest), bundle, sound.sha256, service.registry, version)
        return _download(request, wheel.archive.read, wheel.archive.size, wheel.fingerprint, wheel.file_name, {})

    return MendingReply(request.state.caller, artifact, reply_with)


def _chunks(open_stream: Callable[[], IO[bytes]], part: range) -> Iterator[bytes]:
    with open_stream() as stream:
        stream.seek(part.start)
        for start in part[::CHUNK_BYTES]:
            yield stream.read(min(CHUNK_BYTES, part.stop - start))


def _download(
    request: Request, read: Callable[[range], Iterator[bytes]], size: int, tag: str, name: str, extra: dict[str, str]
) -> Response:
    """The name is safe in a header: it is made from a C identifier and a version, or is that of a drawn picture."""
    etag = f'"{tag}"'
    headers = extra | {"ETag": etag, "Accept-Ranges": "bytes", "X-Content-Type-Options": "nosniff"}
    held = [each.strip().removeprefix("W/") for each in request.headers.get("if-none-match", "").split(",")]
    if request.method != "POST" and (etag in held or "*" in held):
        return Response(status_code=304, headers=headers)

    resumes = request.method == "GET" and request.headers.get("if-range", etag) == etag
    part = _requested_range(request.headers.get("range", ""), size) if resumes else None
    if part:
        headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
    sent = part or range(size)
    headers |= {"Content-Length": str(len(sent)), "Content-Disposition": f'attachment; filename="{name}"'}

    media_type = MEDIA_TYPES.get(PurePosixPath(name).suffix, "application/octet-stream")
    # The first is read before the status is sent, so that a failure can still be told as one.
    rest = iter(()) if request.method == "HEAD" else read(sent)
    first, status = next(rest, b""), 206 if part else 200
    if len(first) == len(sent):
        return Response(first, status, headers, media_type)
    return StreamingResponse(chain([first], rest), status, headers, media_type)


def _requested_range(header: str, size: int) -> range | None:
    """One range of bytes. HTTP lets a server answer any other form with the whole file."""
    match = re.fullmatch(r"bytes=([0-9]{0,19})-([0-9]{0,19})", header.strip())
    first, last = match.groups() if match else ("", "")
    if not (first or last) or (first and last and int(last) < int(first)):
        return None
    part = range(size)[int(first) : int(last) + 1 if last else size] if first else range(max(size - int(last), 0), size)
    if not part:
        problem = f"the file has {size} bytes; ask for a range within it"
        raise HttpError(416, "bad_range", problem, {"Content-Range": f"bytes */{size}"})
    return part
