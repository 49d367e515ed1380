"""Small networks, and ways to verify an artifact that has a fault."""

import io
from contextlib import nullcontext
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from opforge.specs import Verify
from tests.support.building import parse_model
from tests.support.passes import as_read
from workers.verification.models import ModelCheck
from workers.verification.oracles import find_oracle


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def with_sample(forge, model, inputs, outputs, **options):
    arrays = {f"input_{n}": a for n, a in enumerate(inputs)} | {f"output_{n}": a for n, a in enumerate(outputs)}
    files = {"net.onnx": model.SerializeToString(), "sample.npz": npz(**arrays)}
    return forge.files(files, **options).manifest.verification


def classifier(ending="y = Softmax(logits)", bias=0.0, gain=1.0, **weights):
    text = f"""g (float[1,3,12,12] x) => (y) {{
        a = Conv<pads=[1,1,1,1]>(x, w1, b1) b = Relu(a) c = Conv<pads=[1,1,1,1], strides=[2,2]>(b, w2, b2) d = Relu(c)
        e = GlobalAveragePool(d) f = Flatten(e) logits = Gemm(f, w3, b3) {ending} }}"""
    w3 = np.random.default_rng(3).standard_normal((8, 4)).astype("float32") * gain
    sizes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "b2": (8,)}
    return parse_model(text, **sizes, w3=w3, b3=np.float32([bias, 0.1, -0.2, 0.3]), **weights)


def quantised_classifier(bias=0.0, layers=4, gain=4):
    """int8 from port to port. A large `bias` makes it sure of its first class."""
    random, weights, nodes = np.random.default_rng(4), {}, "r0 = DequantizeLinear(x, step, zero)"
    for n in range(layers):
        weights[f"w{n}"] = random.integers(-127, 128, (8, 8 if n else 3, 3, 3), "int8")
        weights[f"b{n}"] = random.standard_normal(8).astype("float32") / 4
        nodes += f""" k{n} = DequantizeLinear(w{n}, weight_step) c{n} = Conv<pads=[1,1,1,1]>(r{n}, k{n}, b{n})
            q{n} = QuantizeLinear(c{n}, step, low) r{n + 1} = DequantizeLinear(q{n}, step, low)"""
    text = f"""g (int8[1,3,12,12] x) => (y) {{ {nodes} e = GlobalAveragePool(r{layers}) f = Flatten(e)
        logits = Gemm(f, w, b) p = Softmax(logits) y = QuantizeLinear(p, output_step, low) }}"""
    steps = {"step": np.float32(1 / 64), "weight_step": np.float32(1 / 400), "output_step": np.float32(1 / 256)}
    last = {"w": gain * random.standard_normal((8, 2)).astype("float32"), "b": np.float32([bias, 0])}
    return parse_model(text, **weights, **steps, **last, zero=np.int8(0), low=np.int8(-128))


def detector(least):
    """It keeps the five best boxes that score over `least`."""
    text = """g (float[1,3,12,12] x) => (y) {
        a = Conv<pads=[1,1,1,1]>(x, w1, b1) b = Relu(a) c = Conv<pads=[1,1,1,1], strides=[2,2]>(b, w2, b2)
        d = Reshape(c, rows) corners, logits = Split<axis=1>(d, parts) boxes = Transpose<perm=[0,2,1]>(corners)
        scores = Sigmoid(logits) kept = NonMaxSuppression(boxes, scores, most, overlap, least)
        chosen = Gather<axis=1>(kept, last) y = Gather<axis=2>(d, chosen) }"""
    sizes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (5, 8, 3, 3), "b2": (5,)}
    limits = {"most": [5], "overlap": np.float32([0.5]), "least": np.float32([least])}
    return parse_model(text, **sizes, **limits, rows=[1, 5, 36], parts=[4, 1], last=2)


def verified(forge, proto, run, sample=None):
    model, scratch = as_read(forge, proto), Path(mkdtemp(dir=forge.root))

    def rebuild(probe):
        return nullcontext(find_oracle(probe, Path(mkdtemp(dir=scratch))).run)

    return ModelCheck(model, model, True, sample, rebuild, scratch).verify(lambda: nullcontext(run), Verify())
