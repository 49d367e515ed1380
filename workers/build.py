"""One build, from a canonical request to its files. It parses uploads and runs their code, so it needs a sandbox."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import onnx

from opforge.graph import Graph
from opforge.manifest import Manifest, Verification
from opforge.plugin import Format, Registry
from opforge.specs import BuildOptions, ConvertOptions, Limits, OpInput, OpSpec, Verify
from ops.plugins import host_target, load_registry
from ops.requests import canonical_op_spec, is_built_as_onnx, op_graph, traced_op
from workers.artifacts import Artifact
from workers.compiler.bundle import link_bundle, write_bundle_sources
from workers.compiler.lowering.custom_ops import graph_of, output_names
from workers.compiler.lowering.nodes import Lowering, to_graph
from workers.converters.common.source import ReadOptions
from workers.converters.common.uploads import unpack
from workers.converters.conversion import read_model
from workers.converters.custom.files import take_functions
from workers.converters.custom.mapper import Mapper
from workers.converters.onnx.single_op import naming_inputs, single_op_model
from workers.exporters.onnx_file import export_onnx, with_output_types
from workers.exporters.openvino_ir import export_openvino
from workers.exporters.report import report
from workers.graph.causes import Diagnosis
from workers.graph.control_flow import specialized
from workers.graph.model import Model
from workers.graph.paging import paged, release_memory
from workers.graph.ports import require_static_inputs, with_ports
from workers.graph.transposes import without_transpose_pairs
from workers.manifests import described_model, write_manifest
from workers.timing import stage
from workers.verification.custom_ops import verify_custom_op
from workers.verification.models import ModelCheck
from workers.verification.references import verify_op
from workers.verification.uploaded import Sample, take_sample
from workers.verification.verdict import Run, Start, verdict

EXPORTERS = {"onnx": export_onnx, "openvino": export_openvino}
RUNTIMES = {"onnx": "ONNX Runtime", "openvino": "OpenVINO"}
# Of a build's time, for one load or run of an export. A hang is met again in the search for its node.
RUNTIME_SHARE = 1 / 3
# Writes the artifact of a model into a scratch folder.
Make = Callable[[Model, Path], Artifact]

log = logging.getLogger(__name__)


class Builder:
    """Each build leaves its files in the folder `bundle` of its scratch folder."""

    def __init__(self, zig_cache: Path, limits: Limits, registry: Registry | None = None) -> None:
        self.zig_cache, self.limits, self.registry = zig_cache, limits, registry or load_registry()
        seconds = RUNTIME_SHARE * limits.build_timeout_seconds
        self.exporters = {kind: partial(export, seconds=seconds) for kind, export in EXPORTERS.items()}

    @stage("compile")
    def compile(self, spec: OpSpec, scratch: Path) -> Manifest:
        flushes = self.registry.target(spec.target).flushes_denormals
        if spec.source is not None:
            traced = traced_op(spec, self.registry, self.limits)
            graph = graph_of(traced, Lowering(self.registry, self.limits))
            artifact = self._link(write_bundle_sources(graph, spec, self.registry, scratch, self.zig_cache), scratch)
            verify = partial(verify_custom_op, traced, output_names(traced), flushes=flushes)
            return _verified(artifact, verify, spec, scratch)
        if is_built_as_onnx(spec.op, self.registry):
            model, make = single_op_model(spec, self.limits), partial(self._native, spec)
            check = ModelCheck(model, model, True, None, partial(_rebuilt, make, scratch), scratch)
            with naming_inputs():
                artifact = make(model, scratch)
            return _verified(artifact, check.verify, spec, scratch)
        graph = op_graph(spec, self.registry, self.limits)
        artifact = self._link(write_bundle_sources(graph, spec, self.registry, scratch, self.zig_cache), scratch)
        return _verified(artifact, partial(verify_op, graph.calls[0], flushes=flushes), spec, scratch)

    @stage("compile")
    def convert(self, options: ConvertOptions, folder: Path, file_names: list[str], scratch: Path) -> Manifest:
        with stage("read"):
            uploads = unpack(folder, file_names, scratch, self.limits)
            mapper = Mapper(take_functions(uploads, self.registry), self.limits)
            sample = take_sample(uploads, self.limits, sum(each.value is not None for each in options.inputs))
            asked = ReadOptions.model_construct(**dict(options), mapped=mapper.mapped_types)
            kind, source = read_model(uploads, asked, mapper.registry, self.limits)
            mapper.finish(source, kind)
        source.weights = paged(source.weights, scratch)
        release_memory()
        with mapper.explaining(source, kind):
            builder = Builder(self.zig_cache, self.limits, mapper.registry)
            manifest = builder._of_model(options, source, kind, sample, scratch)
        if mapper.functions.saved_in_use:
            # The cache serves this artifact for as long as these hashes hold.
            manifest.request["saved_ops"] = mapper.functions.saved_in_use
            write_manifest(manifest, scratch / "bundle")
        return manifest

    def _of_model(
        self, options: ConvertOptions, source: Model, kind: Format, sample: Sample | None, scratch: Path
    ) -> Manifest:
        model = with_ports(source, options, kind)
        if options.to == "check":
            return self._check(source, model, kind, options, scratch)
        if source.missing:
            raise source.missing

        sample = sample.without_fixed_inputs([model, source]) if sample and options.verify else sample
        make = partial(self.make, options, kind)
        rebuild = partial(_rebuilt, make, scratch)
        check = ModelCheck(model, source, kind.name == "onnx", sample, rebuild, scratch, RUNTIMES.get(options.to))
        with Diagnosis(source, model, options.to, kind.channels_last).raising_root_causes():
            artifact = make(model, scratch)
        return _verified(artifact, check.verify, options, scratch)

    def make(self, options: ConvertOptions, kind: Format, model: Model, scratch: Path) -> Artifact:
        """Not yet verified."""
        model = without_transpose_pairs(model) if kind.channels_last else model
        if options.to in self.exporters:
            return self.exporters[options.to](options, specialized(model), scratch)
        return self._native(options, model, scratch)

    def _graph(self, model: Model) -> Graph:
        graph = to_graph(model, self.registry, self.limits)
        require_static_inputs(model)
        return graph

    def _native(self, options: BuildOptions, model: Model, scratch: Path) -> Artifact:
        manifest = write_bundle_sources(self._graph(model), options, self.registry, scratch, self.zig_cache)
        for port in (*manifest.inputs, *manifest.outputs):
            if tensor := model.inputs.get(port.name) or model.tensors.get(port.name):
                port.scale, port.zero_point = tensor.scale, tensor.zero_point
        # The archiver maps all the weights again.
        release_memory()
        return self._link(manifest, scratch)

    @stage("link")
    def _link(self, manifest: Manifest, scratch: Path) -> Artifact:
        return link_bundle(manifest, self.registry, scratch, self.zig_cache)

    def _check(self, source: Model, model: Model, kind: Format, options: ConvertOptions, scratch: Path) -> Manifest:
        exports = {kind: partial(export, options, specialized(model)) for kind, export in self.exporters.items()}
        found = report(source, model, kind, {"native": lambda _: self._graph(model), **exports}, scratch)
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


def _rebuilt(make: Make, scratch: Path, model: Model) -> AbstractContextManager[Run]:
    return make(model, Path(tempfile.mkdtemp(dir=scratch))).start()


@stage("verify")
def _verified(
    artifact: Artifact, verify: Callable[[Start, Verify], Verification], options: BuildOptions, scratch: Path
) -> Manifest:
    artifact.manifest.verification = found = verdict(options.verify, partial(verify, artifact.start))
    found.emulator = artifact.emulator if found.status == "passed" else None
    log.info("verification %s: %s", found.status, found.reason or f"against {found.oracle}")
    write_manifest(artifact.manifest, scratch / "bundle")
    return artifact.manifest
