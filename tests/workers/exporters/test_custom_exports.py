"""Custom ops in standard ONNX ops. NumPy, written out by hand, is the oracle."""

# ruff: noqa: E501

import numpy as np
import onnx
import pytest

from opforge.errors import InputError
from tests.support.building import parse_model, values

X, Y, W = values((3, 4)), values((3, 4), seed=1), values((4, 5), seed=2)
IMAGE, FILTER = values((1, 2, 6, 5)), values((3, 2, 3, 2), seed=3)
WHOLE, DIVISORS = values((3, 4), "int32"), np.int32([[0, 3, -4, 7]] * 3)
PLACES = np.int64([[2, 0, 3], [1, 1, 0], [3, 2, 2]])
WINDOWS = np.lib.stride_tricks.sliding_window_view(IMAGE, (3, 2), (2, 3))
TYPES = {"float32": "float", "int32": "int32", "int64": "int64", "int8": "int8"}


def model_of(*functions):
    """The files of a model with a node for each (body, inputs' shapes and dtypes)."""
    source, ports, nodes = "", [], []
    for number, (body, inputs) in enumerate(functions):
        names = [f"in{number}_{at}" for at in range(len(inputs))]
        source += f'@maps("onnx", "F{number}")\ndef f{number}({", ".join("xyz"[: len(inputs)])}):\n    {body}\n'
        for name, (shape, dtype) in zip(names, inputs, strict=True):
            ports.append(f"{TYPES[dtype]}[{','.join(map(str, shape))}] {name}")
        nodes.append(f"out{number} = acme.F{number}({', '.join(names)})")
    outputs = ", ".join(f"out{number}" for number in range(len(functions)))
    model = parse_model(f"g ({', '.join(ports)}) => ({outputs}) {{ {' '.join(nodes)} }}")
    return {"net.onnx": model.SerializeToString(), "ops.py": source.encode()}


with np.errstate(all="ignore"):
    STATIC = [
        ("return x * tanh(log1p(exp(x)))", [X], X * np.tanh(np.log1p(np.exp(X)))),
        ("return where(x != y, atan2(x, y), trunc(x)) + x // y", [X, Y], np.arctan2(X, Y) + X // Y),
        ("return x // y + x % y + (x >> 2) + x ** 2", [WHOLE, DIVISORS], WHOLE // DIVISORS + WHOLE % DIVISORS + (WHOLE >> 2) + WHOLE**2),
        ("return where(sqrt(x) > 1, 1, 0 * x) + where(sqrt(x) >= 1, 2, 0 * x) + x.cumsum(1)", [X], X.cumsum(1) + np.float32(3) * (X > 1)),
        ("return x + onnx.ConstantOfShape([3, 4], value=[2.5])", [X], X + 2.5),
        ("return x * x - x", [WHOLE.astype("int8")], (WHOLE * WHOLE - WHOLE).astype("int8")),
        ("return x.T[::-1, 1:]", [X], X.T[::-1, 1:]),
        ("return compute((3,), lambda i: x[i, i + 1])", [X], np.diag(X, 1)),
        ("return compute((3, 2), lambda i, j: x[1, 2 * j + 1] + i)", [X], X[1, 1::2] + np.arange(3, dtype="float32")[:, None]),
        ("return compute((2, 3), lambda i, j: x[j, 0])", [X], np.tile(X[:, 0], (2, 1))),
        ("return compute((3, 4), lambda i, j: x[i, j - 1] if j > 0 else 0.5)", [X], np.pad(X[:, :-1], ((0, 0), (1, 0)), constant_values=0.5)),
        ("return compute((3, 3), lambda i, j: x[i, y[i, j]])", [X, PLACES], np.take_along_axis(X, PLACES, 1)),
        ("return compute((3, 3, 5), lambda i, j, k: x[y[i, j], k])", [W, PLACES], W[PLACES]),
        ("return compute((3, 5), lambda i, j: sum(x[i, r] * y[r, j] for r in range(4)))", [X, W], X @ W),
        ("return compute((3, 3), lambda i, j: max(abs(x[i, r] - y[j, r]) for r in range(4)))", [X, Y], abs(X[:, None] - Y).max(2)),
        ("return compute((), lambda: sum(x[i, j] * y[i, j] for i in range(3) for j in range(4)))", [X, Y], np.sum(X * Y)),
        (
            "return compute((1, 3, 4, 4), lambda n, o, i, j: sum(x[n, c, i + a, j + b] * y[o, c, a, b] for c in range(2) for a in range(3) for b in range(2)))",
            [IMAGE, FILTER],
            np.einsum("nchwij,ocij->nohw", WINDOWS, FILTER),
        ),
        ("return x.reshape(2, 6).prod(axis=0) / x.size", [X], X.reshape(2, 6).prod(0) / 12),
        ("return cumprod(x, axis=1) + caffe.power(x, power=2, shift=1) + squared_difference(x, y)", [X, Y], X.cumprod(1) + (X + 1) ** 2 + (X - Y) ** 2),
        ("return onnx.Softmax(batch_matmul(x, y, adj_y=True) / 9, axis=0)", [X, Y], np.exp(X @ Y.T / 9) / np.exp(X @ Y.T / 9).sum(0)),
    ]  # fmt: skip


@pytest.mark.parametrize("to", ["onnx", "openvino"])
def test_a_function_exports_to_standard_ops(forge, to):
    files = model_of(*((body, [(a.shape, a.dtype.name) for a in arrays]) for body, arrays, _ in STATIC))
    built = forge.files(files, to=to, verify=False)
    for got, (body, _, want) in zip(built(*(a for _, arrays, _ in STATIC for a in arrays)), STATIC, strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-5, err_msg=body, strict=True)
    if to == "onnx":
        assert [each.domain for each in onnx.load(built.folder / "model.onnx").opset_import] == [""]


@pytest.mark.parametrize(
    ("body", "shapes", "op_types"),
    [
        ("return x * sigmoid(x)", [IMAGE.shape], ["Sigmoid", "Mul"]),
        (
            "return compute((3, 5), lambda i, j: sum(x[i, r] * y[r, j] for r in range(4)))",
            [X.shape, W.shape],
            ["MatMul"],
        ),
    ],
)
def test_simple_functions_give_simple_graphs(forge, body, shapes, op_types):
    built = forge.files(model_of((body, [(shape, "float32") for shape in shapes])), to="onnx", opset=11)
    assert [node.op_type for node in onnx.load(built.folder / "model.onnx").graph.node] == op_types


def test_an_index_from_data_is_checked_in_an_export(forge):
    body = "return compute((3, 3), lambda i, j: x[i, y[i, j]])"
    built = forge.files(model_of((body, [((3, 4), "float32"), ((3, 3), "int64")])), to="onnx")
    assert built.manifest.verification.status == "passed"
    # In the flattened tensor, this would be the next row's first element.
    with pytest.raises(Exception, match="out of data bounds"):
        built(X, np.where(np.eye(3)[0][:, None] > 0, 4, PLACES))


def attention(q, k, v):
    weights = np.exp(q @ k.mT / np.sqrt(np.float32(k.shape[1])))
    return weights / weights.sum(-1, keepdims=True) @ v


DYNAMIC = [
    ("return x - x.mean(axis=1, keepdims=True)", ["N,M"], lambda x: x - x.mean(1, keepdims=True)),
    ("assert 0 < len(x) < 10**9 and x.shape == y.shape; return x - y if x.size else x", ["N,M", "N,M"], np.subtract),
    ("return x.reshape(-1, 2)[::-1]", ["N,M,4"], lambda x: x.reshape(-1, 2)[::-1]),
    ("return compute(((x.shape[0] + 1) // 2, 3), lambda i, j: x[2 * i, j] * i)", ["M,3"], lambda x: x[::2] * np.arange(len(x[::2]), dtype="float32")[:, None]),
    ("return compute((len(x), len(y)), lambda i, j: sum((x[i, r] - y[j, r]) ** 2 for r in range(3)))", ["N,3", "M,3"], lambda x, y: ((x[:, None] - y) ** 2).sum(2)),
    ("w = exp(einsum('bik,bjk->bij', x, y) / y.shape[1] ** 0.5); return w / w.sum(axis=-1, keepdims=True) @ z", ["N,L,2", "N,M,2", "N,M,3"], attention),
]  # fmt: skip


@pytest.mark.parametrize("to", ["onnx", "openvino"])
def test_open_dimensions_stay_open(forge, to):
    files = model_of(*((body, [(shape.split(","), "float32") for shape in shapes]) for body, shapes, _ in DYNAMIC))
    built = forge.files(files, to=to, verify=False)
    for sizes in ({"N": 1, "M": 1, "L": 3}, {"N": 3, "M": 7, "L": 2}):
        inputs = [
            [values([int(sizes.get(n, n)) for n in each.split(",")]) for each in shapes] for _, shapes, _ in DYNAMIC
        ]
        for got, arrays, (body, _, want) in zip(
            built(*(a for each in inputs for a in each)), inputs, DYNAMIC, strict=True
        ):
            np.testing.assert_allclose(got, want(*arrays), 1e-4, 1e-5, err_msg=body, strict=True)


BY_SIZE = {
    "x if len(x) < 5000 else -x": lambda x: x if len(x) < 5000 else -x,
    "-x if len(x) == 4 * 8 else x + 1": lambda x: -x if len(x) == 32 else x + 1,
    "-x if 200 < len(x) < 210 else x + 1": lambda x: -x if 200 < len(x) < 210 else x + 1,
    "-x if len(x) % (10 * 100) else x + 1": lambda x: -x if len(x) % 1000 else x + 1,
    "x * (1 + (x.shape == (7 * 7,)))": lambda x: x * (1 + (len(x) == 49)),
    "x / (len(x) - 1) if len(x) > 1 else x": lambda x: x / (len(x) - 1) if len(x) > 1 else x,
    "x * max(len(x), 2)": lambda x: x * max(len(x), 2),
    "x[:4096] + 1": lambda x: x[:4096] + 1,
    "x * min(len(x), 300)": lambda x: x * min(len(x), 300),
}


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_a_source_may_branch_on_a_dynamic_size(forge, to):
    files = model_of(*((f"return {body}", [(["N"], "float32")]) for body in BY_SIZE))
    built = forge.files(files, to=to, dims={"N": {"max": 6000}} if to == "native" else None)
    for x in map(values, (1, 2, 32, 49, 205, 1000, 6000)):
        for got, (body, want) in zip(built(*[x] * len(BY_SIZE)), BY_SIZE.items(), strict=True):
            np.testing.assert_allclose(got, want(x), 1e-6, err_msg=body, strict=True)


@pytest.mark.parametrize(
    ("body", "shape", "code", "words"),
    [
        ("return x.astype('int32') << x.astype('int32')", "4", "unsupported_ops", "shift must be a constant"),
        ("return compute((40000,), lambda i: max(x[i] - x[j] for j in range(40000)))", "40000", "unsupported_ops", "6400000000 bytes"),
    ],
)  # fmt: skip
def test_what_cannot_be_said_is_refused_with_the_reason(forge, body, shape, code, words):
    with pytest.raises(InputError) as refusal:
        forge.files(model_of((body, [(shape.split(","), "float32")])), to="onnx")
    assert (refusal.value.code, words in refusal.value.message) == (code, True), refusal.value.message
    assert refusal.value.details["nodes"][0]["type"] == "acme.F0"
