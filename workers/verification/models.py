"""Verify a converted model: against an ONNX oracle on random inputs, and against the uploaded sample."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from opforge.errors import InputError
from opforge.manifest import Verification
from opforge.specs import Verify
from workers.compiler.sizing import Ranges
from workers.graph.block_quantization import without_rounding
from workers.graph.folding import RANDOM
from workers.graph.model import Model, every_node
from workers.graph.refusals import bad_file
from workers.graph.saving import save_apart
from workers.verification.noise import Undecided, judge_with_noise
from workers.verification.oracles import default_onnxruntime_run, find_oracle
from workers.verification.perturbation import perturbed_runs
from workers.verification.random_inputs import RandomCheck, Rebuild, Unmoved
from workers.verification.sizes import Sized
from workers.verification.state import StateCheck, first_run_of, from_the_start
from workers.verification.tolerances import Tolerances
from workers.verification.uploaded import Sample, holds
from workers.verification.verdict import Case, Mismatch, NotRun, Run, Start, as_asked, judge, results_of

# In steps. A framework's integer kernels round twice, and with a shortened scale.
SAMPLE_DITHER = 0.5


@dataclass(frozen=True)
class ModelCheck:
    """`model` is what was built, and `source` is the same before the request changed its ports.

    `runtime` is the one that runs an export. `dataset` has a few samples of a data set. Where `precision` has lowered
    `model`, the source framework's outputs are held against `float_model`, and the artifact against `model` alone.
    """

    model: Model
    source: Model
    is_as_uploaded: bool
    sample: Sample | None
    rebuild: Rebuild
    scratch: Path
    runtime: str | None = None
    dataset: Sequence[Sample] = ()
    float_model: Model | None = None
    # Those to try, of dynamic dimensions, and whether the data decides any others.
    sizes: Sequence[Sized] = ()
    has_data_sizes: bool = False
    # For a model with state, whose sizes follow from step to step: the artifact's, and its arithmetic in a typical run.
    ranges: Ranges = field(default_factory=Ranges)
    flops: int = 0

    def verify(self, start: Start, options: Verify) -> Verification:
        try:
            with start() as run:
                return self._verify(run, options)
        except NotRun:
            # A wrong mapping shows even where the artifact cannot run.
            with suppress(NotRun):
                self._check_samples(None, options)
            raise
        except Mismatch as mismatch:
            if self.runtime is None:
                raise
            # MatMulNBits leaves it to a runtime whether to round.
            if (unrounded := without_rounding(self.model)) is not self.model:
                return replace(self, model=unrounded).verify(start, options)
            problem = f'{self.runtime} does not compute this model right, so choose another "to": {mismatch.message}'
            raise InputError(mismatch.code, problem, mismatch.details) from None

    def _verify(self, run: Run, options: Verify) -> Verification:
        used, oracles = dict[str, float](), []
        first = self._first_run().model
        real = self._sample_inputs(first) if self.sample and not self.sample.misfit(first) else ()
        given = {each.label: each.inputs for each in self.dataset if self.float_model or not each.outputs}
        has_source = not self.float_model and bool(self.sample or any(each.outputs for each in self.dataset))
        try:
            like = real or (self.dataset[0].inputs if self.dataset else ())
            shared = self.model, like, self.rebuild, options, self.scratch
            check = (
                StateCheck(*shared, self.ranges, self.flops) if self.model.state else RandomCheck(*shared, self.sizes)
            )
            check.screen = run if self.has_data_sizes and not self.model.state else None
            used = check.verify(run, given)
            oracles += [check.oracle.name, "numpy"] if self.model.uses else [check.oracle.name]
        except Unmoved:
            self._check_samples(run, options)
            raise
        except NotRun:
            if not has_source:
                raise
        shares = self._check_samples(run, options)
        if has_source:
            used |= shares
            oracles += dict.fromkeys(label.partition("[")[0] for label in shares)
        return Verification(
            status="passed",
            oracle=" and ".join(oracles),
            covers="source" if has_source or (self.is_as_uploaded and not self.float_model) else "compilation",
            samples=list(used),
            tolerance_used=round(max(used.values()), 4),
        )

    def _first_run(self) -> "ModelCheck":
        """A sample is of the first run, unless it has the source's state among its arrays."""
        if not (self.model.state and self.sample):
            return replace(self, model=replace(self.model, state=())) if self.model.state else self
        model, inputs = first_run_of(self.model, self.sample.inputs), self.sample.inputs
        if len(inputs) == len(self.source.inputs):
            return replace(self, model=model, source=replace(self.source, state=()))
        return replace(
            self, model=model, source=model if self.source is self.model else first_run_of(self.source, inputs)
        )

    def _sample_inputs(self, model: Model) -> list[np.ndarray]:
        assert self.sample is not None
        return [a.astype(port.dtype) for a, port in zip(self.sample.inputs, model.inputs.values(), strict=True)]

    def _check_samples(self, run: Run | None, options: Verify) -> dict[str, float]:
        """Those that have the source framework's outputs."""
        if self.float_model:
            return replace(self, model=self.float_model, float_model=None)._check_samples(None, options)
        if self.model.state:
            return self._first_run()._check_samples(run and from_the_start(run), options)
        checks = [self] + [replace(self, sample=each, source=self.model) for each in self.dataset if each.outputs]
        return {each.sample.label: each._check_sample(run, options) for each in checks if each.sample}

    def _check_sample(self, run: Run | None, options: Verify) -> float:
        """Its arrays may be the source's or, where the request changed the ports, the artifact's."""
        if self.sample is None:
            return 0
        readings = [self.model] if self.model is self.source else [self.source, self.model]
        fitting = [model for model in readings if not self.sample.misfit(model)]
        if not fitting:
            raise bad_file(self.sample.file, self.sample.misfit(self.source) or "", "bad_sample")
        mismatches = []
        for model in fitting:
            try:
                return self._against_sample(model, run if model is self.model else None, options)
            except Mismatch as mismatch:
                mismatches.append(mismatch)
        advice = "check that the sample comes from this model in inference mode, with its outputs in the same order"
        if isinstance(mismatches[0], Undecided):
            advice = 'rounding alone changes the outputs as much on this input, so send another, or set "verify.atol"'
        if any(node.op_type in RANDOM for node in every_node(self.model.nodes)):
            advice = "the model draws random numbers, so send a sample in which they are scaled to 0, or none"
        place = "" if self.sample.number is None else f" in sample {self.sample.number}"
        problem = f'the result differs from "{self.sample.file}"{place}: {mismatches[0].problem}; {advice}'
        raise InputError("verification_failed", problem, mismatches[0].details)

    def _against_sample(self, model: Model, run: Run | None, options: Verify) -> float:
        assert self.sample is not None
        inputs, folder, tolerances = self._sample_inputs(model), self.scratch / "sample-oracle", Tolerances(model, True)
        case = Case(self.sample.label, self.sample.label, inputs, {})
        results = results_of(run or find_oracle(model, folder, inputs).run, case, model.outputs)
        pairs = zip(self.sample.outputs, (results[name] for name in model.outputs), strict=True)
        wanted = [want.astype(got.dtype) if holds(got.dtype.name, want) else want for want, got in pairs]
        case = replace(case, outputs=tolerances.around(wanted))

        def within_noise(case: Case) -> float:
            case = replace(case, outputs={n: tolerances.for_results(n, e, results[n]) for n, e in case.outputs.items()})
            with suppress(Mismatch):
                return judge(results, case)
            with suppress(NotRun, RuntimeError):
                oracle = find_oracle(model, folder / "plain", inputs)
                trials = perturbed_runs(model, oracle.name, inputs, SAMPLE_DITHER, folder / "perturbed")
                return judge_with_noise(results, case, tolerances, oracle.run(inputs), trials)
            return judge(results, case)

        def by_default() -> float:
            try:
                return within_noise(case)
            except Mismatch:
                if not (self.is_as_uploaded and _is_from_default_session(model, case, folder / "default")):
                    raise
            return within_noise(
                replace(case, outputs=tolerances.around(find_oracle(model, folder, inputs).run(inputs)))
            )

        return as_asked(results, case, options, by_default)


def _is_from_default_session(model: Model, sample: Case, folder: Path) -> bool:
    """By default ONNX Runtime rounds the activations before quantised weights, which is not what the file says."""
    if not any(node.op_type == "DequantizeLinear" for node in model.nodes):
        return False
    try:
        judge(results_of(default_onnxruntime_run(save_apart(replace(model, tensors={}), folder)), sample), sample)
    except Exception:  # It has no base class for its errors.
        return False
    return True
