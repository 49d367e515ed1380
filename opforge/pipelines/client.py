"""The methods of `opforge.Client` for pipelines."""

import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from opforge.client.progress import Listener
from opforge.client.records import Job, Record
from opforge.client.resources import route
from opforge.client.transport import Transport
from opforge.client.uploads import Place, Uploads
from opforge.pipelines.files import Named, as_pairs, files_for

# Most runs end within this, and so take one request.
FIRST_WAIT_SECONDS = 2


class Pipeline(Record):
    id: str
    name: str
    created_at: str
    steps: list[dict[str, Any]]
    # Of each record.
    keys: list[str]
    notices: list[str]


def _route(pipeline: Pipeline | str, *rest: str) -> str:
    return route("pipelines", pipeline if isinstance(pipeline, str) else pipeline.id, *rest)


class Pipelines:
    _transport: Transport
    _tell: Listener
    wait: Callable[..., Job]
    open: Callable[..., Any]

    def create_pipeline(self, config: Place, files: Named = (), *, timeout: float | None = None) -> Pipeline:
        """Store a PaddleCV config, or find the equal one that is stored.

        What it names is looked for in the folders among `files`, and then beside it. A file may be given a name,
        in a mapping or in a pair with its path.
        """
        config = Path(config)
        found, text = files_for(config, as_pairs(files)), [("config", (config.name, config.read_bytes()))]
        post = partial(self._transport.json, "POST", "/pipelines", params={"wait": 0})
        with Uploads(found) if found else nullcontext() as uploads:
            reply = uploads.send(post, text, self._tell) if uploads else post(files=text)
        if "status" not in reply:
            return Pipeline.model_validate(reply)
        return self.pipeline(self.wait(Job.model_validate(reply), timeout=timeout, label=config.name).id)

    def run_pipeline(
        self, pipeline: Pipeline | str, images: Named, *, inputs: Any = None, timeout: float | None = None
    ) -> Job:
        """On images, videos, zips and folders. The job's `result` has the records, and its artifact the pictures.

        `inputs` has the value of each `input.KEY` that the config reads. A list has such a dict for each `fn`.
        """
        named = {(name or str(path)) + ".zip" * path.is_dir(): path for name, path in as_pairs(images)}
        wait = {"wait": FIRST_WAIT_SECONDS if timeout is None else 0}
        with Uploads(named) as uploads:
            parts = [part for name in named for part in uploads.parts([name], self._tell)]
            if inputs is not None:
                parts.append(("inputs", ("inputs.json", to_json(inputs, fallback=lambda array: array.tolist()))))
            job = self._transport.record(Job, "POST", _route(pipeline, "run"), files=parts, params=wait)
        job = self.wait(job, timeout=timeout)
        if job.result is None:
            with self.open(job) as file, zipfile.ZipFile(file) as archive:
                job.result = json.loads(archive.read("result.json"))
        return job

    def pipelines(self) -> Iterator[Pipeline]:
        return map(Pipeline.model_validate, self._transport.pages("/pipelines"))

    def pipeline(self, pipeline: Pipeline | str) -> Pipeline:
        """With its `files` and `builds`."""
        return self._transport.record(Pipeline, "GET", _route(pipeline))

    def delete_pipeline(self, pipeline: Pipeline | str) -> None:
        self._transport.request("DELETE", _route(pipeline), repeatable=False)

    def steps(self) -> list[dict[str, Any]]:
        return list(self._transport.pages("/steps"))
