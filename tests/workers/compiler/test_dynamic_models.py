"""One library runs a model at every size in its ranges."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from opforge import InputError
from ops.passes import tile_and_fuse
from tests.support.building import ONE_OF_EACH_WIDTH, RUNNABLE_TARGETS, parse_model, run_onnxruntime, values
from tests.support.dynamic import (
    ATTENTION,
    ATTENTION_DIMS,
    PYRAMID,
    PYRAMID_DIMS,
    PYRAMID_SHAPES,
    assert_agrees_in_turn,
    tokens,
    with_dimensions,
)
from tests.support.quantized import bfloat16_products, qdq_network
from tests.support.random_graphs import RandomGraph
from tests.workers.precision.helpers import build, cosine, residual_net, samples


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
def test_convolutions_and_attention_at_every_size(forge, target):
    built = forge.model(PYRAMID, dims=PYRAMID_DIMS, target=target, verify=False)
    assert {"depthwise_conv", "direct_conv", *["winograd_conv"] * (target != "x86-64-v4")} <= set(built.kernels)
    assert_agrees_in_turn(built, PYRAMID, ([values(shape)] for shape in PYRAMID_SHAPES))
    built = forge.model(ATTENTION, dims=ATTENTION_DIMS, target=target, verify=False)
    assert_agrees_in_turn(built, ATTENTION, (tokens(n % 4 + 1, n) for n in (80, *range(1, 36), 47, 64, 65)))


def test_neither_the_code_nor_the_steps_grow_with_the_max(forge):
    built = [
        forge.model(PYRAMID, dims=PYRAMID_DIMS | {"w": {"max": most, "typical": 40}}, verify=False)
        for most in (100, 10000)
    ]
    small, large = ((each.folder / each.manifest.library).stat().st_size for each in built)
    assert len(built[0].manifest.steps) == len(built[1].manifest.steps)
    assert large < 1.05 * small


@pytest.mark.parametrize("target", [name for name in RUNNABLE_TARGETS if not name.endswith("v2")])
def test_a_quantised_network_is_exact_at_every_size(forge, target):
    net = qdq_network()
    model = with_dimensions(net.model, ["n", None, "h", "w"])
    dims = {"n": {"max": 2}, "h": {"max": 40}, "w": {"max": 50}}
    built = forge.model(model, dims=dims, outputs=net.outputs[:1], target=target, verify=False)
    del model.graph.output[1:], model.graph.node[[node.op_type for node in model.graph.node].index("AveragePool") :]
    shapes = [(2, 3, 40, 50), (1, 3, 3, 5), (1, 3, 21, 14)]
    assert_agrees_in_turn(built, model, ([net.drawn(shape, "float32")] for shape in shapes), 0)


def test_bfloat16_products_are_exact_at_every_size(forge):
    net = bfloat16_products()
    shapes = [["m"], ["m"], [None, None, "m", "n"], [None, None, "n", "m"], [None, "m", "n"], [None, "n", "m"]]
    model = with_dimensions(net.model, *shapes)
    built = forge.model(model, dims={"m": {"max": 40}, "n": {"max": 40}}, verify=False)

    def arrays(**sizes):
        ports = (zip(port.axes, port.shape, strict=True) for port in built.manifest.inputs)
        return [values([sizes.get(name, n) for name, n in port], "int8").astype("float32") for port in ports]

    assert_agrees_in_turn(built, model, [arrays(m=40, n=40), arrays(m=1, n=1), arrays(m=19, n=7)], 0)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_a_model_that_we_lower_keeps_its_dimensions(forge, precision):
    model = with_dimensions(residual_net(), ["n", None, "h", "w"])
    dims = {"n": {"max": 4}, "h": {"max": 30}, "w": {"max": 30}}
    built = build(forge, model, samples(16, 1, 3, 12, 12), precision=precision, dims=dims)
    x = samples(3, 3, 17, 9)
    assert built.manifest.verification.status == "passed"
    assert cosine(built(x), run_onnxruntime(model, x)[0]) > 0.999


@pytest.fixture
def small_tiles(monkeypatch):
    for name, value in {"SPILL_SHARES": (0, 1e-6), "STEP_COST": 0, "TILE_SHARE": 0.05, "SPILL_COST": 1000}.items():
        monkeypatch.setattr(tile_and_fuse, name, value)


def test_one_tile_slides_over_every_size(forge, small_tiles):
    built = forge.model(PYRAMID, dims=PYRAMID_DIMS | {"w": {"max": 100, "typical": 100}}, verify=False, dump=True)
    assert "parallel, the first of" in next((built.folder / "ir").glob("*-plan-memory.txt")).read_text()
    shapes = [*PYRAMID_SHAPES, *((h % 3 + 1, 3, h, 8) for h in range(4, 73, 4))]
    assert_agrees_in_turn(built, PYRAMID, ([values(shape)] for shape in shapes))


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(forge, small_tiles, seed):
    graph = RandomGraph(seed, layers=7, is_dynamic=True)
    model = with_dimensions(graph.model(graph.outputs), ["n", None, "h", "w"])
    n, channels, h, w = graph.input.shape
    built = forge.model(model, dims={"n": {"max": n}, "h": {"max": h}, "w": {"max": w}}, verify=False)
    assert_agrees_in_turn(built, model, [[graph.input]], 1e-3)
    for shape in ((1, channels, h - 1, w), (n, channels, 3, w - 2), (1, channels, 1, 1)):
        try:
            run_onnxruntime(model, x := values(shape))
        except (Fail, InvalidArgument):  # The model does not take every size.
            continue
        assert_agrees_in_turn(built, model, [[x]], 1e-3)


# Nodes on `x` of [n, 4, w], for `y`.
NODES = {
    "reflected padding": 'y = Pad<mode="reflect">(x, pads)',
    "a reversed slice": "y = Slice(x, last, far, two, back)",
    "a resize to another size": 's = Shape(x) t = Add(s, more) y = Resize<mode="linear">(x, "", "", t)',
    "a pool that rounds up": "y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1>(x)",
    "same padding": 'y = Conv<auto_pad="SAME_LOWER", strides=[3]>(x, filters)',
    "a mask from the shape": """s = Shape<start=2>(x) ww = Concat<axis=0>(s, s) one = ConstantOfShape(ww)
        e = Exp(one) m = Trilu(e) y = MatMul(x, m)""",
    "a size as a number": "s = Size(x) f = Cast<to=1>(s) y = Div(x, f)",
    "a branch on a size": """s = Shape<start=2>(x) c = Greater(s, five)
        y = If(c) <then_branch = t () => (r) { r = Concat<axis=2>(x, x) }, else_branch = e () => (r) { r = Neg(x) }>""",
    "a recurrent layer": 't = Transpose<perm=[2,0,1]>(x) y = GRU<hidden_size=5, direction="reverse">(t, wi, wh)',
    "a running sum and the best": "c = CumSum(x, axis) y, at = TopK(c, two)",
}
CONSTANTS = {
    "pads": [0, 0, 1, 0, 0, 1],
    "last": [-1],
    "far": [-999],
    "two": [2],
    "five": [5],
    "back": [-3],
    "more": [0, 0, 3],
    "axis": 2,
    "filters": (3, 4, 4),
    "wi": (1, 15, 4),
    "wh": (1, 15, 5),
}


@pytest.mark.parametrize("nodes", NODES.values(), ids=NODES)
def test_shape_arithmetic(forge, nodes):
    used = {name: value for name, value in CONSTANTS.items() if name in nodes}
    model = parse_model(f"g (float[n,4,w] x) => (y) {{ {nodes} }}", **used)
    built = forge.model(model, dims={"n": {"max": 3}, "w": {"min": 2, "max": 37}}, verify=False)
    assert_agrees_in_turn(built, model, ([values((w % 3 + 1, 4, w))] for w in (37, 2, 3, 4, 5, 6, 17)))


def test_a_recurrent_layer_runs_as_many_steps_as_its_dimension_allows(forge):
    model = parse_model("g (float[t,1,4] x) => (y) { y = GRU<hidden_size=5>(x, wi, wh) }", wi=(1, 15, 4), wh=(1, 15, 5))
    built = forge.model(model, dims={"t": {"max": 5000}}, verify=False)
    assert (built.manifest.outputs[0].axes, built.manifest.outputs[0].bounded) == (["t", None, None, None], None)
    assert_agrees_in_turn(built, model, ([values((t, 1, 4))] for t in (5000, 1, 7)))


def test_an_empty_batch_of_large_rows_writes_nothing(forge):
    model = parse_model(
        "g (float[n,8192] x) => (y, z) { y = Neg(x) r = Reshape(y, rows) z = Softmax(r) }", rows=[-1, 128, 64]
    )
    built = forge.model(model, dims={"n": {"min": 0, "max": 50}}, verify=False)
    assert_agrees_in_turn(built, model, ([values((n, 8192))] for n in (0, 1, 3)))


def test_verification_runs_the_largest_before_the_smallest_and_odd_sizes(forge):
    verification = forge.model(ATTENTION, dims=ATTENTION_DIMS).manifest.verification
    sized = [each for each in verification.samples if "tokens" in each]
    assert sized[:3] == ["typical (batch 3, tokens 41)", "largest (batch 4, tokens 80)", "smallest (batch 1, tokens 1)"]
    assert any(each.startswith("odd") for each in sized)


def test_a_library_that_is_wrong_at_one_end_of_a_range_fails(forge, monkeypatch):
    from opforge.loader import Context

    def faulty(self, inputs, outputs, right=Context.bind):
        def run():
            status = right(self, inputs, outputs)()
            outputs[0] += inputs[0].size == 1
            return status

        return run

    monkeypatch.setattr(Context, "bind", faulty)
    with pytest.raises(Exception, match=r"disagrees with onnxruntime on smallest \(batch 1, tokens 1\)"):
        forge.model(ATTENTION, dims=ATTENTION_DIMS)


def test_a_dimension_with_no_max_is_refused_with_dims_that_convert(forge):
    with pytest.raises(InputError, match='"dims": ') as refusal:
        forge.model(PYRAMID, dims={"n": 1})
    built = forge.model(PYRAMID, verify=False, dims={"n": 1} | refusal.value.details["example"]["dims"])
    assert [each.name for each in built.manifest.dims] == ["h", "w"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dims": PYRAMID_DIMS | {"hh": 3}}, 'no input has the dimension "hh"; use "h"'),
        ({"dims": PYRAMID_DIMS | {"w": {"max": 98}}}, '"w" at 98; use a max that it takes, such as 96'),
        ({"dims": PYRAMID_DIMS | {"w": {"max": 10**9}}}, "the limit is"),
        ({"dims": PYRAMID_DIMS, "target": "opencl"}, "opencl"),
    ],
)
def test_ranges_that_do_not_fit_are_refused(forge, options, complaint):
    with pytest.raises(InputError, match=complaint):
        forge.model(PYRAMID, **options)


def test_an_export_fixes_some_dimensions_and_leaves_the_others_open(forge):
    built = forge.model(PYRAMID, to="onnx", dims=PYRAMID_DIMS | {"n": 2})
    assert (built.manifest.inputs[0].shape, built.manifest.inputs[0].axes) == (
        [2, 3, None, None],
        [None, None, "h", "w"],
    )
    np.testing.assert_allclose(built(x := values((2, 3, 8, 200)))[1], run_onnxruntime(PYRAMID, x)[1], 1e-5, 1e-7)
