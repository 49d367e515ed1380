"""The model of a model step: its files, converted, between its `PreProcess` and `PostProcess`."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, field_validator

from opforge.errors import InputError, invalid
from opforge.manifest import Port
from opforge.plugin import Registry
from opforge.specs import ConvertOptions, DimRange, DimSize, ModelInput
from opforge.steps import Sample, Transform
from ops.paging import release_memory
from ops.plugins import host_target
from ops.requests import canonical_convert_options
from workers.build import Builder
from workers.pipelines.config import Entries
from workers.pipelines.engines import Engine, Fetch
from workers.pipelines.graph import Node, look_up
from workers.pipelines.messages import ModelRecipe
from workers.pipelines.paths import Paths
from workers.pipelines.ranges import Shapes, ranges_for
from workers.pipelines.settings import bound, within


class Convert(BaseModel, extra="forbid"):
    """The options of `/convert` that a step may give."""

    format: str | None = None
    inputs: list[ModelInput] = []
    outputs: list[str] = []
    dims: dict[str, DimRange | DimSize] | None = None

    @field_validator("inputs")
    @classmethod
    def _only_one_way(cls, inputs: list[ModelInput]) -> list[ModelInput]:
        if any(each.preprocess for each in inputs):
            raise ValueError("cannot have preprocess here; use the step's PreProcess")
        return inputs


class ModelSettings(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    model_path: str
    param_path: Annotated[str | None, BeforeValidator(lambda path: path or None)] = None
    extra_paths: list[str] = []
    convert: Convert = Convert()
    PreProcess: Entries = []
    PostProcess: Entries = []


class _Reached(BaseException):
    """Ends a trial of a step at its model, past any `except` of the step's own."""


class StepModel:
    """An `opforge.steps.Model`, once it is converted. Making one checks all but the model's own files."""

    engine: Engine
    recipe: ModelRecipe

    def __init__(self, node: Node, settings: ModelSettings, paths: Paths, registry: Registry) -> None:
        self._node, self._settings, self._paths, self._registry = node, settings, paths, registry
        self._files, self._is_on_trial = self._find_files(), False
        self._before, self._after = self._bind("PreProcess"), self._bind("PostProcess")
        self._check_postprocess()
        self._try_preprocess()

    def _find_files(self) -> dict[str, str]:
        files: dict[str, str] = {}
        named = {"model_path": self._settings.model_path, "param_path": self._settings.param_path}
        for field, path in (*named.items(), *(("extra_paths", each) for each in self._settings.extra_paths)):
            with within(field):
                name = self._paths.required_name(path) if path is not None else None
                if name and files.setdefault(PurePosixPath(name).name, name) != name:
                    raise InputError("ambiguous_files", f'two files of the model end as "{name}" does; rename one')
        return files

    def _bind(self, part: str) -> list[tuple[Transform, Callable[..., Any]]]:
        known, found = self._registry.transforms_for(self._node.step.name, part), []
        for entry in getattr(self._settings, part):
            with within(part):
                transform = look_up(entry.type, known, f"{part} entry")
                with within(entry.type):
                    found.append((transform, bound(transform.function, entry.settings, self._paths)))
        return found

    def _check_postprocess(self) -> None:
        """A step that no entry ends reads the model's outputs itself."""
        step, written = self._node.step, [set(transform.writes) for transform, _ in self._after]
        endings = self._registry.transforms_for(step.name, "PostProcess").values()
        fitting = [each.name for each in endings if set(each.writes) >= set(step.writes)]
        if fitting and (not written or any(written[:-1]) or not written[-1] >= set(step.writes)):
            problem = f"{step.name} writes {', '.join(step.writes)}; end this list with {' or '.join(fitting)}"
            raise invalid("bad_config", "PostProcess", f"{problem}, and have no other entry that writes keys")

    def _try_preprocess(self) -> None:
        """Some faults of a config show only on an image. The others may be this image's own."""
        with suppress(LookupError):
            try:
                self.preprocess(np.zeros((512, 512, 3), "uint8"))
            except InputError as error:
                if error.code == "bad_config":
                    raise

    def convert(self, builder: Builder, step: Callable[..., Any], fetch: Fetch, threads: int, scratch: Path) -> None:
        """`step` runs this model on an image."""
        folder, names = Path(tempfile.mkdtemp(dir=scratch)), sorted(self._files)
        (uploads := folder / "uploads").mkdir()
        for name, upload in self._files.items():
            shutil.copyfile(self._paths.uploads[upload], uploads / name)

        def options(**own: Any) -> ConvertOptions:
            asked = ConvertOptions(**dict(self._settings.convert) | own)
            return canonical_convert_options(asked, names, self._registry, host_target(self._registry))

        with within("model_path"):
            manifest = builder.convert(options(to="onnx", verify=False), uploads, names, folder)
        for leftover in (uploads, folder / "twin"):
            shutil.rmtree(leftover, ignore_errors=True)
        release_memory()
        self.engine = Engine(manifest, folder / "bundle", fetch, threads)
        shapes, dims = ranges_for(manifest.inputs, partial(self._shapes_of, step), self._settings.convert.dims or {})
        given = {each.name: each for each in self._settings.convert.inputs}
        inputs = [
            given.get(port.name, ModelInput(name=port.name)).model_copy(update={"shape": shape})
            for port, shape in zip(manifest.inputs, shapes, strict=True)
        ]
        inputs += [each for each in given.values() if each.value is not None]
        ranges = {name: each for name, each in dims.items() if any(name in shape for shape in shapes)}
        self.recipe = ModelRecipe(files=list(self._files.values()), options=options(inputs=inputs, dims=ranges))

    def _shapes_of(self, step: Callable[..., Any], image: np.ndarray) -> Shapes | None:
        self._is_on_trial = True
        try:
            with suppress(Exception):  # A run would report it.
                step(image)
        except _Reached as reached:
            return list(reached.args)
        finally:
            self._is_on_trial = False
        return None

    @property
    def uses(self) -> set[Any]:
        """Its entries of the registry."""
        kind = self._registry.formats.get(self.recipe.options.format or "")
        return {kind, *(transform for transform, _ in (*self._before, *self._after))}

    @property
    def inputs(self) -> Sequence[Port]:
        return self.engine.inputs

    @property
    def metadata(self) -> Mapping[str, str]:
        return self.engine.metadata

    def __call__(self, image: np.ndarray, **facts: Any) -> dict[str, Any]:
        sample = self.preprocess(image, **facts)
        return self.postprocess(self.infer(sample.image), sample)

    def preprocess(self, image: np.ndarray, **facts: Any) -> Sample:
        sample = Sample(image, image, facts)
        for transform, function in self._before:
            with within(f"PreProcess.{transform.name}"):
                sample.image = function(sample)
        return sample

    def infer(self, *arrays: np.ndarray) -> list[np.ndarray]:
        if self._is_on_trial:
            raise _Reached(*(array.shape for array in self.engine.fitted(arrays)))
        return self.engine.run(arrays)

    def postprocess(self, outputs: list[np.ndarray], sample: Sample) -> dict[str, Any]:
        values: Any = outputs
        for transform, function in self._after:
            with within(f"PostProcess.{transform.name}"):
                values = function(values, sample)
        if not isinstance(values, Mapping):
            raise invalid("bad_config", "PostProcess", "writes no keys; end it with an entry that does")
        return dict(values)
