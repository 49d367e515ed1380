"""The passes that see all of a graph, whatever devices share it."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from opforge.graph import DIMS, Graph, Tensor
from opforge.plugin import Registry, Target
from opforge.specs import BuildOptions, Limits, OpSpec
from ops.backends.cpu import attention_kernels
from ops.backends.cpu.gemm.microkernels import activation_dtype, sums_in_16_bits
from ops.backends.cpu.variants import has_other_integer_kernels, variants_for
from ops.dimension_ranges import names_in
from ops.dsl.traced import TracedFunction
from ops.ir.control import every_call, in_every_body
from ops.ir.dimensions import at_most, is_static, most
from ops.ir.sizes import Dimension, follows_from_dims
from ops.library.calls import check_size
from ops.passes.attention_fusion import with_fused_attention
from ops.passes.bfloat16_fusion import has_bfloat16, with_bfloat16_products
from ops.passes.dead_code import without_dead_calls
from ops.passes.memory_planning import plan_arena
from ops.passes.panel_packing import MIN_WEIGHTS, with_panel_weights
from ops.passes.placement import choices
from ops.passes.placement.programs import build_program, partition_graph
from ops.passes.quantization.qdq_fusion import is_quantized, with_integer_products
from ops.passes.quantization.weights import with_small_weights
from ops.requests import spec_dimensions
from workers.compiler.compilation import Compilation, Source, Variant
from workers.compiler.lowering.constraints import without_constraints
from workers.compiler.lowering.custom_ops import graph_of
from workers.compiler.lowering.models import may_fuse_attention, new_lowering, to_graph
from workers.compiler.lowering.nodes import relowered
from workers.compiler.sizing import Ranges
from workers.compiler.state import in_place_where_possible, kept_tensors
from workers.graph.block_quantization import with_block_products
from workers.graph.float8 import without_float8
from workers.graph.model import Model
from workers.graph.ports import require_bounded_inputs
from workers.graph.transposes import without_transpose_pairs

log = logging.getLogger(__name__)


def cancel_transposes(c: Compilation) -> None:
    assert isinstance(c.source, Model)
    c.source = without_transpose_pairs(c.source, c.registry)


def lowered(source: Source, options: BuildOptions, registry: Registry, limits: Limits) -> tuple[Graph, list[Dimension]]:
    if isinstance(source, Model):
        found = to_graph(with_block_products(without_float8(source)), options, registry, limits)
        require_bounded_inputs(source)
        return found
    lowering, dims = (
        new_lowering(options, registry, limits),
        spec_dimensions(options) if isinstance(options, OpSpec) else [],
    )
    graph = graph_of(source, lowering) if isinstance(source, TracedFunction) else relowered(source, lowering)
    return replace(graph, inputs=(*graph.inputs, *[DIMS] * bool(dims))), dims


def lower(c: Compilation) -> None:
    c.graph, dims = lowered(c.source, c.options, c.registry, c.limits)
    given = names_in(x.named_shape for x in c.source.given_inputs.values()) if isinstance(c.source, Model) else None
    lengths = [each.size for each in dims if given is not None and each.name not in given]
    sizes = (x.nbytes for call in every_call(c.graph) for x in call.outputs if not is_static(x.nbytes))
    unfused = dict.fromkeys(
        size for size in sizes if follows_from_dims(size) and most(size) > c.limits.max_tensor_bytes
    )
    c.ranges = Ranges(dims, (), lengths, [at_most(size, c.limits.max_tensor_bytes) for size in unfused])


def defers_sizes(c: Compilation) -> bool:
    return isinstance(c.source, Model) and may_fuse_attention(c.source, c.options, c.registry)


def check_sizes(c: Compilation) -> None:
    for root in (root for module in c.modules for root in module.roots):
        check_size(Tensor(root.node, root.shape, root.dtype), f'the node "{root.node}"', c.limits)


def hoist_constraints(c: Compilation) -> None:
    c.graph, c.ranges = without_constraints(c.graph, c.ranges)


def eliminate_dead_code(c: Compilation) -> None:
    c.graph = without_dead_calls(c.graph)


def has_state(c: Compilation) -> bool:
    return isinstance(c.source, Model) and bool(c.source.state)


def bind_state(c: Compilation) -> None:
    assert isinstance(c.source, Model)
    c.state, c.ranges = kept_tensors(c.graph, c.ranges, c.source.state)
    if _has_cpu_kernels(c):
        c.graph, c.state = in_place_where_possible(c.graph, c.registry, c.state)


def _has_cpu_kernels(c: Compilation) -> bool:
    return c.target.device == "cpu" and c.options.kernels != "reference"


def runs_in_integers(c: Compilation) -> bool:
    return _has_cpu_kernels(c) and is_quantized(c.graph)


def fuse_qdq(c: Compilation) -> None:
    c.qdq_graph = c.graph if c.library_target.variants else None
    traits = activation_dtype(c.target), sums_in_16_bits(c.target)
    c.graph = in_every_body(c.graph, lambda graph: with_integer_products(graph, c.registry, *traits))


def multiplies_bfloat16(c: Compilation) -> bool:
    """Not an op spec's product, which keeps its denormals."""
    return _has_cpu_kernels(c) and isinstance(c.source, Model) and has_bfloat16(c.graph)


def fuse_bfloat16(c: Compilation) -> None:
    narrows = activation_dtype(c.target, "bfloat16") == "bfloat16"
    c.graph = in_every_body(c.graph, lambda graph: with_bfloat16_products(graph, c.registry, narrows))


def keep_weights_small(c: Compilation) -> None:
    c.graph = in_every_body(c.graph, lambda graph: with_small_weights(graph, c.registry))


def may_have_attention(c: Compilation) -> bool:
    return _has_cpu_kernels(c) and {call.definition.name for call in every_call(c.graph)} >= {
        "batch_matmul",
        "onnx.Softmax",
    }


def fuse_attention(c: Compilation) -> None:
    c.graph = in_every_body(c.graph, lambda graph: with_fused_attention(graph, c.registry, attention_kernels.suits))


def has_large_weights(c: Compilation) -> bool:
    constants = (x for call in every_call(c.graph) for x in call.inputs if x and x.value is not None)
    return _has_cpu_kernels(c) and isinstance(c.source, Model) and any(x.size >= MIN_WEIGHTS for x in constants)


def pack_panels(c: Compilation) -> None:
    c.graph = in_every_body(c.graph, lambda graph: with_panel_weights(graph, c.registry))


def select_kernels(c: Compilation) -> None:
    c.choices = choices.select_kernels(c.registry, c.graph, c.target, c.options)
    c.kernels = {call: c.registry.kernels[choice.kernel] for call, choice in c.choices.items()}
    counts = Counter(kernel.name for kernel in c.kernels.values())
    log.info("kernels: %s", ", ".join(f"{kernel} ({count})" for kernel, count in counts.most_common()) or "none")


def partition(c: Compilation) -> None:
    c.partition = partition_graph(c.registry, c.graph, c.kernels, c.target)


def generate_variants(c: Compilation, lowered_for: Callable[[Target], Compilation]) -> None:
    """`lowered_for` takes `qdq_graph` through the passes again."""

    def add(own: Compilation, target: Target, prefix: str) -> None:
        assert own.partition is not None
        c.variants.append(Variant(target, build_program(c.registry, own.partition, target, prefix)))

    if not (c.library_target.variants and c.modules):
        add(c, c.target, f"{c.name}_")
        return
    for number, target in enumerate(variants_for(c.modules, c.library_target, c.only_variant)):
        own = lowered_for(target) if c.qdq_graph and has_other_integer_kernels(target, c.target) else c
        for module in own.modules:
            module.target = target
        add(own, target, f"{c.name}_{number}_")


def plan_memory(c: Compilation) -> None:
    for variant in c.variants:
        variant.arena = arena = plan_arena(variant.program)
        steps = len(variant.program.steps)
        log.info("generated code for %s: %d steps, %d bytes of arena", variant.target.name, steps, arena.size)
