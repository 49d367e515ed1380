"""Write a custom node out in standard ops."""

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

from opforge.errors import InputError
from ops.requests import DEFAULT_OPSET
from workers.exporters.custom.script import Script, inexpressible, replay
from workers.exporters.custom.sizes import Sizes, needs_sizes
from workers.exporters.custom.traces import lower
from workers.graph.builder import GraphBuilder, Value
from workers.graph.custom.probes import Probes, probe, tensors_at
from workers.graph.custom.uses import Use, check_output_count
from workers.graph.model import Model
from workers.graph.rewriting import Rewriter
from workers.graph.saving import save_apart
from workers.graph.types import TensorType
from workers.verification.comparison import compare
from workers.verification.oracles import onnxruntime_run
from workers.verification.samples import sample
from workers.verification.tolerances import Tolerances

MAX_TRIED_SIZES, MAX_TRIED_ELEMENTS = 12, 2**20
# Of the other dynamic dimensions, while one is tried.
SMALL_SIZE = 6


def written_out(g: Rewriter, node: onnx.NodeProto, use: Use) -> list[onnx.NodeProto]:
    """In the default opset."""

    def rule(g: GraphBuilder, *operands: Value, **_: Any) -> list[Value]:
        probes = probe(use, operands)
        scripts = [lower(traced) for traced in probes.traces.values()]
        check_output_count(use, len(scripts[0].outputs), node.output)
        if not probes.groups and scripts[0].most_bytes > use.limits.max_tensor_bytes:
            raise inexpressible(f"as whole tensors, one step would hold {scripts[0].most_bytes} bytes at once")
        if any(_outline(each) != _outline(scripts[0]) for each in scripts):
            raise needs_sizes("it takes other steps for other sizes")
        results = _emit(g, operands, probes, scripts)
        # Only a source that reads a size can single one out.
        if probes.groups and re.search(r"\b(shape|size|len)\b", use.function.source.text):
            _check_special_sizes(use, operands, probes, scripts)
        return results

    return g.apply(rule, node)


def _outline(script: Script) -> list[Any]:
    return [line.outline for line in script.lines]


def _emit(g: GraphBuilder, operands: Sequence[Value], probes: Probes, scripts: Sequence[Script]) -> list[Value]:
    dynamic_sizes = [g.Gather(g.Shape(operands[at]), axis) for (at, axis), *_ in probes.groups]
    inputs = [each for each in operands if each.value is None]
    results = replay(g, scripts, inputs, Sizes(g, dynamic_sizes, list(probes.traces)).merged)
    for result, described in zip(results, probes.outputs, strict=True):
        result.shape = described.shape
    return results


def _check_special_sizes(use: Use, operands: Sequence[Value], probes: Probes, scripts: Sequence[Script]) -> None:
    """Small sizes trace into other steps though they mean the same, so there the results are compared."""
    model = _alone(operands, probes, scripts)
    with TemporaryDirectory() as folder:
        try:
            run = onnxruntime_run(save_apart(model, Path(folder)))
        except Exception:  # The export is then refused for this node, with the runtime's reason.
            return
        random = np.random.default_rng(0)
        for sizes in _special_sizes(use, len(probes.groups)):
            tensors = tensors_at(operands, probes.groups, sizes)
            if sum(tensor.size for tensor in tensors if tensor.value is None) > MAX_TRIED_ELEMENTS:
                continue
            arrays = [
                sample(t.shape, t.dtype, "positive", random, (0, 0)) if t.value is None else t.value for t in tensors
            ]
            # Where either one fails, no wrong answer is given.
            with suppress(RuntimeError, InputError):
                expected = use.evaluate(arrays, [tensor.value is not None for tensor in tensors])
                results = run([array for array, each in zip(arrays, tensors, strict=True) if each.value is None])
                pairs = zip(results, Tolerances(model, True).around(expected).values(), strict=True)
                if any(compare(*pair).wrong for pair in pairs):
                    break
        else:
            return
    raise needs_sizes(f"it takes other steps for the size{'s' * (len(sizes) > 1)} {' by '.join(map(str, sizes))}")


def _alone(operands: Sequence[Value], probes: Probes, scripts: Sequence[Script]) -> Model:
    g = GraphBuilder()
    copies = [g.tensor(TensorType(x.dtype, x.shape)) if x.value is None else g.constant(x.value) for x in operands]
    outputs = [g.Identity(each).name for each in _emit(g, copies, probes, scripts)]
    inputs = {x.name: TensorType(x.dtype, x.shape) for x in copies if x.value is None}
    weights = {name: each.value for name, each in g.values.items() if each.value is not None}
    return Model(inputs, g.nodes, outputs, weights, {"": DEFAULT_OPSET})


def _special_sizes(use: Use, count: int) -> Iterator[tuple[int, ...]]:
    """The least sizes, and the numbers that the source or the attrs name."""
    literals = [node.value for node in ast.walk(use.function.source.tree) if isinstance(node, ast.Constant)]
    named = {each for each in (*literals, *use.attrs.values()) if type(each) is int and each > 0}
    for size in sorted({1, 2, 3} | named)[:MAX_TRIED_SIZES]:
        rows = (tuple(size if at == place else SMALL_SIZE for at in range(count)) for place in range(count))
        yield from dict.fromkeys([(size,) * count, *rows])
