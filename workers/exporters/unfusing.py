"""Write nodes out in standard ops for an export, by the decompositions of a native build."""

from typing import cast

import onnx

from ops.requests import DEFAULT_OPSET
from workers.compiler.lowering.decomposition import decomposition_for
from workers.compiler.lowering.nodes import Lowering
from workers.graph.folding import is_standard
from workers.graph.rewriting import DTYPE_SOURCES, Rewriter
from workers.registry import registry


def is_fused(node: onnx.NodeProto) -> bool:
    """Whether it is one of ONNX Runtime's own ops, which other runtimes lack or compute otherwise.

    Those of decoders stay, since in standard ops they would lose their size or their speed.
    """
    is_foreign = not is_standard(node) and node.op_type not in DTYPE_SOURCES
    return is_foreign and decomposition_for(registry, node, None, DEFAULT_OPSET) is not None


def expanded(g: Rewriter, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """In the default opset."""
    expand = decomposition_for(registry, node, None, DEFAULT_OPSET)
    assert expand is not None

    # These decompositions use only the methods of `OpBuilder`, which `g` has too.
    return g.apply(lambda g, *operands, **_: expand(cast(Lowering, g), node, operands, {}, DEFAULT_OPSET), node)
