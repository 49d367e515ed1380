"""The compiler: every pass from ONNX to linked code, in order. docs/compiler.md follows a model through them."""

from collections.abc import Mapping
from dataclasses import replace

from opforge.graph import Call, Program
from opforge.manifest import Manifest
from opforge.plugin import Kernel, Target
from ops.passes.aliasing import alias_buffers
from ops.passes.bufferization import bufferize, separate_outputs
from ops.passes.fusion import fuse
from ops.passes.layout import choose_layouts
from ops.passes.loop_functions import lower_to_loops
from ops.passes.quantization.parameters import hoist_parameters
from ops.passes.quantization.requantization import fold_requantization
from ops.passes.row_fusion import fuse_rows
from ops.passes.scale_folding import fold_scales
from ops.passes.softmax_division import delay_divisions
from ops.passes.stage_lowering import lower_to_stages
from ops.passes.tile_and_fuse import tile_and_fuse
from workers.compiler import bundle, whole_graph
from workers.compiler.compilation import Compilation
from workers.compiler.forms import FILES, GRAPH, LOOPS, PARTS, PROGRAM, SOURCE, STAGES
from workers.compiler.pass_manager import Pass, on_modules, run_passes
from workers.compiler.tuning import tune_kernels


def tune(compilation: Compilation) -> None:
    def build(kernels: Mapping[Call, Kernel]) -> Program:
        return _run_again(replace(compilation, kernels=kernels), "partition", "plan-memory").variants[0].program

    tune_kernels(compilation, build)


def generate_code(compilation: Compilation) -> None:
    def lowered_for(variant: Target) -> Compilation:
        assert compilation.qdq_graph is not None
        own = replace(compilation, graph=compilation.qdq_graph, variant=variant)
        return _run_again(own, "fuse-qdq", "generate-code")

    whole_graph.generate_variants(compilation, lowered_for)


def _run_again(compilation: Compilation, first: str, end: str) -> Compilation:
    names, trial = [each.name for each in PASSES], replace(compilation, dumps=False, variants=[])
    run_passes(PASSES[names.index(first) : names.index(end)], trial)
    return trial


# Each with the form that it leaves, which a dump prints and the verifier checks.
PASSES = (
    Pass(SOURCE, whole_graph.cancel_transposes, when=lambda compilation: compilation.is_channels_last),
    Pass(GRAPH, whole_graph.lower),
    Pass(GRAPH, whole_graph.hoist_constraints, when=lambda compilation: bool(compilation.ranges.dims)),
    Pass(GRAPH, whole_graph.eliminate_dead_code),
    Pass(GRAPH, whole_graph.bind_state, when=whole_graph.has_state),
    Pass(GRAPH, whole_graph.fuse_qdq, when=whole_graph.runs_in_integers),
    Pass(GRAPH, whole_graph.keep_weights_small, when=whole_graph.runs_in_integers),
    Pass(GRAPH, whole_graph.fuse_bfloat16, when=whole_graph.multiplies_bfloat16),
    Pass(GRAPH, whole_graph.fuse_attention, when=whole_graph.may_have_attention),
    Pass(GRAPH, whole_graph.pack_panels, when=whole_graph.has_large_weights),
    Pass(GRAPH, whole_graph.select_kernels),
    Pass(GRAPH, tune, when=lambda compilation: bool(compilation.options.tune)),
    Pass(PARTS, whole_graph.partition),
    on_modules(PARTS, delay_divisions, only_cpu=True),
    on_modules(STAGES, lower_to_stages),
    on_modules(STAGES, choose_layouts),
    on_modules(STAGES, separate_outputs),
    on_modules(STAGES, fuse),
    Pass(STAGES, whole_graph.check_sizes, when=whole_graph.defers_sizes),
    on_modules(STAGES, bufferize),
    on_modules(STAGES, alias_buffers),
    on_modules(STAGES, fuse_rows, only_cpu=True),
    on_modules(STAGES, tile_and_fuse, only_cpu=True),
    on_modules(LOOPS, lower_to_loops),
    on_modules(LOOPS, fold_scales),
    on_modules(LOOPS, fold_requantization, only_cpu=True, when=whole_graph.runs_in_integers),
    on_modules(LOOPS, hoist_parameters, only_cpu=True, when=whole_graph.runs_in_integers),
    Pass(PROGRAM, generate_code),
    Pass(PROGRAM, whole_graph.plan_memory),
    Pass(FILES, bundle.write_sources),
    Pass(FILES, bundle.link),
)


def compile_bundle(compilation: Compilation) -> Manifest:
    """The bundle's files go to its folder."""
    run_passes(PASSES, compilation)
    assert compilation.manifest is not None
    return compilation.manifest
