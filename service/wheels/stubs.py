"""The type stubs of a wheel's `Bundle`. Tensors' names come from users' files, so most are only ever in strings."""

import keyword
import re
from collections.abc import Sequence

from opforge.loader import named_shape
from opforge.manifest import Manifest, Port

# Python changes other letters as it reads them, and a name with two underscores before it.
PARAMETER = re.compile(r"(?!__|(self|out)$)[A-Za-z_]\w*", re.ASCII)

STUBS = """\
from collections.abc import Sequence
from os import PathLike
from typing import Any, Protocol, TypedDict, overload

from numpy.typing import ArrayLike, NDArray

class _DLPackTensor(Protocol):
    def __dlpack__(self) -> Any: ...

_Tensor = ArrayLike | _DLPackTensor
_Inputs = TypedDict("_Inputs", {{{keys}}})

class Bundle:
    manifest: dict[str, Any]
    def __init__(self, threads: int = 0, *, weights: str | PathLike[str] | None = None) -> None: ...
    @overload
    def __call__(self, inputs: _Inputs, /, *, out: Sequence[_DLPackTensor] | None = None) -> list[NDArray[Any]]:
        {summary}
    @overload
    def __call__({parameters}, *, out: Sequence[_DLPackTensor] | None = None) -> list[NDArray[Any]]:
        {summary}
    def set_seed(self, seed: int) -> None: ...
    def reset(self) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Bundle: ...
    def __exit__(self, *_: object) -> None: ...
"""


def stubs_of(manifest: Manifest) -> str:
    names = [port.name for port in manifest.inputs]
    keys = ", ".join(f"{name!a}: _Tensor" for name in names)
    return STUBS.format(keys=keys, parameters=_parameters(names), summary=ascii(summary_of(manifest)))


def summary_of(manifest: Manifest) -> str:
    def described(port: Port) -> str:
        return f"{port.name}: {port.dtype}[{', '.join(map(str, named_shape(dict(port))))}]"

    inputs, outputs = ("; ".join(map(described, side)) or "nothing" for side in (manifest.inputs, manifest.outputs))
    return f"Takes {inputs}.\n\nGives {outputs}."


def _parameters(names: Sequence[str]) -> str:
    """A name that cannot be a keyword gets a likeness. That input and those before it are then positional."""
    spelled, positional = ["self"], 1
    for name in names:
        if not PARAMETER.fullmatch(name) or keyword.iskeyword(name) or name in spelled:
            name = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
            name = name if name[:1].isalpha() else f"input_{name}"
            while keyword.iskeyword(name) or name in (*names, *spelled):
                name += "_"
            positional = len(spelled) + 1
        spelled.append(name)
    typed = ["self", *(f"{name}: _Tensor" for name in spelled[1:])]
    return ", ".join([*typed[:positional], "/", *typed[positional:]])
