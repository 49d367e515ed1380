"""Function bodies over the inputs below. An expression stands for a function that returns it."""

# ruff: noqa: E501

import numpy as np

from tests.support.building import values

INPUTS = {
    "x": values((4, 6), seed=1),
    "y": values((6, 5), seed=2),
    "v": values((6,), seed=3),
    "t": values((2, 3, 4, 6), seed=4),
    "n": values((4, 6), "int32", seed=5),
    "u": values((6,), "uint8", seed=6),
    "h": values((4, 6), "float16", seed=7),
    "d": values((6,), "float64", seed=8),
    "k": np.array([3, 0, -1, 2, -4]),
    "m": values((6,), "bool", seed=9),
    "lengths": np.array([0, 6, 3, 1], "int32"),
}

OPERATORS = """
x + v * 2 - 1 / x
-x ** 2 + 2 ** -x + abs(x) ** 0.5
x // 0.3 + x % -0.7
n // 7 + n % -5 + -n // -3
n / 4
n * 0.5
n + u
u * 3 + 200
x * d
h * 0.1 + h / 3
h * x
(n & 12 | 3 ^ ~n) << 2 >> 1
(x > 0) & ~m | (x <= v) ^ m
(m + m) * m
m * 2.5 * x[0].sum().astype("float64")
(x > 0) * x + (n == 3)
u > 300
(u != -1) & (n < 2 ** 40)
n ** 2 + 2 ** (u % 5).astype("int32")
x * (7 // 2 + -7 % 3 + 2 ** -1 + True)
x @ y
t @ y
v @ y + (x @ v).sum() + v @ v
n @ n.T
h @ h.T
x * float32(0.1) + x.dtype.type(2)
x.astype("int32") + x.astype(int8) + x.astype(bool)
n.astype(x.dtype) + finfo(x.dtype).eps
"""

FUNCTIONS = """
tanh(x) + sigmoid(x) + erf(x) + exp(-x) + expm1(x / 9)
log(abs(x)) + log1p(abs(x)) + log2(abs(x)) + log10(abs(x)) + exp2(x)
sin(x) + cos(x) + arctan(x) + arctan2(x, v) + sinh(x) - cosh(x) + arcsinh(x)
sqrt(x)
arccos(x / 4) + arcsin(x / 4) + arctanh(x / 5) + tan(x / 4) + arccosh(abs(x) + 1)
floor(x) + ceil(x * 2) + trunc(x) + rint(x) + sign(x) + round(x, 1)
floor(log2(compute((40,), lambda i: 2.0 ** (i - 20))))
exp(n / 60) + sqrt(abs(n))
rsqrt(abs(x)) + square(x) + reciprocal(x) + hypot(x, v) + logaddexp(x, v) + softplus(x) + relu(x)
clip(x, -1, v.max()) + x.clip(0, None) + maximum(x, v) + minimum(0, x) + fmod(x, 1.5)
where(x > v, x, 0) + where(m, 1, n)
isnan(sqrt(x)) | isinf(1 / floor(x)) & logical_xor(m, isfinite(x))
minimum(x, ceil(inf)) * floor(1e30) / 1e30
x / sqrt(x.shape[-1]) * pi + x.ndim + x.size + len(x)
sum(x)
sum(t, axis=(0, -1), keepdims=True) + t.sum(1, keepdims=True).max() + sum(x, 0).min()
n.sum(axis=0) + m.sum() + prod(n[:2], axis=0)
u.sum()
h.sum(axis=1) + h.mean()
mean(x, axis=1) + x.var(axis=1, ddof=1) + std(x, axis=-1) + norm(x, axis=1) + logsumexp(x, 1)
n.mean(0)
max(x, axis=0) - min(t, axis=(0, 1, 2)) + amax(x, 0) + x.prod(0)
any(x > 3, axis=0) | all(x > -3, axis=0) & m.any() & ~m.all()
argmax(x, axis=1) + x.argmin(1) + argmax(t)
softmax(x, axis=0) + log_softmax(x)
cumsum(x, 1) + cumprod(x, axis=1)
n.cumsum()
einsum("bhij,jk->bhki", t, y) + einsum("ii", x[:, :4])
einsum("...j,j", t, v) + dot(x, v) + outer(v, v)[0, :4]
((x[:, None] - x[None]) ** 2).sum(-1) + (x[:, :, None] * y[None, :, :4]).sum(1)
sum(x[i] * (i + 1) for i in range(4)) + sum([v, v, 1])
l2_loss(x) + caffe.exp(x, scale=0.5, shift=1) + batch_matmul(x, x, adj_y=True)[:, :1]
caffe.concat(x, x * 2, axis=0)
compute((4,), lambda i: sum(caffe.exp(x[i, r], scale=0.5) for r in range(6)))
"""

ONNX = """
onnx.Softmax(x * 2, axis=0) + onnx.Relu(x) + onnx.Clip(x, 0, 1.5) + onnx.Celu(x)
onnx.Reshape(x, [3, -1])
onnx.Gather(x, k, axis=0)
onnx.ReduceSum(t, axes=[1, 2], keepdims=0)
onnx.TopK(x, [2])[1]
onnx.Cast(x, to=int32)
onnx.LayerNormalization(x, v)
compute((4,), lambda i: onnx.Relu(x[i, i]))
compute((4,), lambda i: onnx.Celu(x[i, i]) + caffe.exp(x[i, 0]))
"""

SHAPES = """
x.T[::-1, 1:] + x[-1, -2] + x[:3, 0]
t[1, ..., None, -5::2]
t[:, 1:100, -3:-1, 4:1:-1]
x[k] + x[k[0]]
t[:, [0, 2], :, [-1, 1]]
t[0, :, k, 1:3]
x[k[:, None], [1, 2]]
x[arange(4), arange(4) + 1]
x[4:, :]
t.reshape(-1, 8) + reshape(x, (3, 8))[1]
(t * 2).transpose(0, 3, 1, 2).reshape(2, 6, -1).swapaxes(0, -1)
transpose(t, (1, 0, 3, 2)).mT.ravel()
moveaxis(t, 1, -1)[0] + expand_dims(x, -1) + squeeze(x[None, :, :, None], 0)
concatenate([x, n.astype("float16"), x[:1]], axis=0)
stack([v, -v, v * v], axis=-1)
split(x, 3, axis=1)[1] + split(x, [1, 3], 1)[1]
tile(v, (2, 2)) + repeat(v, 2) + tile(x, (1, 2))[0]
roll(x, 2, axis=1) + flip(x, 0) + roll(x, -7) + broadcast_to(v, (4, 6))
pad(x, ((1, 0), (2, 3)), constant_values=1.5)
pad(x, 5, "reflect") + pad(x, 5, "edge") + pad(x, 5, "wrap") + pad(x, 5, "symmetric")
tril(x, 1) - triu(x) + eye(4, 6, 1, dtype=x.dtype)
take(x, k, axis=0)[:4] + take_along_axis(x, lengths[:, None] % 6, 1)
zeros_like(x) + ones((6,), "float32") + full((4, 1), 2.5, x.dtype) + array([1, 2, 3, 4, 5, 6], dtype=x.dtype)
arange(1, 18, 3) * v + linspace(0, 1, 6, dtype="float64")
"""

INDICES = """
compute((4, 5), lambda i, j: sum(x[i, r] * y[r, j] for r in range(6)))
compute((5, 4), lambda j, i: sum([y[r, j] * x[i][r] for r in range(x.shape[1])]))
compute((2, 3, 4, 4), lambda *i: sum(t[i[0], i[1], i[2], r] * x[i[3], r] for r in range(6)))
compute((3, 2, 5), lambda c, b, j: sum(t[b, c, s, r] * y[r, j] * 2 for s in range(4) for r in range(6)))
compute((*t.shape[:-1], 3), lambda *i: t[(*i[:-1], 2 * i[-1] + 1)])
compute(t.shape, lambda *i: t[i] * i[-1] + i[0] / 3)
compute((), lambda: x[0, 0] + max(v[r] for r in range(6)))
compute(6, lambda i: v[-1 - i] + v[(i - 2) % 6] + v[i // 2] + v[abs(i - 3)] + v[(i * i) % 5] + v[i ^ 1])
compute((6,), lambda i: (i - 3) // 2 + (i - 3) % -4 + 7 // (i + 1) + 2 ** i)
compute((6,), lambda i: i / 4 + 2 ** -i)
compute((6,), lambda i: v[i - 1] if i > 0 else 0)
compute((6,), lambda i: 0 if i == 0 or i == 5 else v[i - 1] + v[i + 1])
compute((6,), lambda i: v[i + 1] if i != 5 and v[i + 1] > 0 else -1.0)
compute((6,), lambda i: not (i < 2 or v[i - 2] < 0))
compute((6,), lambda i: (i and v[i - 1]) or 2.5)
compute((12,), lambda i: v[i // 2] if i % 2 else v[i - 6] if i >= 6 else 1)
compute((4, 6), lambda i, j: x[max(i - 1, 0), min(j + 2, 5)] + x[clip(i + j - 3, 0, 3), j])
compute((9,), lambda i: v[int(i * 0.6)] + v[round(i / 2)] + v[int(floor((i + 0.5) * 6 / 9))])
compute((6,), lambda i: 1.0 if v[i] > 0 else 0.5 if v[i] > -1 else 0)
compute((6,), lambda i: max(0, sqrt(v[i])) + min(v[i], 1, x[0, i]))
compute((6,), lambda i: max(sqrt(v[i]), 0))
compute((6,), lambda i: v[i] if i in (1, 4) else -v[i] if i not in range(2) else 0)
compute((6,), lambda i: sum(v[r] for r in range(i + 1)) + prod(v[r] for r in range(i, 6)))
compute((6,), lambda i: sum(v[r] * v[i - r] for r in range(6) if r <= i))
compute((6,), lambda i: max(v[r] for r in range(max(i - 1, 0), min(i + 2, 6))))
compute((6,), lambda i: sum(v[r] for r in range(5, i, -2)) + sum(v[r] for r in range(1, 6, 2)))
compute((6,), lambda i: max((v[r] for r in range(i) if v[r] > 0), default=-1))
compute((4, 6), lambda i, j: sum(x[i + a, j + b] for a in (-1, 0, 1) for b in range(-1, 2) if 0 <= i + a < 4 if 0 <= j + b < 6))
compute((4, 6), lambda i, j: sum((x[i + a - 2, j + b - 2] if 0 <= i + a - 2 < 4 and 0 <= j + b - 2 < 6 else 0) * y[a, b] for a in range(5) for b in range(5)))
compute((2, 3), lambda i, j: max(x[min(2 * i + a, 3), max(2 * j - b, 0)] for a in range(4) for b in range(4)))
compute((4,), lambda i: sum(v[i + r] for r in range(3)) / sum(1 for r in range(6) if r > i))
compute((6,), lambda i: sum(v[i + r] for r in range(3)) if i < 4 else 0)
compute((4,), lambda i: sum(sum(t[a, b, i, 0] for b in range(a + 1)) * max(t[a, 0, i]) for a in range(2)))
compute((4,), lambda i: sum(w * v[i + r] for r, w in enumerate((0.25, 0.5, 0.25))))
compute((4,), lambda i: sum([1, -2, 1][r] * v[i + r] for r in range(3)) * (1, 2.5, 3, 4, 5)[i])
compute((4,), lambda i: sum(a * b for a, b in zip(x[i], reversed(v))) + sum((x, y)[r][i, 0] for r in range(2)))
compute((4, 4), lambda i, j: sum(x[i] * x[j]) + (x[i, j : j + 3] @ v[:3]) + t[0, :, i].max())
compute((4,), lambda i: sum(x[i, r] > 0 for r in range(6)) + sum(n[i, r] for r in range(6)))
compute((4,), lambda i: any(x[i, r] > 3 for r in range(6)) and not all(n[i, r] < 50 for r in range(6)))
compute((4,), lambda i: sum(h[i, r] * 0.5 for r in range(2)) + h[i, 0] * h[i, 1] / 3)
compute((5, 6), lambda i, j: x[k[i], j] + v[k[i] + 1])
compute((4,), lambda i: v[lengths[i]] if lengths[i] < 6 else 0)
compute((4,), lambda i: v[min(max(n[i, 0], 0), 5)] + v[int(abs(x[i, 0])) % 6])
compute((4,), lambda i: sum(x[i, r] for r in range(lengths[i])))
compute((4,), lambda i: x[i, min(r for r in range(6) if x[i, r] == max(x[i]))])
compute((4,), lambda i: sum(x[i, r] for r in range(0)) + x[i, 0] * prod(x.shape) * sum(r for r in range(4)))
"""

STATEMENTS = [
    """
    *batch, (rows, columns) = *t.shape[:2], t.shape[2:]
    first, *rest = [t[0], t[1], t[0] * 2]
    shape = list(batch[1:]) + [1] * 2
    shape[-1] = rows * columns
    shape.append(1)
    return (first + rest[-1]).reshape(shape)
    """,
    """
    total: float = 0
    for step, scale in enumerate([1, 0.5, 0.25, 8], 1):
        if step == 2:
            continue
        elif step > 3:
            break
        total = total + x ** step * scale
    else:
        total = 0
    assert x.ndim == 2 and x.dtype == "float32" and x.dtype != float16, "never"
    if x.shape != (4, 6) or v is None:
        raise ValueError(f"never {x.shape}")
    return total
    """,
    """
    z = x * 2
    z += v
    z *= d
    return z
    """,
    """
    def piece(value, low=-1, *, high=2):
        if value < low:
            return low
        if value > high:
            if value > 3:
                return 0
            value = value / 2
        elif value > 1:
            value = -value
        return value * 3
    return compute(x.shape, lambda i, j: piece(x[i, j], high=2.5))
    """,
    """
    def blur(i, j):
        total, count = 0.0, 0
        for a in range(i - 1, i + 2):
            if a < 0 or a >= 4:
                continue
            for b in (j - 1, j, j + 1):
                if 0 <= b < 6:
                    total += x[a, b]
                    count += 1
        return total / count
    return compute(x.shape, blur)
    """,
    """
    def first_positive(i):
        found = -1
        for r in range(6):
            if x[i, r] > 1:
                found = r
                break
        for r in range(i):
            if v[r] > 2:
                return 100
        return found
    return compute((4,), first_positive)
    """,
    """
    flat = t.reshape(4, 36)
    def row(i, j):
        total, peak = 1, -inf
        for r in range(36):
            term = flat[i, r] * flat[j, r]
            if r != 3:
                total -= term
            peak = max(peak, term)
        return total + peak
    return compute((4, 4), row)
    """,
    """
    def squared(i):
        z = v[i] / 9
        for _ in range(12):
            z = z * z + z * 0.5
        return z + v[i]
    return compute((6,), squared)
    """,
    """
    twice = lambda f: lambda z: f(f(z))
    low, high = (v, -v) if x[0, 0] > 0 else (-v, v)
    return twice(tanh)(low) - high * divmod(7, -2)[1]
    """,
]

GROUPS = {
    "operators": OPERATORS,
    "functions": FUNCTIONS,
    "onnx": ONNX,
    "shapes": SHAPES,
    "indices": INDICES,
}
BODIES = {name: [f"\n    return {line}" for line in text.strip().splitlines()] for name, text in GROUPS.items()}
BODIES["statements"] = STATEMENTS
