"""The steps of a pipeline, as a plugin sees them.

A step is a function of one image's values. Its positional parameters are the keys that it reads, and its keyword-only
ones are its settings in the config, checked by their annotations. A key that is `image` or `key_frames`, or ends in
`_image`, holds RGB pixels: uint8, height by width by 3.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from pydantic import PlainValidator

from opforge.manifest import Port

if TYPE_CHECKING:
    import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])
Kind = Literal["model", "connector", "output"]
Crops = Literal["each", "makes", "gathers", "batches", "selects", "joins"]


class Context(Protocol):
    """The `context` of a setting's pydantic validator."""

    def find(self, path: str) -> Path | None:
        """The upload that a path in the config means."""

    def require(self, path: str) -> Path: ...

    def notice(self, text: str) -> None: ...


def from_upload(read: Callable[[Path], Any]) -> PlainValidator:
    """Marks a setting that names an upload, in `Annotated`. The step gets what `read` made of it when it was loaded.

    A `ValueError` refuses the pipeline.
    """
    return PlainValidator(lambda path, info: read(info.context.require(path)))


@dataclass
class Sample:
    """One image on its way to a model. A `PreProcess` entry replaces `image`, and may leave `facts` for later ones."""

    image: "np.ndarray"
    original: "np.ndarray"
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Drawing:
    """What an output may return in place of a picture. `files` are by their endings, such as ".xlsx"."""

    picture: "np.ndarray | None"
    files: Mapping[str, bytes] = field(default_factory=dict)


class Model(Protocol):
    """The first argument of a model step. Calling it does the three parts in turn."""

    @property
    def inputs(self) -> Sequence[Port]: ...

    @property
    def metadata(self) -> Mapping[str, str]:
        """What an ONNX file says of itself."""

    def __call__(self, image: "np.ndarray", **facts: Any) -> dict[str, Any]: ...

    def preprocess(self, image: "np.ndarray", **facts: Any) -> Sample: ...

    def infer(self, *arrays: "np.ndarray") -> "list[np.ndarray]":
        """One array for each input. A batch axis is added where it is missing, and the outputs have theirs."""

    def postprocess(self, outputs: "list[np.ndarray]", sample: Sample) -> dict[str, Any]: ...


@dataclass(frozen=True, eq=False)
class PipelineStep:
    """A model step or a connector returns a mapping with the keys in `writes`. An output returns a picture.

    Behind a step that `makes` crops, by writing a list of them, a step is called for `each` crop, and its values are
    gathered into lists. One that `gathers` is called once with those lists. One that `batches` is too, and returns a
    list of mappings, one for each crop. One that `selects` is too, and returns shorter lists under the names that it
    read them by. One that `joins` is called once with the lists of several sets of crops.

    One that `remembers` first gets a dict, which is empty at the start of each file and is kept from frame to frame.
    `needs` are the modules that it imports when it is called.
    """

    name: str
    kind: Kind
    function: Callable[..., Any]
    writes: tuple[str, ...] = ()
    crops: Crops = "each"
    remembers: bool = False
    needs: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Transform:
    """An entry of a model step's `PreProcess` or `PostProcess`. One for a named `step` hides a general one there.

    The first is called with a `Sample`, and returns the new image. The second is called with the model's outputs and
    the `Sample`. It returns a mapping with the keys in `writes` or, if it has none, outputs for the next entry.
    """

    name: str
    part: Literal["PreProcess", "PostProcess"]
    function: Callable[..., Any]
    writes: tuple[str, ...] = ()
    step: str = ""
    needs: tuple[str, ...] = ()


@dataclass
class StepRegistry(ABC):
    """The part of a `Registry` that pipelines use."""

    steps: dict[str, PipelineStep] = field(default_factory=dict, kw_only=True)
    # By name and step.
    transforms: dict[tuple[str, str], Transform] = field(default_factory=dict, kw_only=True)

    @abstractmethod
    def add(self, *entries: Any) -> None: ...

    def step(
        self,
        name: str,
        *,
        kind: Kind,
        writes: Iterable[str] = (),
        crops: Crops = "each",
        remembers: bool = False,
        needs: Iterable[str] = (),
    ) -> Callable[[Function], Function]:
        """Register the decorated function as a step. Its docstring is the step's summary."""
        return self._adding(lambda own: PipelineStep(name, kind, own, tuple(writes), crops, remembers, tuple(needs)))

    def preprocess(self, name: str, *, step: str = "", needs: Iterable[str] = ()) -> Callable[[Function], Function]:
        return self._adding(lambda function: Transform(name, "PreProcess", function, (), step, tuple(needs)))

    def postprocess(
        self, name: str, *, writes: Iterable[str] = (), step: str = "", needs: Iterable[str] = ()
    ) -> Callable[[Function], Function]:
        return self._adding(
            lambda function: Transform(name, "PostProcess", function, tuple(writes), step, tuple(needs))
        )

    def transforms_for(self, step: str, part: str) -> Mapping[str, Transform]:
        general_first = sorted(self.transforms.values(), key=lambda each: each.step)
        return {each.name: each for each in general_first if each.part == part and each.step in ("", step)}

    def _adding(self, entry_for: Callable[[Callable[..., Any]], object]) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.add(entry_for(function))
            return function

        return register


def is_image(key: str) -> bool:
    return key in ("image", "key_frames") or key.endswith("_image")
