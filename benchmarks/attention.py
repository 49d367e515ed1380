"""Networks with attention against the peers, and a .pt2 against the same model through ONNX."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks import contenders, harness, networks
from benchmarks.model_cases import Network, made_with_torch
from benchmarks.models import REST_SECONDS, THREADS, speed_table

TOKENS, WIDTH, HEADS = 2048, 768, 12
SHAPES = {
    "ViT-B16": (1, 3, 224, 224),
    "Whisper-tiny": (1, 80, 3000),
    "MiniLM-L6": (1, 128),
    "ResNet-50": (1, 3, 224, 224),
}


def attention_layer(is_causal: bool) -> onnx.ModelProto:
    """With its four projections, spelled out."""
    net = networks.Network(1, TOKENS, WIDTH)

    def projected(order: list[int]) -> str:
        x = net.op("MatMul", "x", net.weights(WIDTH, WIDTH))
        return net.op("Transpose", net.op("Reshape", x, net.constant(np.array([1, TOKENS, HEADS, -1]))), perm=order)

    query, key, value = map(projected, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    scores = net.op("Mul", net.op("MatMul", query, key), net.constant(np.array((WIDTH // HEADS) ** -0.5, "float32")))
    if is_causal:
        scores = net.op("Add", scores, net.constant(np.triu(np.full((1, 1, TOKENS, TOKENS), -np.inf, "float32"), 1)))
    heads = net.op("Transpose", net.op("MatMul", net.op("Softmax", scores), value), perm=[0, 2, 1, 3])
    joined = net.op("Reshape", heads, net.constant(np.array([1, TOKENS, WIDTH])))
    return net.ending_in(net.op("MatMul", joined, net.weights(WIDTH, WIDTH)))


def _against_onnx(folder: Path) -> None:
    times_on = (f"time on {n} thread{'s' * (n > 1)}" for n in THREADS)
    harness.print_header("A .pt2, over the same model through ONNX", "network", *times_on)
    for name, shape in SHAPES.items():
        bundles, random = (
            {kind: harness.convert([folder / f"{name}.{kind}"]) for kind in ("pt2", "onnx")},
            np.random.default_rng(0),
        )
        inputs, cells = (
            [random.integers(1000, 20000, shape) if len(shape) == 2 else random.random(shape, "float32")],
            [],
        )
        for threads in THREADS:
            runs = {kind: contenders.opforge(bundle, inputs, threads) for kind, bundle in bundles.items()}
            (got,), (want,) = (run() for run in runs.values())
            np.testing.assert_allclose(got, want, 1e-3, 1e-3 * np.abs(want).max())
            times = harness.time_in_turns(runs, turns=5, rest=REST_SECONDS * (threads > 1))
            cells.append(f"{times['pt2'] / times['onnx']:.2f}")
        harness.print_row(name, *cells)


def main() -> None:
    folder = made_with_torch("encoders")
    cases = [
        Network(name, partial(onnx.load, folder / f"{name}.onnx"), {"x": SHAPES[name]}) for name in list(SHAPES)[:2]
    ]
    for name, is_causal in (("2,048 tokens", False), ("2,048 tokens, causal", True)):
        cases.append(Network(name, partial(attention_layer, is_causal), {"x": (1, TOKENS, WIDTH)}))
    with tempfile.TemporaryDirectory() as scratch:
        speed_table("Attention", cases, Path(scratch), turns=5)
    _against_onnx(folder)
