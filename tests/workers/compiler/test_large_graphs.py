"""Small files whose graphs are long or wide, or whose constants are huge."""

import numpy as np
import pytest

from tests.support.building import parse_model, run_onnxruntime, values


def chain(count, link):
    return " ".join(link.format(old=f"t{n}", new=f"t{n + 1}", n=n) for n in range(count)) + f" y = Identity(t{count})"


def check(forge, nodes, x, **weights):
    dtype = {"float32": "float"}.get(x.dtype.name, x.dtype.name)
    model = parse_model(f"g ({dtype}{list(x.shape)} t0) => ({dtype}[] y) {{ {nodes} }}", **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    built, (want,) = forge.model(model, verify=False), run_onnxruntime(model, x)
    np.testing.assert_allclose(built(x), want, 1e-3 if dtype == "float16" else 1e-4, 1e-5, strict=True)
    return built


def library_bytes(built):
    return (built.folder / built.manifest.library).stat().st_size


@pytest.mark.parametrize(("shape", "perm"), [((6, 35), [1, 0]), ((2, 3, 5, 7), [3, 0, 2, 1])])
def test_a_chain_of_reshapes_and_transposes(forge, shape, perm):
    link = f"r{{n}} = Reshape({{old}}, shape) {{new}} = Transpose<perm={perm}>(r{{n}})"
    assert library_bytes(check(forge, chain(40, link), values(shape), shape=list(shape))) < 100_000


def test_the_windows_of_a_swin_block_are_still_one_copy(forge):
    nodes = """a = Reshape(t0, six) b = Transpose<perm=[0,1,3,2,4,5]>(a) c = Reshape(b, windows) d = Reshape(c, heads)
        y = Transpose<perm=[0,2,1,3]>(d)"""
    shapes = {"six": [1, 4, 7, 4, 7, 24], "windows": [16, 49, 24], "heads": [16, 49, 3, 8]}
    assert len(check(forge, nodes, values((1, 784, 24)), **shapes).manifest.steps) == 1


@pytest.mark.parametrize(
    ("op", "dtype"), [("Sum", "float32"), ("Mean", "float16"), ("Max", "int32"), ("Min", "float32")]
)
def test_an_op_of_hundreds_of_inputs(forge, op, dtype):
    rows = ", ".join(f"r{n}" for n in range(300))
    check(forge, f"{rows} = Split<num_outputs=300>(t0) y = {op}({rows})", values((300, 5), dtype))


def test_a_wide_tree_is_cut_into_functions_of_bounded_size(forge, monkeypatch):
    monkeypatch.setattr("ops.passes.fusion_budgets.MAX_TERMS", 100)
    leaves = ", ".join(f"n{n}" for n in range(64, 128))
    sums = " ".join(f"n{n} = Add(n{2 * n}, n{2 * n + 1})" for n in range(63, 0, -1))
    built = check(forge, f"{leaves} = Split<num_outputs=64>(t0) {sums} y = Neg(n1)", values((64, 5)))
    assert max(len(step.nodes) for step in built.manifest.steps) < 30


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_resize_of_hundreds_of_taps(forge, mode):
    nodes = f'y = Resize<antialias=1, mode="{mode}">(t0, "", "", sizes)'
    check(forge, nodes, values((1, 2, 40, 3840)), sizes=[1, 2, 3, 64])


HUGE = {
    "filled": "c = ConstantOfShape<value=float[1] {1.5}>(size)",
    "expanded": "c = Expand(row, size)",
    "tiled": "c = Tile(row, repeats)",
    "counted": "r = Range(zero, count, one) f = Cast<to=1>(r) c = Reshape(f, size)",
    "counted in floats": "r = Range(half, end, half) c = Reshape(r, size)",
    "broadcast": "t = Transpose(row) c = Sub(row, t)",
    "an outer product": "t = Transpose(row) c = MatMul(t, row)",
    "a triangle": "f = ConstantOfShape<value=float[1] {2}>(size) c = Trilu(f)",
    "padded": "c = Pad(row, pads)",
}


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_constant_of_a_small_file_stays_out_of_the_library(forge, name):
    weights = {"size": [1024, 1024], "row": (1, 1024), "repeats": [1024, 1], "pads": [1023, 0, 0, 0]}
    weights |= {"zero": 0, "one": 1, "count": 2**20, "half": np.float32(0.5), "end": np.float32(2**19 + 0.5)}
    assert library_bytes(check(forge, f"{HUGE[name]} y = Add(t0, c)", values((1024,)), **weights)) < 100_000


def test_a_shape_may_follow_from_a_huge_constant(forge):
    nodes = "c = ConstantOfShape<value=int64[1] {3}>(size) n = ReduceMax(c) y = Tile(t0, n)"
    check(forge, nodes, values((2,)), size=[2**19])


def test_many_grown_constants_share_one_budget(forge):
    nodes = " ".join(f"c{n} = Range(a{n}, b{n}, one) t{n + 1} = Add(t{n}, c{n})" for n in range(30))
    ends = {f"{end}{n}": np.float32(n + 2**18 * (end == "b")) for n in range(30) for end in "ab"}
    built = forge.model(parse_model(f"g (float[1] t0) => (t30) {{ {nodes} }}", one=np.float32(1), **ends))
    assert (built.folder / built.manifest.library).stat().st_size < 6 * 2**20
    np.testing.assert_array_equal(built(np.float32([0])), 30 * np.arange(2**18) + sum(range(30)))


def test_a_branch_may_list_an_output_twice(forge):
    branch = "{0} () => (float[3] {0}, float[3] {0}) {{ {0} = {1}(x) }}".format
    text = f"""g (float[3] x, bool c) => (a, b) {{
        a, b = If<then_branch = {branch("p", "Neg")}, else_branch = {branch("q", "Abs")}>(c) }}"""
    np.testing.assert_array_equal(
        forge.model(parse_model(text))(np.float32([1, -2, 3]), np.array(True)), [[-1, 2, -3]] * 2
    )
