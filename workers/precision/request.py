"""What a request's `precision`, `accuracy` and data set add to its build."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from opforge.errors import InputError, invalid
from opforge.manifest import Accuracy, LayerAccuracy
from opforge.plugin import Registry
from opforge.specs import ConvertOptions
from workers.artifacts import Artifact
from workers.converters.common.uploads import Uploads
from workers.exporters.onnx_file import with_output_types
from workers.graph.model import Model
from workers.graph.refusals import bad_file, listed
from workers.precision.evaluation import Evaluation, Measurement
from workers.precision.layers import Layer, find_layers
from workers.precision.preparation import prepared
from workers.precision.schemes import SCHEMES
from workers.precision.search import Choice, choose, require_goal
from workers.verification.datasets import Dataset
from workers.verification.state import initial_state
from workers.verification.uploaded import Sample
from workers.verification.verdict import NotRun

LAYER_SAMPLES = 8

log = logging.getLogger(__name__)


def require_dataset(options: ConvertOptions, uploads: Uploads) -> None:
    """For uploads that have none, once the sample is taken. One under another name must not go unused."""
    for name in uploads.ending(".npz") if options.precision or options.accuracy else ():
        raise bad_file(
            name, "would not be used; name it dataset.npz if it is the data set, or leave it out", "bad_dataset"
        )
    if options.accuracy:
        raise invalid("missing_file", "options.accuracy", "a goal is judged on a data set; send a dataset.npz too")


def _require_classes(model: Model) -> None:
    shape = with_output_types(model).tensors[model.outputs[0]].shape
    if shape is not None and shape[-1:] in ((), (1,)):
        problem = f'the first output, "{model.outputs[0]}", has no classes along its last axis; set min_cosine'
        raise invalid("bad_request", "options.accuracy.max_top1_drop", problem)


def _with_state(dataset: Dataset, model: Model, options: ConvertOptions) -> Dataset:
    """Unless it has arrays for the state, each sample is a first run."""
    if len(dataset.inputs) != len(model.given_inputs):
        return dataset
    state = initial_state(model, [each.shape[1:] for each in dataset.inputs])
    if options.precision == "int8" and any(each.size for each in state):
        name, names = f"input_{len(dataset.inputs)}", listed([pair.input for pair in model.state])
        raise dataset.refusal(
            name, f"has no values of the state to calibrate on; from {name} on, save those of {names}"
        )
    return replace(dataset, inputs=[*dataset.inputs, *(np.broadcast_to(x, (len(dataset), *x.shape)) for x in state)])


class PrecisionRequest:
    """`model` is the source, with the artifact's ports."""

    def __init__(
        self, options: ConvertOptions, model: Model, dataset: Dataset | None, sample: Sample | None, scratch: Path
    ) -> None:
        self.options, self.model = options, model
        if model.state:
            dataset = dataset and _with_state(dataset, model, options)
            sample = sample and replace(
                sample, inputs=[*sample.inputs, *initial_state(model, [x.shape for x in sample.inputs])]
            )
            model = replace(model, outputs=model.given_outputs, state=())
        self.dataset = dataset
        if dataset:
            dataset.require_fit(model)
        elif sample and not sample.misfit(model):
            dataset = Dataset(sample.file, [array[None] for array in sample.inputs])
        self.evaluation = Evaluation(model, dataset, scratch)
        self.accuracy: Accuracy | None = None
        # Those of the data set that verification takes: the first, and the one that was furthest off.
        self.samples: list[Sample] = []
        if options.accuracy and options.accuracy.max_top1_drop is not None:
            _require_classes(model)

    def lowered(self, registry: Registry) -> Model:
        """The model to build. Raises NotRun if nothing here runs the source."""
        if not self.options.precision:
            return self.model
        log.info("running the float model in %s", self.evaluation.oracle.name)
        if self.dataset:
            self._note(self.evaluation.of_graph(self.evaluation.model, None if self.dataset.outputs else 1))
        exact = prepared(self.model, registry)
        calibration_data = self.evaluation if self.dataset else None
        scheme = SCHEMES[self.options.precision](exact, find_layers(exact), calibration_data, self.options.to)
        choice = choose(scheme, self.evaluation, self.options.accuracy)
        layers = self._described(scheme.layers, exact, choice)
        floats = list(dict.fromkeys(each.name for each in layers if each.reason))
        facts = {"calibration": choice.method if choice.layers else None, "layers": layers, "float_nodes": floats}
        self.accuracy = choice.accuracy.model_copy(update=facts)
        log.info("%d of %d layers are %s", len(choice.layers), len(layers), self.options.precision)
        return choice.model

    def measure(self, artifact: Artifact) -> Accuracy | None:
        """A lowered graph has been measured already. Any other build is now, if it has a data set."""
        if self.accuracy or not self.dataset:
            return self.accuracy
        try:
            found = self._of_artifact(artifact) or self.evaluation.of_graph(self.model)
        except NotRun as reason:
            raise self.not_run(reason) from None
        self._note(found)
        if self.options.accuracy:
            require_goal(found.accuracy, self.options.accuracy, "at the model's own precision")
        return found.accuracy

    def not_run(self, reason: NotRun) -> InputError:
        if self.options.precision:
            problem = f"the float model must run on the worker to be measured, and {reason}; leave this key out"
            return invalid("not_measurable", "options.precision", problem)
        assert self.dataset is not None
        advice = "leave it out" if self.dataset.outputs else "add the source framework's outputs as output_0 and so on"
        return bad_file(self.dataset.file, f"cannot be checked, since {reason}; {advice}", "not_measurable")

    def _of_artifact(self, artifact: Artifact) -> Measurement | None:
        """An emulator would take too long over a whole data set, and an artifact cannot be given its state."""
        if not (artifact.emulator or self.model.state):
            with suppress(NotRun), artifact.start() as run:
                return self.evaluation.of_run(run, "artifact")
        return None

    def _note(self, found: Measurement) -> None:
        numbers = dict.fromkeys([0, found.worst_sample])
        self.samples = [self.evaluation.dataset.sample(number, self.model) for number in numbers]

    def _described(self, layers: Sequence[Layer], exact: Model, choice: Choice) -> list[LayerAccuracy]:
        results = [layer.result for layer in layers if not layer.is_nested]
        errors = self.evaluation.errors_at(results, exact, choice.model, LAYER_SAMPLES) if results else {}
        lowered = set(choice.layers)
        return [
            LayerAccuracy(
                name=layer.name,
                type=layer.type,
                precision=str(self.options.precision) if layer in lowered else "float",
                error=None if layer.is_nested else float(f"{errors[layer.result]:.4g}"),
                reason=None if layer in lowered else layer.obstacle or "the accuracy goal needs it",
            )
            for layer in layers
        ]
