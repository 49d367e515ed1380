"""Run models on a data set, and compare them with the source."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from opforge.manifest import Accuracy
from workers.graph.model import Model
from workers.precision.metrics import Distance, hits
from workers.verification.datasets import Dataset
from workers.verification.oracles import ORACLES, Oracle, find_oracle
from workers.verification.verdict import Run

# The source's outputs are kept up to this size, and the others are computed again.
MAX_KEPT_BYTES = 2**28
RANDOM_KINDS = ("signed pattern", "unit pattern") * 4


@dataclass(frozen=True)
class Measurement:
    accuracy: Accuracy
    # The sum of the outputs' squared relative errors, by which models are ranked.
    loss: float
    worst_sample: int


class Evaluation:
    """`model` is the source, with the artifact's ports. With no data set, random inputs stand in for one."""

    def __init__(self, model: Model, dataset: Dataset | None, scratch: Path) -> None:
        self.model, self.scratch, self._given = model, scratch, dataset
        self._kept: dict[int, list[np.ndarray]] = {}
        self._kept_bytes = 0

    @cached_property
    def oracle(self) -> Oracle:
        """Raises NotRun if nothing here runs the source."""
        like = self._given.sample(0, self.model).inputs if self._given else ()
        return find_oracle(self.model, self.scratch / "source-oracle", like)

    @cached_property
    def dataset(self) -> Dataset:
        if self._given:
            return self._given
        random, samples = np.random.default_rng(0), [self.oracle.inputs]
        for kind in RANDOM_KINDS[1:]:
            try:
                self.oracle.run(inputs := self.oracle.recipe.draw(kind, random))
                samples.append(inputs)
            except RuntimeError:
                continue
        return Dataset("random inputs", [np.stack(arrays) for arrays in zip(*samples, strict=True)])

    @contextmanager
    def loaded(self, model: Model, outputs: Sequence[str] = ()) -> Iterator[Run]:
        """In the source's oracle, with these tensors in place of its outputs."""
        model = replace(model, outputs=list(outputs or self.model.outputs), tensors={}, state=())
        model.prune()
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            yield ORACLES[self.oracle.name](model, Path(folder))

    def results(self, run: Run, number: int) -> list[np.ndarray]:
        try:
            return run(self.dataset.sample(number, self.model).inputs)
        except RuntimeError as error:
            problem = f"has inputs that the model fails on, in sample {number} ({str(error).strip()[-300:]})"
            raise self.dataset.refusal("input_0", f"{problem}; correct that sample, or leave it out") from None

    def expected(self, number: int) -> list[np.ndarray]:
        """The source framework's own outputs, where the data set has them."""
        if self.dataset.outputs:
            return [np.asarray(array[number]) for array in self.dataset.outputs]
        if number in self._kept:
            return self._kept[number]
        results = self.results(self.oracle.run, number)
        self._kept_bytes += sum(each.nbytes for each in results)
        if self._kept_bytes <= MAX_KEPT_BYTES:
            self._kept[number] = results
        return results

    def of_graph(self, model: Model, most_samples: int | None = None) -> Measurement:
        with self.loaded(model) as run:
            return self.of_run(run, "graph", most_samples)

    def of_run(self, run: Run, subject: str, most_samples: int | None = None) -> Measurement:
        dataset, distances = self.dataset, {name: Distance() for name in self.model.outputs}
        errors, right = dict[int, float](), np.zeros(2)
        for number in dataset.spread(most_samples or len(dataset)):
            want, got = self.expected(number), self.results(run, number)
            if not errors:
                dataset.require_results(self.model, got if dataset.outputs else want)
            sides = zip(distances.items(), got, want, strict=True)
            errors[number] = max(each.add(a, b, self.model.tensors.get(name)) for (name, each), a, b in sides)
            if dataset.labels is not None:
                right += [hits(side[0], np.asarray(dataset.labels[number])) for side in (got, want)]
        accuracy = Accuracy(
            samples=len(errors),
            data=dataset.file,
            subject=subject,
            outputs=[each.described(name) for name, each in distances.items()],
        )
        if dataset.labels is not None:
            accuracy.top1, accuracy.source_top1 = (right / len(errors)).tolist()
        loss = sum(each.relative_error**2 for each in distances.values())
        return Measurement(accuracy, loss, max(errors, key=errors.__getitem__))

    def errors_at(self, tensors: Sequence[str], exact: Model, lowered: Model, most_samples: int) -> dict[str, float]:
        """The relative error of tensors that both models have."""
        distances = {name: Distance() for name in tensors}
        with self.loaded(exact, tensors) as run_exact, self.loaded(lowered, tensors) as run_lowered:
            for number in self.dataset.spread(most_samples):
                pairs = zip(self.results(run_lowered, number), self.results(run_exact, number), strict=True)
                for each, (got, want) in zip(distances.values(), pairs, strict=True):
                    each.add(got, want)
        return {name: each.relative_error for name, each in distances.items()}
