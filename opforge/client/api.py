"""`opforge.Client`: submit, wait, download and load."""

import math
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self
from urllib.parse import urlencode

import httpx

import opforge
from opforge.client.errors import NotFinished, ServiceError
from opforge.client.folders import drafted, replacing, temporary
from opforge.client.progress import Listener, Progress
from opforge.client.records import Artifact, BatchItem, Check, Job
from opforge.client.resources import Resources, route
from opforge.client.settings import Address
from opforge.client.sources import Model, Options, Source
from opforge.client.transport import Transport, to_json
from opforge.client.uploads import Place
from opforge.errors import InputError, OpforgeError
from opforge.pipelines.client import Pipelines
from opforge.specs import NATIVE_KEYS, OpSpec

if TYPE_CHECKING:
    from opforge.loader import Bundle

# The longest that one request waits. Proxies cut off a quiet connection after a minute.
POLL_SECONDS = 20
# While it is queued, so that its start is soon told.
QUEUED_POLL_SECONDS = 1
# With no folder, drive or leading dot.
WHEEL_NAME = re.compile(r'filename="(\w[\w.+!-]*\.whl)"', re.ASCII)

Spec = OpSpec | Mapping[str, Any]
# A string is an artifact's id.
Built = Job | Artifact | str


class Client(Resources, Pipelines):
    """`url` and `token` default to OPFORGE_URL and OPFORGE_TOKEN, and then to the local service and its saved token."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        retries: int = 8,
        on_progress: Listener | None = None,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._tell: Listener = on_progress or (lambda _: None)
        self._transport = Transport(Address.find(url, token), retries, self._tell, transport)
        self.url = self._transport.address.url

    def compile(self, spec: Spec, *, timeout: float | None = None) -> Job:
        """Build an op. The job has succeeded, or its error is raised."""
        return self.wait(self.submit_compile(spec), timeout=timeout)

    def convert(
        self,
        files: Model,
        *arguments: Any,
        options: Options = None,
        example_inputs: Any = None,
        dataset: Place | None = None,
        timeout: float | None = None,
    ) -> Job:
        """Build a model, as `convert(files, options)` or `convert(module, example_inputs, options)`.

        The job has succeeded, or its error is raised.
        """
        return self.wait(self._submit(Source(files, arguments, options, example_inputs), dataset), timeout=timeout)

    def check(
        self,
        files: Model,
        *arguments: Any,
        options: Options = None,
        example_inputs: Any = None,
        timeout: float | None = None,
    ) -> Check:
        """A model's inputs and outputs, and what would not convert. It is given as to `convert`."""
        source = Source(files, arguments, options, example_inputs)
        source.options = {key: each for key, each in source.options.items() if key not in NATIVE_KEYS} | {"to": "check"}
        manifest = self.artifact_of(self.wait(self._submit(source, None), timeout=timeout)).manifest
        return Check(**manifest["report"], inputs=manifest["inputs"], outputs=manifest["outputs"])

    def compile_batch(
        self, specs: Sequence[Spec], targets: Sequence[str] = (), *, timeout: float | None = None
    ) -> list[BatchItem]:
        """Build op specs or entries of an ATC `--singleop` file side by side. An item that fails has its `error`."""
        body, deadline = to_json({"specs": list(specs), "targets": list(targets)}), deadline_of(timeout)

        def send() -> list[BatchItem]:
            reply = self._transport.json("POST", "/compile/batch", content=body)
            return list(map(BatchItem.model_validate, reply["items"]))

        items = send()
        if not (started := [(item, item.job) for item in items if item.job and item.job.is_under_way]):
            return items
        for item, job in started:
            try:
                item.job, item.status = self.wait(job, timeout=left_until(deadline)), 200
            except (InputError, ServiceError) as error:
                item.job, item.status, item.error = self.job(job), error.status, error.as_json()
        if any(item.error for item in items):
            return items
        # Some entries' `output_desc` is checked only in a reply that has their artifact.
        return [again if again.error else item for item, again in zip(items, send(), strict=True)]

    def submit_compile(self, spec: Spec) -> Job:
        return self._transport.record(Job, "POST", "/compile", content=to_json(spec))

    def submit_convert(
        self,
        files: Model,
        *arguments: Any,
        options: Options = None,
        example_inputs: Any = None,
        dataset: Place | None = None,
    ) -> Job:
        """Files are first named by their hashes, and only those that the service then asks for are sent."""
        return self._submit(Source(files, arguments, options, example_inputs), dataset)

    def _submit(self, source: Source, dataset: Place | None) -> Job:
        with source.opened(dataset, self._tell) as (uploads, options):
            texts = [("options", (None, to_json(options)))]
            return uploads.send(partial(self._transport.record, Job, "POST", "/convert"), texts, self._tell)

    def wait(self, job: Job | str, *, timeout: float | None = None, label: str = "") -> Job:
        """The job once it has succeeded, or its error raised. `label` names it in the progress.

        Giving up does not cancel it, as others may share it.
        """
        job, deadline = self.job(job) if isinstance(job, str) else job, deadline_of(timeout)
        while job.is_under_way:
            cause = f": {job.blocked['message']}" if job.blocked else ""
            subject = f"{label} (job {job.id})" if label else f"job {job.id}"
            self._tell(Progress("queued" if job.status == "queued" else "running", subject + cause))
            pause = QUEUED_POLL_SECONDS if job.status == "queued" else POLL_SECONDS
            job = self.job(job, min(left_until(deadline), pause))
            if job.is_under_way and not left_until(deadline):
                problem = f"job {job.id} is still {job.status}{cause}; send the request again to go on waiting"
                raise NotFinished("not_finished", problem, {"job": job.id})
        if job.status != "succeeded":
            try:
                # Only this route's status tells whose fault it was.
                self._transport.request("GET", route("jobs", job, "bundle"))
            except OpforgeError as error:
                error.details["job"] = job.id
                raise
        return job

    def artifact_of(self, built: Built) -> Artifact:
        if not isinstance(built, Job):
            return self.artifact(built) if isinstance(built, str) else built
        if artifact := self.wait(built).artifact:
            return artifact
        raise InputError("not_found", f"the artifact of job {built.id} was deleted or evicted; send the request again")

    @contextmanager
    def open(self, built: Built) -> Iterator[IO[bytes]]:
        """The bundle's zip in a temporary file, once it matches its hash."""
        with tempfile.TemporaryFile() as file:
            self._fetch(built, file)
            yield file

    def download(self, built: Built, path: Place) -> Path:
        """Save the bundle's zip. The file appears only once it matches its hash."""
        with replacing(Path(path)) as file:
            self._fetch(built, file)
        return Path(path)

    def download_wheel(self, built: Built, folder: Place = ".", *, version: str | None = None) -> Path:
        """Save a library's wheel in the folder, under the name that pip needs. It appears only once it is whole."""
        artifact, query = self.artifact_of(built), "" if version is None else f"?{urlencode({'version': version})}"
        with temporary(Path(folder)) as draft:
            with draft.open("wb") as file:
                headers = self._transport.download(route("artifacts", artifact, "wheel") + query, file, artifact.name)
            if not (name := WHEEL_NAME.search(headers.get("content-disposition", ""))):
                raise ServiceError("bad_reply", "the reply names no wheel; check any proxy before the service")
            return draft.replace(Path(folder, name[1]))

    def unpack(self, built: Built, folder: Place, *, force: bool = False) -> Path:
        """It replaces an earlier bundle there. Other files stay, and one that is in the way needs `force`."""
        with self.open(built) as bundle, drafted(bundle, Path(folder)) as draft:
            draft.check(force)
            draft.install()
        return Path(folder)

    def load(self, built: Built, *, threads: int = 0) -> "Bundle":
        """A callable from NumPy arrays to a list of them. 0 threads means one for each core."""
        with self.open(built) as bundle:
            return opforge.load(bundle, threads)

    def _fetch(self, built: Built, file: IO[bytes]) -> None:
        artifact = self.artifact_of(built)
        path = route("artifacts", artifact, "bundle")
        self._transport.download(path, file, f"{artifact.name}.zip", (artifact.sha256, artifact.size))
        file.seek(0)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def deadline_of(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def left_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
