"""The 36 ops of the contract as one graph, and a small network with a layer of each kind."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from opforge import OpSpec
from opforge.graph import Graph
from opforge.specs import Limits, Verify
from ops.requests import canonical_op_spec, op_graph
from tests.support.building import HOST, parse_model
from workers.verification.references import op_cases
from workers.verification.verdict import check

UNARY = "abs ceil exp expm1 floor log log1p negative rint round sign sqrt square logical_not"
BINARY = "equal greater_equal logical_and maximum minimum pow squared_difference subtract mod truncatemod"
# Each op's input shapes and attrs.
OPS = {
    **dict.fromkeys(UNARY.split(), ([(301,)], {})),
    **dict.fromkeys(BINARY.split(), ([(5, 301), (301,)], {})),
    "batch_matmul": ([(2, 13, 37), (2, 21, 37)], {"adj_y": True}),
    "cumprod": ([(6, 19)], {"axis": 1, "exclusive": True}),
    "l2_loss": ([(7, 333)], {}),
    "tile": ([(3, 5)], {"multiples": [2, 7]}),
    "caffe.concat": ([(2, 3, 19), (2, 1, 19)], {}),
    "caffe.exp": ([(301,)], {"base": 3, "scale": 0.5}),
    "caffe.log": ([(301,)], {"base": 10, "scale": 0.5}),
    "caffe.power": ([(301,)], {"power": 3, "scale": 2, "shift": -1}),
    "caffe.reduction": ([(2, 3, 41)], {"operation": "ASUM", "axis": 1}),
    "caffe.tile": ([(2, 3, 5)], {"tiles": 3}),
    "caffe.upsample": ([(1, 3, 5, 9)], {"scale": 3}),
    "caffe.spatial_transformer": ([(2, 3, 7, 9), (2, 6)], {}),
}
NETWORK = parse_model(
    """g (float[1,3,40,40] x) => (scores, best, large) {
        a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, first) b = Relu(a)
        c = Conv<pads=[1,1,1,1]>(b, square) d = Conv<group=16, pads=[1,1,1,1]>(c, depthwise) e = HardSwish(d)
        f = Conv(e, pointwise) g = MaxPool<kernel_shape=[2,2], strides=[2,2]>(f) h = GlobalAveragePool(g)
        i = Flatten(h) j = Gemm(i, dense) scores = Softmax(j) _, best = TopK(scores, k)
        above = Greater(scores, mean) large = NonZero(above)
    }""",
    first=(16, 3, 3, 3),
    square=(16, 16, 3, 3),
    depthwise=(16, 1, 3, 3),
    pointwise=(24, 16, 1, 1),
    dense=(24, 10),
    k=[3],
    mean=np.float32(0.0001),
)
# A custom op that calls all that we ever ask of a C library or of a compiler's helpers.
FUNCTIONS = """
def of(x):
    return (sin(x), cos(x), tan(x), sinh(x), cosh(x), tanh(x), asin(x), acos(x), atan(x), atan2(x, 1 - x),
            asinh(x), acosh(x), atanh(x), erf(x), expm1(x), log1p(x), log(x), exp(x),
            2 ** x, 10 ** x, abs(x) ** x, x % 0.3, trunc(x))

def every(a, b, n):
    integers = ("uint8", "int32", "uint32", "int64", "uint64")
    whole = [minimum(abs(x) * 9, 100).astype(t).astype("float32") for x in (a, b) for t in integers]
    unsigned = n.astype("uint64").astype("float32")
    return stack(of(a)), stack(of(b)), sin(b) + cos(b), sin(a) + cos(a), stack(whole), n // 7, unsigned, n / 3
"""
EVERY_FUNCTION = {"source": FUNCTIONS, "inputs": [{"shape": [7], "dtype": t} for t in ("float32", "float64", "int64")]}


def graph_of_ops(forge, target, wanted):
    """`wanted` has pairs of an op and a dtype. Those that the op does not take are left out."""
    registry, graphs = forge.builder.registry, []
    for op, dtype in wanted:
        if dtype in registry.definition(op).dtypes:
            shapes, attrs = OPS[op]
            inputs = [{"shape": shape, "dtype": dtype} for shape in shapes]
            spec = OpSpec.model_validate({"op": op, "inputs": inputs, "attrs": attrs, "target": target, "name": "ops"})
            graphs.append(op_graph(spec := canonical_op_spec(spec, registry, HOST), registry, Limits()))
    return spec, Graph(*(sum((getattr(each, part) for each in graphs), ()) for part in ("inputs", "calls", "outputs")))


def build_ops(forge, target, wanted):
    """The graph, its artifact and the artifact's folder."""
    builder, scratch = forge.builder, Path(tempfile.mkdtemp(dir=forge.root))
    spec, graph = graph_of_ops(forge, target, wanted)
    return graph, builder.native(spec, graph, scratch), scratch / "bundle"


def check_ops(graph, run, flushes=False):
    """Hold each op to its NumPy reference, with the samples and the tolerance of a job."""
    cases = [list(op_cases(call, flushes)) for call in graph.calls]
    for turn in range(max(map(len, cases))):
        mine = [each[turn % len(each)] for each in cases]
        results = run([array for case in mine for array in case.inputs])
        for call, case, got in zip(graph.calls, mine, results, strict=True):
            named = replace(case, sample=f"{case.sample} {call.inputs[0].dtype} {call.definition.name}")
            check(lambda _, got=got: [got], named, Verify())
