"""opforge.toml: each op and model, for each of its targets."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opforge.client.folders import FILE_NAME
from opforge.client.texts import read_text, source_keys
from opforge.errors import InputError, nearest
from opforge.specs import NATIVE_KEYS, is_library

FILE = "opforge.toml"
KEYS = ("output", "targets", "defaults", "ops", "models")
DEFAULT_OUTPUT = "build/opforge"
NAME = re.compile(r"[A-Za-z][\w-]*", re.ASCII)
EXPORTS = ("onnx", "openvino")


@dataclass(frozen=True)
class Entry:
    """One bundle. Its `variant` is a target, or the format of an export. An op has no `files`."""

    name: str
    variant: str
    request: dict[str, Any]
    files: tuple[Path, ...] = ()
    dataset: Path | None = None

    @property
    def sent(self) -> tuple[tuple[Path, ...], Path | None]:
        return self.files, self.dataset

    @property
    def key(self) -> str:
        """In the lock, and as a path in the output folder."""
        return f"{self.name}/{self.variant}"


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # Quoted, so that a character that only looks like a space shows.
        lines = [text.split("\n")[int(number) - 1][:200] for number in re.findall(r"\(at line (\d+),", str(error))]
        problem = ": ".join([f'"{path}" is not valid TOML', str(error), *map(ascii, lines)])
        raise InputError("bad_project", problem) from None


def find_project() -> Path:
    """In this folder, or the nearest above it."""
    for folder in (Path("../" * depth) for depth in range(len(Path.cwd().parts))):
        if (folder / FILE).is_file():
            return folder / FILE
    raise InputError("bad_project", f"there is no {FILE} in this folder or above it; write one, or name it with --file")


class Project:
    """Keys that are not its own go to the service as they are."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, path.with_suffix(".lock")
        top = read_toml(path)
        for key in (key for key in top if key not in KEYS):
            raise self._fault(key, f"is no key of this file; use {', '.join(nearest(key, KEYS)[:1] or KEYS)}")
        self.output = self._place(top.get("output", DEFAULT_OUTPUT), "output")
        self._targets = self._words(top.get("targets", "host"), "targets")
        self._defaults = self._table(top.get("defaults", {}), "defaults")
        self.entries: list[Entry] = []
        for section, read in (("ops", self._op), ("models", self._model)):
            for name, table in self._table(top.get(section, {}), section).items():
                self._check_name(name, field := f"{section}.{name}")
                request = {"name": name.replace("-", "_")} | self._defaults | self._table(table, field)
                self.entries += read(name, request, field)
        if not self.entries:
            raise self._fault("ops, models", "there is nothing to build; add an [ops.NAME] or a [models.NAME] table")

    def select(self, names: Sequence[str], variants: Sequence[str]) -> list[Entry]:
        chosen = self.entries
        for part, asked in (("name", names), ("variant", variants)):
            known = list(dict.fromkeys(getattr(entry, part) for entry in chosen))
            for word in (word for word in asked if word not in known):
                raise InputError("bad_request", f'"{self.path}" builds no "{word}" here; use one of {", ".join(known)}')
            chosen = [entry for entry in chosen if not asked or getattr(entry, part) in asked]
        return chosen

    def _op(self, name: str, request: dict[str, Any], field: str) -> Iterator[Entry]:
        if len(request.keys() & {"op", "file", "source"}) != 1:
            raise self._fault(field, 'give one of "op", a name; "file", a Python file; or "source", its text')
        if "file" in request:
            request |= source_keys(read_text(self._existing(request.pop("file"), f"{field}.file")))
        if isinstance(request.get("inputs"), list):
            # TOML has no null.
            request["inputs"] = [None if each == {} else each for each in request["inputs"]]
        for target in self._take_targets(request, field):
            yield Entry(name, target, request | {"target": target})

    def _model(self, name: str, request: dict[str, Any], field: str) -> Iterator[Entry]:
        places = self._words(request.pop("files", None), f"{field}.files")
        files = tuple(self._existing(place, f"{field}.files") for place in places)
        if any(self.path.resolve().is_relative_to(file.resolve()) for file in files):
            raise self._fault(f"{field}.files", "holds this project and its lock; name only the model's files")
        dataset = self._existing(request.pop("dataset"), f"{field}.dataset") if "dataset" in request else None
        targets = self._take_targets(request, field)
        kinds = self._words(request.pop("to", "native"), f"{field}.to")
        if {"native", "tvm"} <= set(kinds):
            raise self._fault(f"{field}.to", 'the bundle of "tvm" has all that "native" has; keep one of the two')
        for kind in kinds:
            if is_library(kind):
                # A lock holds the request's hash, which an explicit default would change.
                own = request if kind == "native" else request | {"to": kind}
                yield from (Entry(name, target, own | {"target": target}, files, dataset) for target in targets)
            elif kind in EXPORTS:
                shared = {key: value for key, value in request.items() if key not in NATIVE_KEYS}
                yield Entry(name, kind, shared | {"to": kind}, files, dataset)
            else:
                raise self._fault(f"{field}.to", f'there is no "{kind}"; use native, tvm, {" or ".join(EXPORTS)}')

    def _take_targets(self, request: dict[str, Any], field: str) -> list[str]:
        given = [self._words(request.pop(key), f"{field}.{key}") for key in ("targets", "target") if key in request]
        if len(given) > 1:
            raise self._fault(field, 'has both "target" and "targets"; keep one')
        targets = given[0] if given else self._targets
        for target in (target for target in targets if not FILE_NAME.fullmatch(target) or target in EXPORTS):
            raise self._fault(field, f'"{target}" is no target; GET /targets lists them, and "to" asks for an export')
        return targets

    def _check_name(self, name: str, field: str) -> None:
        if not NAME.fullmatch(name):
            raise self._fault(field, "a name is a letter, and then letters, digits, _ or -")
        # Some file systems ignore case.
        if any(entry.name.lower() == name.lower() for entry in self.entries):
            raise self._fault(field, "another op or model has this name, and so its folder; rename one")

    def _table(self, value: Any, field: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            is_named = "." in field or field in ("ops", "models")
            heading = field.partition(".")[0] + ".NAME" * is_named
            raise self._fault(field, f"must be a table, under a heading such as [{heading}]")
        return value

    def _words(self, value: Any, field: str) -> list[str]:
        words = [value] if isinstance(value, str) else value
        if not (isinstance(words, list) and words and all(isinstance(word, str) and word for word in words)):
            raise self._fault(field, "give a string, or a list of them")
        return list(dict.fromkeys(words))

    def _place(self, value: Any, field: str) -> Path:
        if not (isinstance(value, str) and value and value.isprintable()):
            raise self._fault(field, "must be a path in quotes, with / between its folders")
        return self.path.parent / value.replace("\\", "/")

    def _existing(self, value: Any, field: str) -> Path:
        if not (path := self._place(value, field)).exists():
            raise self._fault(field, f'there is no "{value}"; paths start at the folder of {self.path.name}')
        return path

    def _fault(self, field: str, problem: str) -> InputError:
        return InputError("bad_project", f"{self.path}: {field}: {problem}", {"field": field})
