"""Which variants a library for a mixed fleet has code for."""

from dataclasses import replace

from opforge.plugin import Target
from ops.backends.cpu.gemm.microkernels import activation_dtype, block_microkernel, sums_in_16_bits
from ops.backends.cpu.gemm.operands import microkernel_of
from ops.ir.module import Module


def has_other_integer_kernels(variant: Target, richest: Target) -> bool:
    """Whether it is better off with kernels of its own, which still read the richest's weights."""
    takes_same_bytes = activation_dtype(variant) == activation_dtype(richest)
    return takes_same_bytes and sums_in_16_bits(variant) != sums_in_16_bits(richest)


def variants_for(modules: list[Module], target: Target, only: str | None = None) -> list[Target]:
    """The richest first. One whose further instructions the modules have no use for is left out."""
    sources = [nest.source for module in modules for function in module.functions() for nest in function.nests]
    products = [source.args for source in sources if source and source.op == "multiply"]
    has_blocks = any(source and source.op == "panel_term" for source in sources)
    poorest = {}
    for variant in target.variants:
        used = frozenset(microkernel_of(variant, *each).name for pair in products for each in (pair, pair[::-1]))
        used |= {block_microkernel(variant, 4).name} if has_blocks else set()
        poorest[variant.vector_bytes, used] = variant
    first, *others = poorest.values()
    chosen = [each for each in target.variants if each.name == only] or [first, *others]
    return [replace(each, shares_weights_of=first) for each in chosen] if others else chosen
