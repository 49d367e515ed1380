"""A vision transformer as PyTorch exports it."""

from collections.abc import Mapping

import numpy as np
import onnx

from benchmarks.classifiers import IMAGE
from benchmarks.networks import Network

HEAD_WIDTH = 64


def vision_transformer(state: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """From a state dict with the names of Hugging Face's ViTForImageClassification."""
    net = Network(*IMAGE)
    *_, tokens, width = state["vit.embeddings.position_embeddings"].shape

    def weights(name: str) -> list[str]:
        return [net.constant(state[f"{name}.{part}"]) for part in ("weight", "bias")]

    def reshaped(x: str, *shape: int) -> str:
        return net.op("Reshape", x, net.constant(np.array(shape)))

    def linear(x: str, name: str) -> str:
        product = net.op("MatMul", x, net.constant(state[f"{name}.weight"].T))
        return net.op("Add", product, net.constant(state[f"{name}.bias"]))

    def norm(x: str, name: str) -> str:
        return net.op("LayerNormalization", x, *weights(name), epsilon=1e-12)

    def attention(x: str, name: str) -> str:
        query, key, value = (
            net.op("Transpose", reshaped(linear(x, f"{name}.attention.{part}"), 1, tokens, -1, HEAD_WIDTH), perm=order)
            for part, order in (("query", [0, 2, 1, 3]), ("key", [0, 2, 3, 1]), ("value", [0, 2, 1, 3]))
        )
        scores = net.op("Mul", net.op("MatMul", query, key), net.constant(np.array(HEAD_WIDTH**-0.5, "float32")))
        heads = net.op("Transpose", net.op("MatMul", net.op("Softmax", scores), value), perm=[0, 2, 1, 3])
        return linear(reshaped(heads, 1, tokens, width), f"{name}.output.dense")

    projection = "vit.embeddings.patch_embeddings.projection"
    patches = net.op("Conv", "x", *weights(projection), strides=state[f"{projection}.weight"].shape[2:])
    x = net.op("Transpose", reshaped(patches, 1, width, -1), perm=[0, 2, 1])
    x = net.op("Concat", net.constant(state["vit.embeddings.cls_token"]), x, axis=1)
    x = net.op("Add", x, net.constant(state["vit.embeddings.position_embeddings"]))
    for layer in range(sum(name.endswith("layernorm_before.weight") for name in state)):
        name = f"vit.encoder.layer.{layer}"
        x = net.op("Add", attention(norm(x, f"{name}.layernorm_before"), f"{name}.attention"), x)
        hidden = net.op("Gelu", linear(norm(x, f"{name}.layernorm_after"), f"{name}.intermediate.dense"))
        x = net.op("Add", linear(hidden, f"{name}.output.dense"), x)
    first = net.op("Gather", norm(x, "vit.layernorm"), net.constant(np.array(0)), axis=1)
    return net.ending_in(net.op("Gemm", first, *weights("classifier"), transB=1))
