"""Nodes that both runtimes get wrong, or that shape inference rejects though they run."""

from collections.abc import Callable
from typing import Any

import onnx

from opforge.plugin import DTYPES
from ops.library.onnx import unsupported
from ops.library.onnx.windows import slides_over
from ops.requests import DEFAULT_OPSET
from workers.exporters.opsets import convert
from workers.graph.builder import GraphBuilder, Value
from workers.graph.folding import infer, is_standard
from workers.graph.model import Model, attributes, every_node, reads, rename, subgraphs
from workers.graph.rewriting import Rewriter
from workers.verification.oracles import crops_past_the_end

# Above minus this, three terms of a series give a log-probability more digits than the runtimes do.
NEAR_CERTAINTY = {"float32": 1e-2, "float64": 1e-4}
FIRST_OPSET_WITH_WHERE = 9


def corrected(model: Model) -> Model:
    if not any(map(_is_suspect, every_node(model.nodes))):
        return model
    g, opset = Rewriter(model), model.opsets[""]

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if not _is_suspect(node):
            return [node]
        x = g.operands(node)[0]
        if node.op_type == "SoftmaxCrossEntropyLoss" and x.dtype in NEAR_CERTAINTY:
            body = g.function_body(node, opset)
            return [new for each in body for new in step(each)] if body else [node]
        if node.op_type == "If":
            return [*_hiding_misfits(g, node, opset), node]
        if node.op_type == "AveragePool":
            _refuse_overhang(x, **attributes(node))
        rule = _pad_then_crop if _crops_into_padding(g, node) else _rule_for(node, x, opset)
        return _in_opset(g, g.apply(rule, node), opset) if rule else [node]

    return g.rewrite(step)


def _in_opset(g: Rewriter, nodes: list[onnx.NodeProto], opset: int) -> list[onnx.NodeProto]:
    return [new for each in nodes for new in convert(g, DEFAULT_OPSET, opset, each)]


def _is_suspect(node: onnx.NodeProto) -> bool:
    if node.op_type == "AveragePool":
        attrs = attributes(node)
        return bool(attrs.get("count_include_pad") and attrs.get("ceil_mode") and max(attrs.get("dilations", [1])) > 1)
    return not node.domain and node.op_type in ("If", "LogSoftmax", "Pad", "SoftmaxCrossEntropyLoss", "STFT")


def _rule_for(node: onnx.NodeProto, x: Value, opset: int) -> Callable[..., Value] | None:
    if node.op_type == "LogSoftmax" and x.dtype in NEAR_CERTAINTY and opset >= FIRST_OPSET_WITH_WHERE:
        return _log_softmax if opset >= 13 else _flattening_log_softmax
    return _stft_of_rows if node.op_type == "STFT" and len(x.shape or ()) == 2 else None


def _hiding_misfits(g: Rewriter, node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    """A branch that is meant for other shapes must fail when it is taken, and not when it is loaded.

    So it gets to read tensors whose sizes seem to depend on the condition. Gives the nodes that make those.
    """
    g.nodes, outer, (condition,) = [], set(reads(node)), g.operands(node)
    for branch in node.attribute:
        if all(_fits(g, each, opset) for each in branch.g.node):
            continue
        taken = g.cast(g.Reshape(condition if branch.name == "then_branch" else g.Not(condition), []), "int64")
        names = dict.fromkeys(name for each in branch.g.node for name in reads(each))
        read = (g.values[name] for name in names if name in outer)
        # To Reshape, a size of 0 means the one that there is.
        hidden = {x.name: g.Reshape(x, g.Shape(x) * taken).name for x in read if x.shape and x.value is None}
        rename(branch.g.node, hidden)
    return _in_opset(g, list(g.nodes), opset)


def _fits(g: Rewriter, node: onnx.NodeProto, opset: int) -> bool:
    operands = g.operands(node)
    if is_standard(node) and not subgraphs(node) and all(not each or each.dtype in DTYPES for each in operands):
        try:
            infer(node, operands, opset)
        except onnx.shape_inference.InferenceError:
            return False
    return True


def _log_softmax(g: GraphBuilder, x: Value, *, axis: int = -1) -> Value:
    """The runtimes add the other classes to 1 before the logarithm, so that a sure class gets 0."""
    rough = g.LogSoftmax(x, axis=axis)
    is_sure = g.Greater(rough, -NEAR_CERTAINTY[str(x.dtype)])
    others = g.ReduceSum(g.Where(is_sure, 0, g.Exp(rough)), [axis])
    return g.Where(is_sure, others * (-1 - others * (1 / 2 + others / 3)), rough)


def _flattening_log_softmax(g: GraphBuilder, x: Value, *, axis: int = 1) -> Value:
    if axis in (-1, len(x.shape or ()) - 1):
        return _log_softmax(g, x)
    return g.Reshape(_log_softmax(g, g.Flatten(x, axis=axis)), g.Shape(x))


def _crops_into_padding(g: Rewriter, node: onnx.NodeProto) -> bool:
    if node.op_type != "Pad" or len(node.input) < 2:
        return False
    x, pads, *_ = g.operands(node)
    return pads.value is not None and crops_past_the_end(pads.value, x.shape)


def _pad_then_crop(g: GraphBuilder, x: Value, pads: Value, *others: Value | None, **attrs: Any) -> Value:
    return g.Pad(g.Pad(x, g.Max(pads, 0), *others, **attrs), g.Min(pads, 0), *others, **attrs)


def _stft_of_rows(g: GraphBuilder, signal: Value, *others: Value | None, **attrs: Any) -> Value:
    """PyTorch's TorchScript exporter leaves out the last axis of a real signal."""
    return g.STFT(g.Unsqueeze(signal, [2]), *others, **attrs)


def _refuse_overhang(x: Value, *, kernel_shape: list[int], count_include_pad: int, **window: Any) -> None:
    """ONNX's own test counts the taps past the padding, and the runtimes do not."""
    slides = slides_over([1, 1, *map(x.dim, range(2, x.rank))], kernel_shape, **window)
    if any(slide.dilation > 1 and slide.last >= slide.extent + slide.after for slide in slides):
        raise unsupported("count_include_pad with a dilated window that ceil_mode takes past the padding")
