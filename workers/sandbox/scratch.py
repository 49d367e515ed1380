"""What a worker and a build child hand each other: files in the build's scratch folder.

The child may have been taken over by its input, so nothing that it leaves is trusted.
"""

import json
import os
import shutil
import stat
import subprocess
from pathlib import Path
from typing import Annotated, Any, BinaryIO, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from opforge.errors import InputError, OpforgeError
from opforge.manifest import Manifest, Winner
from workers.pipelines.messages import Description
from workers.sandbox.usage import misconduct
from workers.timing import Stage

# A manifest takes some 500 bytes a node.
MAX_JSON_BYTES = 2**27

Parsed = TypeVar("Parsed")


class Failure(BaseModel):
    blames_input: bool
    # It becomes a label of a metric.
    code: str = Field(pattern=r"^[\w.-]{1,64}$")
    message: str
    details: dict[str, Any]


WINNERS = TypeAdapter(dict[str, Winner])
STAGES = TypeAdapter(dict[Stage, Annotated[float, Field(ge=0, le=10**7)]])
FAILURE, MANIFEST = TypeAdapter(Failure), TypeAdapter(Manifest)
DESCRIPTION, RECORDS = TypeAdapter(Description), TypeAdapter(list[dict[str, Any]])


class Scratch:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.uploads, self.log = folder / "uploads", folder / "log.txt"
        self.bundle, self.archive = folder / "bundle", folder / "bundle.zip"
        self._request, self._failure = folder / "request.json", folder / "failure.json"
        # It is there if the job's token may send TVM code.
        self.code_permit = folder / "code-permit"
        self._winners, self._stages = folder / "winners.json", folder / "stages.json"
        self.records, self._description = self.bundle / "result.json", folder / "description.json"

    def write_request(self, kind: str, request: str, file_names: list[str]) -> None:
        self._request.write_text(json.dumps([kind, json.loads(request), file_names]))

    def read_request(self) -> tuple[str, dict[str, Any], list[str]]:
        kind, request, file_names = json.loads(self._request.read_text())
        return kind, request, file_names

    def write_winners(self, winners: dict[str, Winner]) -> None:
        self._winners.write_bytes(WINNERS.dump_json(winners))

    def read_winners(self) -> dict[str, Winner]:
        return _read(self._winners, WINNERS) if os.path.lexists(self._winners) else {}

    def write_stages(self, seconds: dict[Stage, float]) -> None:
        self._stages.write_bytes(STAGES.dump_json(seconds))

    def read_stages(self) -> dict[str, float]:
        """Seconds in each stage that the build reached. Empty if it was killed."""
        try:
            return {str(name): seconds for name, seconds in _read(self._stages, STAGES).items()}
        except OpforgeError:
            return {}

    def write_description(self, description: Description) -> None:
        self._description.write_text(description.model_dump_json(), encoding="utf-8")

    def read_description(self) -> Description:
        return _read(self._description, DESCRIPTION)

    def read_manifest(self) -> Manifest:
        return _read(self.bundle / "manifest.json", MANIFEST)

    def read_records(self, max_bytes: int) -> str | None:
        """Of a pipeline's run, as JSON. None if they take more."""
        with _open_plain(self.records) as file:
            if len(text := file.read(max_bytes + 1)) > max_bytes:
                return None
        _parsed(text, self.records, RECORDS)
        return text.decode()

    def copy_archive(self, copy: BinaryIO) -> None:
        """A child that lives on could change the zip between its hashing and its storing."""
        with _open_plain(self.archive) as file:
            shutil.copyfileobj(file, copy)

    def write_failure(self, error: OpforgeError) -> None:
        report = {"blames_input": isinstance(error, InputError), **error.as_json()}
        text = json.dumps(report, default=str, ensure_ascii=False)
        self._failure.write_text(text, encoding="utf-8", errors="replace")

    def read_failure(self) -> OpforgeError | None:
        if not os.path.lexists(self._failure):
            return None
        found = _read(self._failure, FAILURE)
        return (InputError if found.blames_input else OpforgeError)(found.code, found.message, found.details)

    def check_result(self) -> None:
        """Once the build has ended. If it left a zip, that and its manifest are then safe to read."""
        if os.path.lexists(self.archive) and not self.read_failure():
            _open_plain(self.archive).close()
            self.read_manifest()

    def replace_with_failure(self, error: OpforgeError) -> None:
        """Once the build has ended. Unlike `shutil.rmtree`, these commands take any depth and any mode."""
        subprocess.run(["chmod", "-R", "u+rwX", self.folder], check=False)
        keep_log = ["!", "(", "-type", "f", "-samefile", self.log, ")"] if self.log.is_file() else []
        subprocess.run(["find", self.folder, "-mindepth", "1", *map(str, keep_log), "-delete"], check=True)
        self.write_failure(error)


def _open_plain(path: Path) -> BinaryIO:
    """Without following a link, or waiting on a pipe."""
    try:
        if not path.parent.is_symlink() and stat.S_ISREG(path.lstat().st_mode):
            return os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        pass
    raise misconduct(f"left no plain file {path.name}")


def _read(path: Path, form: TypeAdapter[Parsed]) -> Parsed:
    with _open_plain(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > MAX_JSON_BYTES:
            raise misconduct(f"left a {path.name} of over {MAX_JSON_BYTES} bytes")
        return _parsed(file.read(size), path, form)


def _parsed(text: bytes, path: Path, form: TypeAdapter[Parsed]) -> Parsed:
    try:
        return form.validate_json(text)
    except ValidationError:
        raise misconduct(f"left a {path.name} that cannot be read") from None
