"""One build, from a canonical request to its files. It parses uploads and runs their code, so it needs a sandbox."""

import logging
import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import onnx

from opforge.errors import InputError, OpforgeError, invalid
from opforge.manifest import Manifest, Profile, Verification, Winner
from opforge.plugin import Format, Registry
from opforge.specs import (
    DEFAULT_DYNAMIC_SIZE,
    BuildOptions,
    ConvertOptions,
    Limits,
    OpInput,
    OpSpec,
    Verify,
    is_library,
    output_kind,
)
from ops.dsl.traced import TracedFunction
from ops.paging import paged, release_memory
from ops.plugins import host_target, load_registry
from ops.requests import canonical_op_spec, input_tensors, is_built_as_onnx, op_graph, traced_op
from ops.tvm_code.source import parse_tvm
from workers.artifacts import Artifact
from workers.compiler.compilation import Compilation, Source
from workers.compiler.lowering.custom_ops import output_names, with_custom_nodes
from workers.compiler.passes import compile_bundle
from workers.compiler.whole_graph import lowered
from workers.converters.common.outline import write_outline
from workers.converters.common.source import ReadOptions
from workers.converters.common.uploads import unpack
from workers.converters.conversion import read_model
from workers.converters.custom.files import take_functions
from workers.converters.custom.mapper import Mapper
from workers.converters.onnx.single_op import naming_inputs, single_op_model
from workers.exporters.onnx_file import export_onnx, with_output_types
from workers.exporters.openvino_ir import export_openvino
from workers.exporters.report import report
from workers.graph.block_quantization import without_rounding
from workers.graph.causes import Diagnosis
from workers.graph.model import Model
from workers.graph.ports import is_bounded, with_ports
from workers.graph.specialization import specialized
from workers.graph.transposes import without_transpose_pairs
from workers.manifests import described_model, write_manifest
from workers.precision.request import PrecisionRequest, require_dataset
from workers.precision.scale_folding import with_folded_scales
from workers.precision.source_forms import in_standard_forms
from workers.timing import stage
from workers.tvm_code.portability import naming_missing_functions
from workers.tvm_code.tracing import Tracer, TvmOp
from workers.verification.abilities import ability
from workers.verification.custom_ops import verify_custom_op
from workers.verification.datasets import Dataset, take_dataset
from workers.verification.endless import with_limited_loops
from workers.verification.libraries import emulator_of, guarded_library
from workers.verification.models import ModelCheck
from workers.verification.references import verify_op
from workers.verification.seeded import with_seeded_nodes
from workers.verification.sizes import EMULATION_COST, MAX_FLOPS, Sized, sizes_to_try
from workers.verification.tvm_code import has_own_loops, verify_tvm_op, with_mapped_ops
from workers.verification.uploaded import Sample, take_sample
from workers.verification.variants import of_every_variant
from workers.verification.verdict import NotRun, Run, Start, verdict

EXPORTERS = {"onnx": export_onnx, "openvino": export_openvino}
RUNTIMES = {"onnx": "ONNX Runtime", "openvino": "OpenVINO"}
# Of a build's time, for one load or run of an export. A hang is met again in the search for its node.
RUNTIME_SHARE = 1 / 3

Traced = TypeVar("Traced")

log = logging.getLogger(__name__)


class Builder:
    """Each build leaves its files in the folder `bundle` of its scratch folder."""

    def __init__(self, zig_cache: Path, limits: Limits, registry: Registry | None = None) -> None:
        self.zig_cache, self.limits, self.registry = zig_cache, limits, registry or load_registry()
        seconds = RUNTIME_SHARE * limits.build_timeout_seconds
        self.exporters = {kind: partial(export, seconds=seconds) for kind, export in EXPORTERS.items()}
        # Those that tuning has found on this CPU. A tuned build adds to them.
        self.winners: dict[str, Winner] = {}
        # Whether to verify the IR after each pass, as the tests do.
        self.verifies_ir = False
        # Why it may run no TVM code. Only a complete sandbox lifts this.
        self.code_refusal: OpforgeError | None = InputError("no_sandbox", "TVM code runs only in a build's sandbox")
        # Whether TVM code may come in a model's files.
        self.may_bring_code = False
        # The one that is being verified, of a library for a mixed fleet.
        self._variant: str | None = None

    @stage("compile")
    def compile(self, spec: OpSpec, scratch: Path) -> Manifest:
        flushes = self.registry.target(spec.target).flushes_denormals
        if spec.source is not None and spec.language:
            return self._of_tvm_code(spec, spec.source, scratch)
        if spec.source is not None:
            traced = traced_op(spec, self.registry, self.limits)
            artifact = self.native(spec, traced, scratch)
            retrace = partial(traced_op, registry=self.registry, limits=self.limits)
            traces = _static_traces(spec, traced, _sizes(artifact, spec), retrace)
            verify = partial(verify_custom_op, traces, output_names(traced), flushes=flushes)
            return self._verified(artifact, verify, spec, scratch)
        if is_built_as_onnx(spec.op, self.registry):
            model = in_standard_forms(single_op_model(spec, self.limits))
            seeded = with_seeded_nodes(model)
            check = ModelCheck(seeded, seeded, True, None, partial(self._rebuilt, spec, scratch), scratch)
            with naming_inputs():
                artifact = self.native(spec, model, scratch)
            return self._verified(artifact, _at_its_sizes(check, artifact, spec).verify, spec, scratch)
        graph = op_graph(spec, self.registry, self.limits)
        artifact = self.native(spec, graph, scratch)
        verify = partial(verify_op, graph.calls[0], flushes=flushes, sizes=_sizes(artifact, spec))
        return self._verified(artifact, verify, spec, scratch)

    def _tracer(self, options: BuildOptions) -> Tracer:
        cpu = host_target(self.registry) if options.target == "host" else options.target.partition("+")[0]
        return Tracer(self.registry, self.limits, self.code_refusal, self.registry.target(cpu), bool(options.tune))

    def _of_tvm_code(self, spec: OpSpec, text: str, scratch: Path) -> Manifest:
        function, tracer = parse_tvm(text, entry=spec.entry).op, self._tracer(spec)

        def trace(at: OpSpec) -> TvmOp:
            present = iter(input_tensors(at, [""] * len(at.inputs), self.limits))
            return tracer.trace(
                function, [next(present) if each else None for each in at.inputs], function.complete(at.attrs)
            )

        op = trace(spec)
        with naming_missing_functions(self.registry.target(spec.target)):
            artifact = self.native(spec, op.traced, scratch)
        ops, flushes = (
            _static_traces(spec, op, _sizes(artifact, spec), trace),
            self.registry.target(spec.target).flushes_denormals,
        )
        verify = partial(verify_tvm_op, tracer, ops, output_names(op.traced), flushes=flushes)
        manifest = self._verified(artifact, verify, spec, scratch)
        if manifest.profile and (plain := op.traced.unscheduled) and not has_own_loops(plain):
            manifest.profile.with_our_schedules = self._profile(spec, plain, scratch)
            write_manifest(manifest, scratch / "bundle")
        return manifest

    def _profile(self, spec: OpSpec, traced: TracedFunction, scratch: Path) -> Profile:
        plain = spec.model_copy(update={"dump": False, "kernels": "tuned"})
        profile = self.native(plain, traced, Path(tempfile.mkdtemp(dir=scratch))).manifest.profile
        assert profile is not None
        return profile

    @stage("compile")
    def convert(self, options: ConvertOptions, folder: Path, file_names: list[str], scratch: Path) -> Manifest:
        with stage("read"):
            uploads = unpack(folder, file_names, scratch, self.limits)
            tracer = self._tracer(options)
            mapper = Mapper(take_functions(uploads, self.registry, self.may_bring_code), self.limits, tracer)
            dataset = take_dataset(uploads, self.limits, scratch)
            sample = take_sample(uploads, self.limits, sum(each.value is not None for each in options.inputs))
            if dataset is None:
                require_dataset(options, uploads)
            asked = ReadOptions.model_construct(**dict(options), mapped=mapper.mapped_types)
            kind, source = read_model(uploads, asked, mapper.registry, self.limits)
            mapper.finish(source, kind)
        outline = source.outline
        as_read, source = source, in_standard_forms(source)
        is_as_uploaded = kind.name == "onnx" and source is as_read
        del as_read
        if kind.folds_batch_norms and not source.refused and any(node.op_type == "Conv" for node in source.nodes):
            source = with_folded_scales(source, ["Conv"])
        source.weights = paged(source.weights, scratch)
        release_memory()
        with mapper.explaining(source, kind):
            builder = copy(self)
            builder.registry = with_custom_nodes(mapper.registry, mapper.uses)
            manifest = builder._of_model(options, source, kind, is_as_uploaded, sample, dataset, tracer, scratch)
        if mapper.functions.saved_in_use:
            # The cache serves this artifact for as long as these hashes hold.
            manifest.request["saved_ops"] = mapper.functions.saved_in_use
        if manifest.report:
            manifest.report.stub = "\n\n".join(mapper.stubs(source, kind, manifest.report.nodes)) or None
        write_manifest(manifest, scratch / "bundle")
        if outline and options.to not in EXPORTERS:
            write_outline(outline, scratch / "bundle")
        return manifest

    def _of_model(
        self,
        options: ConvertOptions,
        source: Model,
        kind: Format,
        is_as_uploaded: bool,
        sample: Sample | None,
        dataset: Dataset | None,
        tracer: Tracer,
        scratch: Path,
    ) -> Manifest:
        model = with_ports(source, options, kind)
        if options.to == "check":
            return self._check(source, model, kind, options, scratch)
        if source.missing:
            raise source.missing

        sample = sample.without_fixed_inputs([model, source]) if sample and options.verify else sample
        rebuild = partial(self._rebuilt, options, scratch)
        request = PrecisionRequest(options, model, dataset, sample, scratch)
        with Diagnosis(source, model, output_kind(options.to), kind.channels_last).raising_root_causes():
            built = self._at_precision(request, scratch)
            artifact = self.make(options, built, scratch)
        artifact.manifest.accuracy = request.measure(artifact)
        float_model = None if built is model else model
        if is_library(options.to):
            checked = with_seeded_nodes(with_limited_loops(built, options.max_dynamic_size or DEFAULT_DYNAMIC_SIZE))
            built, source = checked, checked if source is built else source
        built = without_rounding(built) if options.to == "openvino" else built
        check = ModelCheck(built, source, is_as_uploaded, sample, rebuild, scratch, RUNTIMES.get(options.to))
        check = _at_its_sizes(replace(check, dataset=request.samples, float_model=float_model), artifact, options)
        return self._verified(artifact, partial(with_mapped_ops, tracer, check.verify, bool(sample)), options, scratch)

    def _at_precision(self, request: PrecisionRequest, scratch: Path) -> Model:
        options, model = request.options, request.model

        def raise_its_own_refusal() -> None:
            self.make(options, model, Path(tempfile.mkdtemp(dir=scratch)))

        if options.precision and (model.refused or (is_library(options.to) and not is_bounded(model))):
            raise_its_own_refusal()
        try:
            return request.lowered(self.registry)
        except NotRun as reason:
            raise_its_own_refusal()
            raise request.not_run(reason) from None

    def make(self, options: BuildOptions, model: Model, scratch: Path) -> Artifact:
        """Not yet verified."""
        if not isinstance(options, ConvertOptions) or options.to not in EXPORTERS:
            return self.native(options, model, scratch)
        model = without_transpose_pairs(model, self.registry) if model.channels_last else model
        return self.exporters[options.to](options, self._for_export(model), scratch)

    def _for_export(self, model: Model) -> Model:
        """A translated model was specialized as it was read."""
        return model if model.flow else specialized(model, self.registry)

    def native(self, options: BuildOptions, source: Source, scratch: Path) -> Artifact:
        target = self.registry.target(options.target)
        timing = "tune" if options.tune else "profile" if options.profile else None
        if timing and target.variants:
            raise invalid("not_runnable", timing, f"{target.name} is several CPUs; name the one to time as the target")
        if timing and (able := ability(target)).runs != "native":
            reason = able.reason or f"the worker only emulates {target.name}, and an emulator's timings mean nothing"
            raise invalid("not_runnable", timing, f"{reason}; leave this key out")
        compilation = Compilation(source, options, self.registry, self.limits, scratch, self.zig_cache, self.winners)
        compilation.dumps, compilation.verifies = options.dump, self.verifies_ir
        compilation.only_variant = self._variant
        artifact = self._runnable(compile_bundle(compilation), scratch, self._variant or target.name)
        return replace(artifact, ranges=compilation.ranges)

    def _runnable(self, manifest: Manifest, scratch: Path, target_name: str) -> Artifact:
        target = self.registry.target(target_name)
        start = partial(guarded_library, scratch / "bundle", manifest, target, self.zig_cache)
        return Artifact(manifest, start, emulator_of(target))

    def _rebuilt(self, options: BuildOptions, scratch: Path, model: Model) -> AbstractContextManager[Run]:
        plain = options.model_copy(update={"dump": False, "profile": False, "tune": 0.0})
        return self.make(plain, model, Path(tempfile.mkdtemp(dir=scratch))).start()

    def _check(self, source: Model, model: Model, kind: Format, options: ConvertOptions, scratch: Path) -> Manifest:
        exports = {kind: partial(export, options, self._for_export(model)) for kind, export in self.exporters.items()}
        found = report(
            source,
            model,
            kind,
            {"native": lambda _: lowered(model, options, self.registry, self.limits), **exports},
            scratch,
        )
        manifest = described_model(with_output_types(model), options, report=found)
        manifest.verification.reason = "a check builds nothing"
        write_manifest(manifest, scratch / "bundle")
        return manifest

    def warm_up(self) -> None:
        """Pay the one-time costs of TVM, LLVM and Zig now. With no verification, no thread is started."""
        spec = OpSpec(op="exp", inputs=[OpInput(shape=[100])], verify=False)
        with tempfile.TemporaryDirectory() as scratch:
            self.compile(canonical_op_spec(spec, self.registry, host_target(self.registry)), Path(scratch))
        onnx.reference.ReferenceEvaluator(onnx.helper.make_node("Neg", ["x"], ["y"]))

    @stage("verify")
    def _verified(
        self, artifact: Artifact, verify: Callable[[Start, Verify], Verification], options: BuildOptions, scratch: Path
    ) -> Manifest:
        manifest = artifact.manifest

        def checked(each: Artifact) -> Verification:
            found = verdict(options.verify, partial(verify, each.start))
            found.emulator = each.emulator if found.status == "passed" else None
            return found

        def as_variant(name: str) -> Verification:
            self._variant = name
            try:
                return checked(self._runnable(manifest, scratch, name))
            finally:
                self._variant = None

        several = manifest.variants if options.verify else None
        manifest.verification = found = of_every_variant(several, as_variant) if several else checked(artifact)
        log.info("verification %s: %s", found.status, found.reason or f"against {found.oracle}")
        # Only now, since verification tells a crash's cause.
        if options.profile and not manifest.profile:
            problem = "the TVM code's own loops crashed as they were timed, on random floats and on integers of 0 or 1"
            raise invalid("bad_source", "profile", f"{problem}; correct them, or leave this key out")
        write_manifest(manifest, scratch / "bundle")
        return manifest


def _sizes(artifact: Artifact, options: BuildOptions) -> list[Sized]:
    """A request that requires verification waits for the largest sizes, however long they take."""
    manifest, is_required = artifact.manifest, isinstance(options.verify, Verify) and options.verify.required
    shapes = [[name or n for name, n in zip(x.axes or (), x.shape or (), strict=False)] for x in manifest.inputs]
    return sizes_to_try(artifact.ranges, shapes, _work(artifact), math.inf if is_required else MAX_FLOPS)


def _work(artifact: Artifact) -> int:
    return (artifact.manifest.flops or 0) * (EMULATION_COST if artifact.emulator else 1)


def _at_its_sizes(check: ModelCheck, artifact: Artifact, options: BuildOptions) -> ModelCheck:
    if check.model.state:
        return replace(check, dataset=(), ranges=artifact.ranges, flops=_work(artifact))
    has_data_sizes = any(port.bounded for port in artifact.manifest.outputs)
    return replace(check, sizes=_sizes(artifact, options), has_data_sizes=has_data_sizes)


def _static_traces(
    spec: OpSpec, traced: Traced, sizes: Sequence[Sized], trace: Callable[[OpSpec], Traced]
) -> list[tuple[str, Traced]]:
    """For the oracle, which so owes nothing to the algebra of sizes. A large size may pass a limit on tracing."""
    found, refusals = [], []
    for each in [*sizes[:1], *sizes] if spec.verify else ():
        shapes = iter(each.shapes)
        inputs = [x.model_copy(update={"shape": next(shapes)}) if x and x.value is None else x for x in spec.inputs]
        try:
            found.append((each.label, trace(spec.model_copy(update={"inputs": inputs}))))
        except InputError as refusal:
            if refusal.code == "bad_index":
                refusal.message += f". That is at the sizes {each.label}; take a size that changes from .shape"
                raise
            refusals.append(refusal)
    if refusals and not found:
        raise refusals[0]
    return found or [("", traced)]
