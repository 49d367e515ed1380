"""A config and its files, loaded, and run on one image at a time."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from opforge.errors import InputError, OpforgeError, invalid, nearest
from opforge.steps import Drawing, is_image
from ops.pipeline_steps import reads_of, settings_of
from ops.plugins import plugins_for_pipelines
from workers.build import Builder
from workers.cores import available_cores
from workers.pipelines.config import read_config
from workers.pipelines.graph import VIDEO, Node, given_keys, key_of, ordered_nodes
from workers.pipelines.images import Frame
from workers.pipelines.messages import Description, StepUse
from workers.pipelines.models import ModelSettings, StepModel
from workers.pipelines.paths import Paths
from workers.pipelines.settings import bound, checked, within

# Settings that change no result, in PaddleCV or here, where a step does not take them itself. A model runs on one image
# at a time, and only its PreProcess decides that image's shape.
HARMLESS_SETTINGS = {
    "model": ("batch_size", "delete_pass", "image_shape"),
    "connector": ("batch_size",),
    "output": ("batch_size", "font_path"),
}

log = logging.getLogger(__name__)


class Pipeline:
    def __init__(
        self,
        config: Path,
        uploads: Mapping[str, Path],
        builder: Builder,
        fetch: Callable[[str], Path | None],
        scratch: Path,
    ) -> None:
        """`fetch` gives the zip of a step's bundle, if the cache has it."""
        read, self._paths, self._registry = read_config(config), Paths(uploads), builder.registry
        self._nodes = ordered_nodes(read.MODEL, self._registry)
        self._output = self._nodes[-1] if self._nodes[-1].step.kind == "output" else None
        self._draws = read.ENV.save_img
        self._models: dict[str, StepModel] = {}
        self._memories = {node.name: dict[str, Any]() for node in self._nodes if node.step.remembers}
        self._given = given_keys(self._nodes)
        for key in self._given:
            self._paths.notice(f'no step writes "{key}", so each run must give "{key_of(key)}" in its inputs')
        # It is then run once for each file.
        self.takes_whole_videos = any(VIDEO in node.inputs for node in self._nodes)
        self._functions = {node.name: self._bind(node) for node in self._nodes}
        self._shown = self._shown_keys()
        threads = max(min(read.ENV.cpu_threads, available_cores()), 1)
        cv2.setNumThreads(threads)
        # Last, as it takes seconds.
        for node in (node for node in self._nodes if node.name in self._models):
            with within(node.name):
                self._models[node.name].convert(
                    builder, self._on_an_image(node), partial(fetch, node.name), threads, scratch
                )

    def _on_an_image(self, node: Node) -> Callable[[np.ndarray], Any]:
        """The step, or its model alone if the step needs more than an image."""
        function = self._functions[node.name]
        if len(node.inputs) != 1 or not is_image(key_of(node.inputs[0])):
            return self._models[node.name]
        return function if node.step.crops in ("each", "makes") else lambda image: function([image])

    def _bind(self, node: Node) -> Callable[..., Any]:
        own = [each.name for each in settings_of(node.step.function)]
        known = [*own, *(ModelSettings.model_fields if node.step.kind == "model" else ())]
        with within(node.name):
            _check_known(node, known)
            if node.step.kind == "model":
                settings = checked(ModelSettings, node.settings)
                self._models[node.name] = StepModel(node, settings, self._paths, self._registry)
            function = bound(node.step.function, {k: v for k, v in node.settings.items() if k in own}, self._paths)
        return partial(function, *(each[node.name] for each in (self._models, self._memories) if node.name in each))

    def _shown_keys(self) -> dict[str, str]:
        """The full key of each that a record has. Of two with one name, the later keeps its step's name too."""
        written = [f"{node.name}.{key}" for node in self._nodes for key in node.step.writes]
        shown: dict[str, str] = {}
        for full in dict.fromkeys(["input.fn", *(self._output.inputs if self._output else written)]):
            if not is_image(key_of(full)) and full != VIDEO:
                shown[full if key_of(full) in shown else key_of(full)] = full
        return shown

    def describe(self) -> Description:
        steps = [
            StepUse(name=n.name, type=n.step.name, kind=n.step.kind, inputs=n.inputs, writes=list(n.step.writes))
            for n in self._nodes
        ]
        models = {name: model.recipe for name, model in self._models.items()}
        used = {node.step for node in self._nodes}.union(*(model.uses for model in self._models.values()))
        plugins = plugins_for_pipelines(used.__contains__)
        return Description(
            steps=steps, keys=list(self._shown), notices=self._paths.notices, plugins=plugins, models=models
        )

    def check_given(self, keys: Iterable[str]) -> None:
        wanted = list(map(key_of, self._given))
        for key in (key for key in keys if key not in wanted):
            problem = f'the pipeline does not read "input.{key[:100]}"; give {", ".join(wanted) or "only images"}'
            raise invalid("unknown_key", "inputs", problem, key=key[:100])

    def forget(self) -> None:
        """At the start of a file."""
        for memory in self._memories.values():
            memory.clear()

    def run(self, frame: Frame, given: Mapping[str, Any]) -> tuple[dict[str, Any], Drawing]:
        """The record, and the picture."""
        for key in (key_of(full) for full in self._given if key_of(full) not in given):
            problem = f'the pipeline reads "input.{key}"; give "{key}" for this image in the inputs of the run'
            raise InputError("missing_key", problem, {"key": key})
        values = {full: given[key_of(full)] for full in self._given}
        values |= {"input.fn": frame.name, "input.image": frame.content, VIDEO: frame.video}
        for model in self._models.values():
            model.engine.used.clear()
        for node in (node for node in self._nodes if node is not self._output):
            with _blaming(node):
                written = _call(node, self._functions[node.name], [values[key] for key in node.inputs], 0)
            values |= {f"{node.name}.{key}": value for key, value in written.items()}
        used = {step: model.engine.used for step, model in self._models.items() if model.engine.used}
        engines = {step: min(names) if len(names) == 1 else "mixed" for step, names in used.items()}
        return {key: values[full] for key, full in self._shown.items()} | {"engines": engines}, self._draw(values)

    def _draw(self, values: Mapping[str, Any]) -> Drawing:
        if not (self._output and self._draws):
            return Drawing(None)
        given = {key_of(full): values[full] for full in ("input.image", *reversed(self._output.inputs))}
        drawn = {key: given[key] for key in reads_of(self._output.step) if key in given}
        try:
            with _blaming(self._output):
                drawing = self._functions[self._output.name](**drawn)
                return drawing if isinstance(drawing, Drawing) else Drawing(drawing)
        except OpforgeError as error:
            log.warning("%s has its record, but no picture: %s", values["input.fn"], error)
            return Drawing(None)


def _check_known(node: Node, known: Sequence[str]) -> None:
    harmless = HARMLESS_SETTINGS[node.step.kind]
    for name in (name[:100] for name in node.settings if name not in (*known, *harmless)):
        if guesses := nearest(name, {*known, *harmless}):
            advice = f"use {', '.join(guesses)}"
        else:
            advice = f"{node.step.name} takes {', '.join(known) or 'none'}, so remove it"
            advice += ", or indent it under its PreProcess or PostProcess entry" * (node.step.kind == "model")
        raise invalid("bad_config", name, f"there is no such setting; {advice}")


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    with within(node.name):
        try:
            yield
        except (OpforgeError, MemoryError, OSError):
            raise
        except Exception as error:
            log.exception("the step %s failed", node.name)
            problem = f"{node.step.name} failed with {type(error).__name__} ({str(error).strip()[-200:]})"
            raise InputError("step_failed", f"{problem}; check that its Inputs are what it reads") from None


def _call(node: Node, function: Callable[..., Any], inputs: Sequence[Any], depth: int) -> dict[str, Any]:
    """Call a step for each crop, and gather what it writes into lists. A value of a whole serves each of its crops."""
    are_lists = [own > depth for own in node.depths]
    if depth < node.depth:
        count = len(inputs[are_lists.index(True)])
        pairs = list(zip(inputs, are_lists, strict=True))
        crops = ([each[n] if is_list else each for each, is_list in pairs] for n in range(count))
        results = [_call(node, function, crop, depth + 1) for crop in crops]
    elif node.step.crops == "batches" and any(are_lists):
        results = function(*inputs)
    else:
        result = function(*([each] for each in inputs))[0] if node.step.crops == "batches" else function(*inputs)
        return {key: result[key] for key in node.step.writes}
    return {key: [each[key] for each in results] for key in node.step.writes}
