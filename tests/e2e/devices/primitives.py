"""A graph with each primitive of a GPU at each dtype, on every pair of awkward values, and what NumPy makes of it."""

import math
import tempfile
from pathlib import Path

import numpy as np

from opforge.graph import Call, Graph, Tensor
from opforge.loader import Bundle
from opforge.plugin import Definition
from opforge.specs import BuildOptions
from ops.backends.gpu.primitives import COMPARISONS, LIBRARY, OF_FLOATS, OF_INTEGERS
from ops.library import tensors
from ops.library.computes import elementwise, primitive
from tests.support.building import HOST, assert_identical, ulps
from tests.support.references import awkward, squared_difference


def _integer_power(x, y):
    def exact(base, exponent):
        return pow(base, abs(exponent), 2**64) if exponent >= 0 or abs(base) == 1 else 0

    return np.array([[exact(int(a), int(b)) for b in y] for a in x[:, 0]], "uint64").astype(x.dtype)


def _saturated(x, dtype):
    """Narrow types wrap from int32. The upper limit is the last float below it."""
    limits, x = np.iinfo(dtype if np.dtype(dtype).itemsize >= 4 else "int32"), x.astype(np.result_type(x, "float32"))
    top = np.nextafter(np.array(limits.max + 1.0, x.dtype), np.array(0, x.dtype))
    return np.nan_to_num(x).clip(limits.min, top).astype(limits.dtype).astype(dtype)


UNARY = {name: getattr(np, name) for name in ("abs", "ceil", "floor", "invert", "isnan", "negative", "rint", "sign")}
UNARY |= {name: getattr(np, name) for name in ("square", "trunc", *set(LIBRARY) - {"erf"})}
UNARY |= {"erf": np.vectorize(math.erf), "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x.astype("longdouble")))}
BINARY = {name: getattr(np, name) for name in ("add", "atan2", "floor_divide", "fmod", "mod", "multiply", "subtract")}
BINARY |= {name: getattr(np, name) for name in (*COMPARISONS, "bitwise_and", "bitwise_or", "bitwise_xor")}
BINARY |= {
    "divide": lambda x, y: x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y,
    "left_shift": np.left_shift,
    "maximum": lambda x, y: np.where(x == y, y, np.maximum(x, y)),
    "minimum": lambda x, y: np.where(x == y, y, np.minimum(x, y)),
    "power": lambda x, y: (
        np.power(*map(np.array, np.broadcast_arrays(x, y))) if x.dtype.kind == "f" else _integer_power(x, y)
    ),
    "right_shift": np.right_shift,
    "squared_difference": squared_difference,
}
APPROXIMATE = {*LIBRARY, "atan2", "power", "sigmoid"} - {"sqrt"}
CASTS = ("bool", "uint8", "int32", "uint64", "float16", "float32")


def _rows(dtype):
    """Each a name, a compute, its inputs, the result, and whether that is a float64 one to come close to."""
    x, is_float = awkward(dtype), "float" in dtype
    for name, reference in sorted({**UNARY, **BINARY}.items()):
        if name in (OF_FLOATS if is_float else OF_INTEGERS):
            arrays, is_close = [x] if name in UNARY else [x[:, None], x], is_float and name in APPROXIMATE
            result = "bool" if name in (*COMPARISONS, "isnan") else dtype

            def compute(*operands, name=name, result=result):
                return elementwise(lambda *values: primitive(name, *values, dtype=result), *operands)

            if is_close:
                want = reference(*(each.astype("float64") for each in arrays)).astype("float64")
            else:
                want = x if not is_float and name == "rint" else reference(*arrays).astype(result)
            yield name, compute, arrays, result, want, is_close
    for result in sorted(set(CASTS) - {dtype}):
        want = _saturated(x, result) if is_float and "int" in result else x.astype(result)
        yield f"cast to {result}", lambda x, result=result: tensors.cast(x, result), [x], result, want, False


@np.errstate(all="ignore")
def build_primitives(forge, target, dtypes):
    """The bundle's folder, its inputs, and a name, a result and its exactness for each output."""
    inputs, calls, wanted = {}, [], []
    for dtype in dtypes:
        for name, compute, arrays, result, want, is_close in _rows(dtype):
            ports = [inputs.setdefault((dtype, a.shape), (Tensor("x", a.shape, dtype), a))[0] for a in arrays]
            calls.append(Call(name, Definition(name, compute), tuple(ports), {}, (Tensor(name, want.shape, result),)))
            wanted.append((f"{name} of {dtype}", want, is_close))
    ports, arrays = zip(*inputs.values(), strict=True)
    graph = Graph(ports, tuple(calls), tuple(call.outputs[0] for call in calls))
    builder, scratch = forge.builder, Path(tempfile.mkdtemp(dir=forge.root))
    options = BuildOptions(name="primitives", target=f"{HOST}+{target}", fallback=False)
    builder.native(options, graph, scratch)
    return scratch / "bundle", arrays, wanted


def wrong_primitives(folder, arrays, wanted):
    wrong = {}
    with Bundle(folder) as bundle:
        for got, (name, want, is_close) in zip(bundle(*arrays), wanted, strict=True):
            try:
                if is_close:
                    np.testing.assert_array_less(ulps(got, want), 1.01 if got.dtype == "float16" else 4.01)
                else:
                    assert_identical(got, want)
            except AssertionError as error:
                wrong[name] = str(error)
    return wrong
