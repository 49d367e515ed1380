"""A model's files as they are sent: the same bytes from any machine, so that they have the same hashes."""

import hashlib
import io
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from opforge.client.folders import RECORD
from opforge.client.progress import Listener, Progress
from opforge.client.transport import timeout_for
from opforge.errors import InputError

# Git and editors change these files' line ends.
TEXT_ENDINGS = (".prototxt", ".prototxt.txt", ".pbtxt", ".py", ".json")
# What exporters add to the name of an ONNX file for its external weights.
ONNX_DATA_ENDINGS = (".data", "_data")
MAX_FOLDER_FILES = 10_000
DATASET = "dataset.npz"

Reply = TypeVar("Reply")
Place = str | os.PathLike[str]
# Files and folders, which a mapping sends under other names.
Files = Place | Iterable[Place] | Mapping[str, Place]


@dataclass(frozen=True)
class Upload:
    path: Path
    file: IO[bytes]
    sha256: str
    size: int


class Uploads:
    """Open and hashed, by the names that they are sent under. A folder is sent as a zip."""

    def __init__(self, files: Files, dataset: Place | None = None) -> None:
        self.by_name: dict[str, Upload] = {}
        with ExitStack() as stack:
            for name, path in _with_dataset(_named(files), dataset).items():
                file: Any = stack.enter_context(_zipped(path) if path.is_dir() else _opened(path))
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
                self.by_name[name] = Upload(path, file, sha256, file.seek(0, io.SEEK_END))
            self._opened = stack.pop_all()

    def parts(self, names: Iterable[str], tell: Listener) -> list[tuple[str, Any]]:
        return [("files", (name, _Watched(name, self.by_name[name], tell))) for name in sorted(names)]

    def send(self, post: Callable[..., Reply], fields: list[Any], tell: Listener) -> Reply:
        """Name the files by their hashes, and then send only those that the service asks for."""
        sent, timeout = set[str](), timeout_for(sum(each.size for each in self.by_name.values()))
        while True:
            stored = {name: each.sha256 for name, each in self.by_name.items() if name not in sent}
            try:
                parts = [*fields, ("stored", (None, json.dumps(stored))), *self.parts(sent, tell)]
                return post(files=parts, timeout=timeout)
            except InputError as error:
                if error.code != "files_needed" or not stored:
                    raise
                sent |= stored.keys() & error.details["files"] or stored.keys()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()


class _Watched:
    def __init__(self, name: str, upload: Upload, tell: Listener) -> None:
        self._name, self._upload, self._tell = name, upload, tell
        self.seek, self.tell = upload.file.seek, upload.file.tell

    def read(self, size: int) -> bytes:
        data = self._upload.file.read(size)
        self._tell(Progress("uploading", self._name, self.tell(), self._upload.size))
        return data


def _named(files: Files) -> dict[str, Path]:
    if isinstance(files, Mapping):
        pairs = [(name, Path(place)) for name, place in files.items()]
    else:
        paths = map(Path, [files] if isinstance(files, str | os.PathLike) else files)
        pairs = [(f"{path.absolute().name}.zip" if path.is_dir() else path.name, path) for path in paths]
    for _, path in list(pairs):
        beside = [Path(f"{path}{ending}") for ending in ONNX_DATA_ENDINGS if path.suffix.lower() == ".onnx"]
        pairs += [(each.name, each) for each in beside if each.is_file()]
    named: dict[str, Path] = {}
    for name, path in pairs:
        if not (path.is_file() or path.is_dir()):
            raise InputError("missing_file", f'there is no file or folder "{path}"')
        if not named.setdefault(name, path).samefile(path):
            raise InputError("bad_request", f'"{named[name]}" and "{path}" have one name; give their folder instead')
    if not named:
        raise InputError("missing_file", "no file is given; name the model's files, or its folder")
    return named


def _with_dataset(named: dict[str, Path], dataset: Place | None) -> dict[str, Path]:
    """The service knows it by its name."""
    if dataset is None:
        return named
    if (path := Path(dataset)).is_dir():
        raise InputError("bad_request", f'the data set "{path}" is a folder; make a .npz of it with `opforge dataset`')
    others = [(name, each) for name, each in named.items() if each.resolve() != path.resolve()]
    for _, other in (pair for pair in others if pair[0] == DATASET):
        raise InputError("bad_request", f'"{other}" and "{path}" are both data sets; give one')
    return dict(others) | _named({DATASET: path})


def _opened(path: Path) -> IO[bytes]:
    if not path.name.lower().endswith(TEXT_ENDINGS):
        return path.open("rb")
    data = path.read_bytes()
    # Binary data under a text file's name must arrive as it is.
    is_text = b"\0" not in data and data.decode(errors="ignore").encode() == data
    return io.BytesIO(data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n") if is_text else data)


def _zipped(folder: Path) -> IO[bytes]:
    """With no dates and no compression, which differ between machines."""
    members = sorted((path.relative_to(folder).as_posix(), path) for path in files_in(folder))
    if not members:
        raise InputError("missing_file", f'the folder "{folder}" holds no files')
    file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    with zipfile.ZipFile(file, "w") as archive:
        for name, path in members:
            entry = zipfile.ZipInfo(name)
            entry.create_system = 3
            with _opened(path) as source:
                # Not `force_zip64`, whose bytes differ between versions of Python.
                entry.file_size = source.seek(0, io.SEEK_END)
                source.seek(0)
                with archive.open(entry, "w") as member:
                    shutil.copyfileobj(source, member)
    file.seek(0)
    return file


def files_in(folder: Path) -> Iterator[Path]:
    """Without hidden files, and the bundles that were unpacked in it."""
    pending, count = [folder], 0
    while pending:
        for path in pending.pop().iterdir():
            if path.name.startswith(".") or path.name == "__pycache__":
                continue
            if (count := count + 1) > MAX_FOLDER_FILES:
                problem = f'the folder "{folder}" holds over {MAX_FOLDER_FILES} files; name only those of the model'
                raise InputError("too_large", problem)
            if path.is_file():
                yield path
            elif path.is_dir() and not (path / RECORD).exists():
                pending.append(path)
