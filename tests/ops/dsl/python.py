"""Run a test's own source as real Python on NumPy, and trace or build the same source."""

import builtins
import math
from types import SimpleNamespace

import numpy as np

from opforge import OpSpec
from opforge.specs import Limits
from ops.plugins import load_registry
from ops.requests import canonical_op_spec, traced_op
from tests.support.building import HOST


def compute(shape, function, dtype=None):
    shape = tuple(np.atleast_1d(shape).astype(int))
    items = [function(*index) for index in np.ndindex(*shape)]
    return np.array(items, dtype or np.result_type(*items)).reshape(shape)


def _either(of_tensors, of_items):
    return lambda x, *rest, **named: (of_tensors if isinstance(x, np.ndarray) else of_items)(x, *rest, **named)


def _keeping_python_floats(function):
    return lambda *x: function(*x).item() if all(type(each) in (int, float) for each in x) else function(*x)


def _softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


NAMES = {name: getattr(np, name) for name in np.__all__ if not hasattr(builtins, name)}
NAMES |= {name: _keeping_python_floats(value) for name, value in NAMES.items() if isinstance(value, np.ufunc)}
NAMES |= {name: _either(getattr(np, name), getattr(builtins, name)) for name in ("sum", "max", "min", "any", "all")}
NAMES |= {
    "compute": compute,
    "prod": _either(np.prod, math.prod),
    "round": _either(np.round, round),
    "erf": lambda x: np.vectorize(math.erf)(x).astype(x.dtype),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: np.maximum(x, 0),
    "softplus": lambda x: np.log1p(np.exp(x)),
    "softmax": _softmax,
    "log_softmax": lambda x, axis=-1: np.log(_softmax(x, axis)),
    "logsumexp": lambda x, axis=None: np.log(np.exp(x).sum(axis)),
    "norm": np.linalg.norm,
    "l2_loss": lambda x: (x * x).sum() / 2,
    "batch_matmul": lambda x, y, adj_y=False: x @ (y.mT if adj_y else y),
    "caffe": SimpleNamespace(
        exp=lambda x, scale=1, shift=0: np.exp(shift + scale * x),
        concat=lambda *x, axis=1: np.concatenate(x, axis),
    ),
    "onnx": SimpleNamespace(
        Softmax=_softmax,
        Relu=lambda x: np.maximum(x, 0),
        Clip=np.clip,
        Reshape=np.reshape,
        Gather=lambda x, indices, axis=0: np.take(x, indices, axis),
        ReduceSum=lambda x, axes, keepdims=1: x.sum(tuple(axes), keepdims=bool(keepdims)),
        TopK=lambda x, k: (-np.sort(-x)[..., : k[0]], np.argsort(-x)[..., : k[0]]),
        Cast=lambda x, to: x.astype(to),
        Celu=lambda x: np.maximum(x, 0) + np.minimum(np.expm1(x), 0),
        LayerNormalization=lambda x, w: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w,
    ),
}


def run_as_python(source, name, *arrays, **attrs):
    scope = dict(NAMES)
    exec(source, scope)
    with np.errstate(all="ignore"):
        return scope[name](*(array.copy() for array in arrays), **attrs)


def ports(*arrays):
    return [{"shape": list(array.shape), "dtype": array.dtype.name} for array in arrays]


def traced(source, inputs, **fields):
    spec = canonical_op_spec(OpSpec(source=source, inputs=inputs, **fields), load_registry(), HOST)
    return traced_op(spec, load_registry(), Limits())


def assert_agrees(got, want):
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind == "f":
        tolerance = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-12}[want.dtype.name]
        np.testing.assert_allclose(got, want, tolerance, tolerance)
    else:
        np.testing.assert_array_equal(got, want)
