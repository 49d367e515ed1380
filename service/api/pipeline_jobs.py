"""A form becomes the job that checks a pipeline, or one that runs it. The files are opened only by a worker."""

import io
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, BinaryIO, Self

from pydantic import BaseModel, Field, RootModel, model_validator
from sqlalchemy import Row
from starlette.datastructures import FormData, UploadFile

from opforge.errors import invalid
from ops.plugins import plugins_for_pipelines
from service.api.bodies import by_name, file_name, no_files
from service.api.context import Caller
from service.api.errors import HttpError
from service.api.outcomes import Outcome
from service.api.submissions import contents_of, enqueue, store_files
from service.store import artifacts, jobs, pipelines

MAX_CONFIG_BYTES, MAX_PATH_CHARACTERS, MAX_PIPELINES = 2**20, 500, 10_000

Uploads = Sequence[tuple[str, BinaryIO | str]]


class GivenValues(BaseModel, extra="allow"):
    """The value of each `input.KEY` that a config reads, under KEY."""

    fn: str | None = Field(None, description="They are for the images whose names end so. By default, for all.")
    frame_id: int | None = Field(None, ge=0, strict=True, description="And for this frame or page. By default, all.")

    @model_validator(mode="after")
    def _has_finite_numbers(self) -> Self:
        """A step would make some pixel's place of any other."""
        for key, value in (self.model_extra or {}).items():
            try:
                json.dumps(value, allow_nan=False)
            except ValueError:
                raise ValueError(f'"{key[:100]}" holds NaN or an infinity; give finite numbers') from None
        return self


class RunInputs(RootModel[list[GivenValues]]):
    @model_validator(mode="before")
    @classmethod
    def _one_for_all_images(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value


def _path(name: str) -> str:
    """With its folders, by which a config tells two models' files apart."""
    *folders, last = name.replace("\\", "/").split("/")
    path = "/".join(map(file_name, [*(each for each in folders if each not in ("", ".", "..")), last]))
    if len(path) > MAX_PATH_CHARACTERS:
        raise invalid("bad_request", "files", f"a name has over {MAX_PATH_CHARACTERS} characters; send fewer folders")
    return path


def _config(form: FormData) -> tuple[str, BinaryIO]:
    """Its name, and its bytes. It may be a file or a field."""
    if len(form.getlist("config")) != 1:
        raise invalid("bad_request", "config", "send one YAML file, as in curl -F config=@PP-OCRv3.yml")
    part = form["config"]
    name, file = (part.filename, part.file) if isinstance(part, UploadFile) else ("", io.BytesIO(part.encode()))
    if file.seek(0, io.SEEK_END) > MAX_CONFIG_BYTES:
        problem = f"the config is over {MAX_CONFIG_BYTES} bytes; send long lists of labels as files"
        raise HttpError(413, "too_large", problem, limit=MAX_CONFIG_BYTES)
    stem = PurePosixPath((name or "").replace("\\", "/")).stem
    return "".join(filter(str.isprintable, stem))[:100] or "pipeline", file


def submit_check(caller: Caller, form: FormData, uploads: Uploads) -> Row[Any] | Outcome:
    """The pipeline itself, if an equal one is stored."""
    name, config = _config(form)
    files = by_name(uploads, _path) | {pipelines.CONFIG: config}
    contents = contents_of(files)
    key = artifacts.request_key(caller.project, jobs.CHECK, {}, contents)
    with caller.service.engine.connect() as connection:
        if pipeline := pipelines.find(connection, caller.project, key):
            return pipeline
        caller.require("build", "this pipeline is not stored, and storing it")
        if pipelines.count(connection, caller.project) >= MAX_PIPELINES:
            raise HttpError(409, "too_many_pipelines", f"there are {MAX_PIPELINES} pipelines; delete some first")
    store_files(caller, files, contents)
    return enqueue(caller, jobs.CHECK, key, {"name": name}, contents, plugins_for_pipelines())


def submit_run(caller: Caller, pipeline: Row[Any], uploads: Uploads, inputs: RunInputs) -> Outcome:
    if not uploads:
        raise no_files()
    # An admin of the service may run another project's.
    caller = replace(caller, project=pipeline.project)
    # By number, as two images may have one name.
    files = {str(number): file for number, (_, file) in enumerate(uploads)}
    names = [name[-MAX_PATH_CHARACTERS:] for name, _ in uploads]
    request = {"pipeline": pipeline.id, "target": caller.service.host_target, "files": names}
    request["inputs"] = [values for each in inputs.root if (values := each.model_dump(exclude_unset=True))]
    contents = contents_of(files)
    store_files(caller, files, contents, dict(zip(files, names, strict=True)))
    key = artifacts.request_key(caller.project, jobs.RUN, request, contents)
    return enqueue(caller, jobs.RUN, key, request, contents, json.loads(pipeline.description)["plugins"])
