"""One build, from a canonical request to a zip. It parses uploads and runs their code, so only a sandbox calls it."""

import logging
import tempfile
from pathlib import Path

import onnx

from opforge.manifest import Manifest
from opforge.plugin import Registry
from opforge.specs import BuildOptions, ConvertOptions, Limits, OpInput, OpSpec
from ops.plugins import host_target, load_registry
from ops.requests import canonical_op_spec, is_built_as_onnx, op_graph
from workers.compiler.bundle import make_bundle
from workers.compiler.oracles import onnx_cases, reference_cases
from workers.converters.conversion import read_model
from workers.converters.model import Model
from workers.converters.onnx.single_op import single_op_model
from workers.converters.onnx.walk import to_graph
from workers.converters.ports import require_static_inputs
from workers.converters.refusals import NodesRefused
from workers.converters.uploads import unpack
from workers.exporters.export import export

log = logging.getLogger(__name__)


class Builder:
    """Each build leaves its files in the folder `bundle` of its scratch folder."""

    def __init__(self, zig_cache: Path, limits: Limits, registry: Registry | None = None) -> None:
        self.zig_cache, self.limits, self.registry = zig_cache, limits, registry or load_registry()

    def compile(self, spec: OpSpec, scratch: Path) -> Manifest:
        if is_built_as_onnx(spec.op, self.registry):
            return self._native(single_op_model(spec, self.limits), spec, scratch)
        graph = op_graph(spec, self.registry, self.limits)
        return make_bundle(graph, reference_cases(graph.calls[0]), spec, self.registry, scratch, self.zig_cache)

    def convert(self, options: ConvertOptions, folder: Path, file_names: list[str], scratch: Path) -> Manifest:
        uploads = unpack(folder, file_names, scratch, self.limits)
        _, model = read_model(uploads, options, self.registry)
        if options.to == "native":
            return self._native(model, options, scratch)
        if model.refused:
            raise NodesRefused(model.refused)
        return export(model, options, scratch)

    def _native(self, model: Model, options: BuildOptions, scratch: Path) -> Manifest:
        graph = to_graph(model, self.registry, self.limits)
        require_static_inputs(model)
        return make_bundle(
            graph, onnx_cases(model.proto(), graph.inputs), options, self.registry, scratch, self.zig_cache
        )

    def warm_up(self) -> None:
        """Pay the one-time costs of TVM, LLVM and Zig now. With no verification, no thread is started."""
        spec = OpSpec(op="exp", inputs=[OpInput(shape=[100])], verify=False)
        with tempfile.TemporaryDirectory() as scratch:
            self.compile(canonical_op_spec(spec, self.registry, host_target(self.registry)), Path(scratch))
        onnx.reference.ReferenceEvaluator(onnx.helper.make_node("Neg", ["x"], ["y"]))
