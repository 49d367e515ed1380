"""A few words on a request, which tell its row in a list from others of the same name."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from service.dashboard.filters import shape

MAX_CHARACTERS, MAX_PORTS = 60, 3
FLAGS = {"profile": "profiled", "dump": "dumped", "tune": "tuned", "state": "with state", "language": "TVM code"}


def _short(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else text[: MAX_CHARACTERS - 1] + "…"


def ports_of(ports: list[Any]) -> list[str]:
    """Of a manifest's inputs or a request's."""
    shaped = [port for port in ports if port and "shape" in port]
    texts = [f"{shape(port['shape'], port.get('axes'))} {port.get('dtype', '')}".strip() for port in shaped]
    return texts[:MAX_PORTS] + [f"and {len(texts) - MAX_PORTS} more"] * (len(texts) > MAX_PORTS)


def _settings(request: Mapping[str, Any]) -> Iterator[str]:
    inputs = [each for each in request.get("inputs", ()) if each]
    yield from filter(None, [request.get("format"), request.get("precision")])
    yield from (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in request.get("attrs", {}).items())
    yield from (f"{name} up to {each['max']}" for name, each in request.get("dims", {}).items() if type(each) is dict)
    if isinstance(ends := request.get("outputs"), list) and ends:
        yield f"to {', '.join(ends)}"
    facts = {
        "preprocessed": any("preprocess" in each for each in inputs),
        "with constants": any("value" in each for each in inputs),
        f"opset {request.get('opset')}": "opset" in request and request.get("to") != "check",
        "TVM module": request.get("to") == "tvm",
        "reference kernels": request.get("kernels") == "reference",
        "verification off": request.get("verify") is False,
    }
    yield from (words for words, holds in facts.items() if holds)
    yield from (words for key, words in FLAGS.items() if request.get(key))


def traits_of(request: Mapping[str, Any]) -> list[str]:
    """A manifest's request comes from the sandbox unchecked, and an odd one must not cost a list its other rows."""
    with suppress(AttributeError, KeyError, TypeError):
        return list(map(_short, _settings(request)))
    return []
