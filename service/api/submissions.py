"""A canonical request becomes a cache hit, or a job."""

import io
import json
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any, BinaryIO

from sqlalchemy import Connection, Row
from starlette.concurrency import run_in_threadpool

from opforge.errors import invalid
from opforge.plugin import Registry
from opforge.specs import BuildOptions, ConvertOptions, OpSpec, has_mappings
from ops.mappings import MAX_FILE_BYTES, SAVED_OPS_FILE
from ops.names import default_name
from ops.requests import canonical_op_spec, op_graph
from ops.tvm_code.source import imports_tvm
from service.api.context import Caller
from service.api.errors import HttpError, too_large
from service.api.outcomes import Outcome
from service.broker import send_build
from service.store import artifacts, blobs, jobs, saved_ops, uploads

Contents = dict[str, blobs.Content]


def is_built_in_name(name: str, registry: Registry) -> bool:
    return registry.knows(name) or name.startswith("onnx.")


def _with_saved_source(caller: Caller, name: str, spec: OpSpec) -> OpSpec:
    with caller.service.engine.connect() as connection:
        if saved_ops.NAME.fullmatch(name) and (row := saved_ops.get(connection, caller.project, name)):
            saved = {"op": "", "source": row.source, "name": spec.name or default_name(name, "op")}
            return spec.model_copy(update=saved | saved_ops.language_of(row))
        guesses = get_close_matches(
            name[:100], [row.name for row in saved_ops.every(connection, caller.project)], 1, 0.8
        )
    if guesses:
        problem = f'there is no op "{name[:100]}"; did you mean the saved op {guesses[0]}? GET /ops lists them'
        raise invalid("unknown_op", "op", problem, nearest=guesses)
    return spec


def _is_tvm_code(name: str, file: BinaryIO | str) -> bool:
    if isinstance(file, str) or not name.lower().endswith(".py"):
        return False
    file.seek(0)
    data = file.read(MAX_FILE_BYTES)
    file.seek(0)
    return has_mappings(data) and imports_tvm(data.decode("utf-8", "replace"))


def contents_of(files: Mapping[str, BinaryIO | str]) -> Contents:
    return {
        name: blobs.Content(file, 0) if isinstance(file, str) else blobs.Content.of(file)
        for name, file in files.items()
    }


def _sent_before(caller: Caller, sha256: str) -> blobs.Content | None:
    """Another project's bytes are not even read, so that they are as unknown ones."""
    with caller.service.engine.execution_options(durable=False).begin() as connection:
        is_own = uploads.reuse(connection, caller.project, sha256)
    return blobs.reuse(caller.service.engine, sha256) if is_own else None


def store_files(
    caller: Caller, files: Mapping[str, BinaryIO | str], contents: Contents, sent_as: Mapping[str, str] | None = None
) -> None:
    """The contents of those that are only named get their sizes. `sent_as` has the caller's names, if they differ."""
    service = caller.service
    needed, limit = [], service.settings.max_upload_bytes
    size = sum(content.size for name, content in contents.items() if name != SAVED_OPS_FILE)
    for name in (name for name, file in files.items() if isinstance(file, str)):
        if content := _sent_before(caller, contents[name].sha256):
            contents[name], size = content, size + content.size
        else:
            needed.append(sent_as[name] if sent_as else name)
        if size > limit:
            raise too_large("the files are", limit, "bytes", "OPFORGE_MAX_UPLOAD_BYTES")
    if needed:
        problem = f'the service does not have "{needed[0]}"; send those in details.files as `files`'
        raise HttpError(409, "files_needed", problem, files=needed)
    sent = {name: file for name, file in files.items() if not isinstance(file, str)}
    if not sent:
        return
    # So that what cannot be kept is not written.
    with service.engine.begin() as connection:
        service.quotas.admit(connection, caller.project, contents.values())
    for name, file in sent.items():
        blobs.write(service.engine, contents[name], file)
    # The job's commit syncs this too.
    with service.engine.execution_options(durable=False).begin() as connection:
        uploads.add(connection, caller.project, [contents[name].sha256 for name in sent])


def enqueue(
    caller: Caller,
    kind: str,
    key: str,
    request: Any,
    contents: Contents,
    plugins: Collection[str] | None = None,
    may_run_code: bool = False,
) -> Outcome:
    with caller.service.engine.begin() as connection:
        job, is_new = jobs.enqueue(
            connection, caller.project, kind, key, request, contents, caller.token_id, plugins, may_run_code
        )
        if is_new:
            caller.service.quotas.admit(connection, caller.project)
    if is_new:
        send_build(caller.service.celery, job["id"])
    return Outcome(job)


class Submission:
    """A canonical request and its key. A file may be only its SHA-256, which is all that a hit needs."""

    def __init__(self, project: str, kind: str, canonical: BuildOptions, files: Mapping[str, BinaryIO | str]) -> None:
        self.project, self.kind, self.canonical, self.files = project, kind, canonical, files
        self.request = canonical.model_dump(exclude_none=True)
        self.contents = contents_of(files)
        # What of it is TVM code that the caller brings, and whether its build may meet any at all.
        self.own_code: str | None = None
        self.may_run_code = False
        self.key = artifacts.request_key(project, kind, self.request, self.contents)

    @classmethod
    def of_op(cls, caller: Caller, spec: OpSpec) -> "Submission":
        service = caller.service
        is_saved = spec.source is None and not is_built_in_name(spec.op, service.registry)
        given = _with_saved_source(caller, spec.op, spec) if is_saved else spec
        submission = cls(caller.project, "compile", canonical_op_spec(given, service.registry, service.host_target), {})
        submission.own_code = '"language": "tvm"' if spec.language else None
        return submission

    def require_scope(self, caller: Caller) -> None:
        if self.own_code:
            caller.require("code", f"{self.own_code} means real Python, and sending that")

    async def send(self, caller: Caller) -> Outcome:
        self.require_scope(caller)
        # A hit's record promises nothing that is still to come, so it need not wait for the disk.
        hit = await caller.service.short.run(partial(self._take_hit, caller), durable=False)
        return hit or await run_in_threadpool(self._enqueue, caller)

    def _find_hit(self, connection: Connection) -> Row[Any] | None:
        return artifacts.find_hit(connection, self.project, self.key)

    def _take_hit(self, caller: Caller, connection: Connection) -> Outcome | None:
        artifact = self._find_hit(connection)
        if artifact is None:
            return None
        job = jobs.record_hit(connection, self.project, self.kind, self.key, artifact.id, caller.token_id)
        return Outcome(job, artifact)

    def _enqueue(self, caller: Caller) -> Outcome:
        service = caller.service
        # ONNX's own code sees users' nodes only in the sandbox, and TVM code runs only there.
        if isinstance(self.canonical, OpSpec) and self.canonical.opset is None and not self.canonical.language:
            op_graph(self.canonical, service.registry, service.settings.limits)
        caller.require("build", "this is not in the cache, and building it")
        store_files(caller, self.files, self.contents)
        return enqueue(caller, self.kind, self.key, self.request, self.contents, may_run_code=self.may_run_code)


class Conversion(Submission):
    """Which saved ops a model needs shows only in its build, so its job carries all that map its format.

    Its key is that of the request, and then the hash of those. An artifact whose key starts alike is a hit if the ops
    that it used are unchanged. An op that overrides a built-in mapping could change any result, so it is in the start.
    """

    def __init__(self, caller: Caller, options: ConvertOptions, files: Mapping[str, BinaryIO | str]) -> None:
        if SAVED_OPS_FILE in files:
            raise invalid("bad_request", "files", f'the name "{SAVED_OPS_FILE}" is reserved; rename that file')
        super().__init__(caller.project, "convert", options, files)
        with caller.service.engine.connect() as connection:
            saved = saved_ops.mapping(connection, self.project, options.format)
        self.own_code = next(
            (f'"{name[:100]}" imports TVM, which' for name in files if _is_tvm_code(name, files[name])), None
        )
        # Only a build looks into a zip, or at a file that was sent before.
        self.may_run_code = any("language" in op for op in saved) or any(
            x.lower().endswith((".py", ".zip")) for x in files
        )
        self.hashes = {op["name"]: op["sha256"] for op in saved}
        # A report also lists the nodes that nothing maps.
        if decisive := {op["name"]: op["sha256"] for op in saved if op["overrides"] or options.to == "check"}:
            self.key = artifacts.request_key(
                self.project, self.kind, self.request | {"saved_ops": decisive}, self.contents
            )
        self.key_start = self.key
        if saved:
            self.files = {**files, SAVED_OPS_FILE: io.BytesIO(json.dumps(saved).encode())}
            self.contents[SAVED_OPS_FILE] = blobs.Content.of(self.files[SAVED_OPS_FILE])
            self.key += self.contents[SAVED_OPS_FILE].sha256

    def _find_hit(self, connection: Connection) -> Row[Any] | None:
        return saved_ops.find_hit(connection, self.project, self.key_start, self.hashes)
