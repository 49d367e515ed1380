"""Small decoders, in the forms that ONNX Runtime's builder and PyTorch's exporter write."""

import numpy as np
import onnx

from tests.support.building import parse_model

KV_CACHE = [{"input": "past.*", "output": "present.*"}]


def microsoft_model(graph, **weights):
    model = parse_model(graph, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def rotary_tables(positions, width):
    angles = np.arange(positions)[:, None] * 100.0 ** -np.linspace(0, 1, width // 2)
    return {"cos": np.cos(angles).astype("float32"), "sin": np.sin(angles).astype("float32")}


def block_weights(columns, depth, bits=4, block_size=32, seed=0):
    """The bytes and the scales of a MatMulNBits."""
    random, blocks = np.random.default_rng(seed), -(-depth // block_size)
    scales = random.uniform(0.5, 1.5, (columns, blocks)) * random.choice([-1, 1], (columns, blocks)) / 2**bits / 2
    return random.integers(0, 256, (columns, blocks, block_size * bits // 8), "uint8"), scales.astype("float32")


def builder_decoder():
    """Four heads on two, and a table of 64 tokens in 4 bits that its last layer shares."""
    weights = dict(
        zip(
            ("table", "table_scales", "w", "w_scales"),
            (*block_weights(64, 64), *block_weights(128, 64, seed=1)),
            strict=True,
        )
    )
    model = microsoft_model(
        """g (int64[batch, tokens] ids, int64[batch, total] mask,
              float[batch, 2, before, width] "past.key", float[batch, 2, before, width] "past.value")
            => (float[batch, tokens, 64] logits,
                float[batch, 2, total, width] "present.key", float[batch, 2, total, width] "present.value")
            <float[batch, tokens, 128] qkv> {
            count = ReduceSum<keepdims=0>(mask, ones) last = Sub(count, ones) last32 = Cast<to=6>(last)
            sizes = Shape(mask) length = Gather(sizes, one) length32 = Cast<to=6>(length)
            rows = Reshape(table, flat)
            x = com.microsoft.GatherBlockQuantized<bits=4, block_size=32>(rows, ids, table_scales)
            qkv = com.microsoft.MatMulNBits<K=64, N=128, bits=4, block_size=32, accuracy_level=4>(x, w, w_scales)
            y, "present.key", "present.value" = com.microsoft.GroupQueryAttention
                <num_heads=4, kv_num_heads=2, do_rotary=1>(qkv, "", "", "past.key", "past.value",
                last32, length32, cos, sin)
            z = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, y, gain)
            logits = com.microsoft.MatMulNBits
                <K=64, N=64, bits=4, block_size=32, accuracy_level=4>(z, table, table_scales)
        }""",
        ones=[1],
        one=1,
        flat=[64, 32],
        gain=(64,),
        **weights,
        **rotary_tables(64, 16),
    )
    return model


def spelled_out_decoder():
    """Four heads on two. Its mask is made of positions."""
    return parse_model(
        """g (float[batch, tokens, 32] x,
              float[batch, 2, before, 8] "past.key", float[batch, 2, before, 8] "past.value")
            => (float[batch, tokens, 32] y,
                float[batch, 2, total, 8] "present.key", float[batch, 2, total, 8] "present.value") {
            q0 = MatMul(x, wq) q1 = Reshape(q0, heads) q = Transpose<perm=[0, 2, 1, 3]>(q1)
            k0 = MatMul(x, wk) k1 = Reshape(k0, heads) k2 = Transpose<perm=[0, 2, 1, 3]>(k1)
            v0 = MatMul(x, wv) v1 = Reshape(v0, heads) v2 = Transpose<perm=[0, 2, 1, 3]>(v1)
            "present.key" = Concat<axis=2>("past.key", k2)
            "present.value" = Concat<axis=-2>("past.value", v2)
            k3 = Unsqueeze("present.key", two) k4 = Expand(k3, twice) k5 = Reshape(k4, repeated)
            v3 = Unsqueeze("present.value", two) v4 = Expand(v3, twice) v = Reshape(v4, repeated)
            k = Transpose<perm=[0, 1, 3, 2]>(k5) s0 = MatMul(q, k) s1 = Mul(s0, scale)
            old = Shape("past.key") first = Gather(old, axis) new = Shape(k5) end = Gather(new, axis)
            rows = Range(first, end, one) column = Unsqueeze(rows, ones) keys = Range(zero, end, one)
            sees = LessOrEqual(keys, column) mask = Where(sees, nothing, least) s = Add(s1, mask)
            p = Softmax(s) o = MatMul(p, v) o1 = Transpose<perm=[0, 2, 1, 3]>(o) o2 = Reshape(o1, joined)
            y = MatMul(o2, wq)
        }""",
        wq=(32, 32),
        wk=(32, 16),
        wv=(32, 16),
        heads=[0, 0, -1, 8],
        twice=[1, 1, 2, 1, 1],
        repeated=[0, 4, -1, 8],
        joined=[0, 0, 32],
        two=[2],
        ones=[1],
        axis=2,
        one=1,
        zero=0,
        scale=np.float32(0.35),
        nothing=np.float32(0),
        least=np.finfo("float32").min,
    )
