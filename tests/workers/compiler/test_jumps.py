"""Branches and loops that stay so in a library."""

import numpy as np
import pytest

from opforge import InputError
from opforge.loader import Bundle
from tests.support.building import HOST, parse_model, run_onnxruntime, values
from tests.support.random_control import random_control

HALVING = """g (float[4] x) => (y, seen) { y, seen = Loop<
    body = b (int64 i, bool c, float[4] v) => (bool d, float[4] u, float m) {
    u = Mul(v, half) m = ReduceMax<keepdims=0>(u) d = Greater(m, one) }>(most, yes, x) }"""
CONSTANTS = {"half": np.float32(0.5), "one": np.float32(1), "yes": np.bool_(True), "most": 2**63 - 1}


def assert_close(got, want):
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, strict=True)


def check(forge, model, *runs, **options):
    """One context takes the runs in turn, so that each meets what the last one left."""
    built = forge.model(model, **options)
    assert built.manifest.verification.status == "passed"
    with Bundle(built.folder, threads=2) as bundle:
        for inputs in runs:
            assert_close(bundle(*inputs), run_onnxruntime(model, *inputs))
    return built


def program_of(built):
    return next((built.folder / "ir").glob("*plan-memory.txt")).read_text()


def test_only_the_branch_that_is_taken_runs_and_their_sizes_may_differ(forge):
    text = """g (bool c, float[3,4] x, int64[2] at) => (y, z) { y, count = If<
        then_branch = t () => (float[2,4] a, int64[1] n) { a = Gather(x, at) n = Identity(two) },
        else_branch = e () => (float[3,8] b, int64[1] m) { b = Concat<axis=1>(x, x) m = Identity(five) }>(c)
        ones = ConstantOfShape(count) s = ReduceSum<keepdims=0>(y) z = Add(ones, s) }"""
    model, x = parse_model(text, two=[2], five=[5]), values((3, 4))
    runs = (np.array(True), x, np.array([2, 0])), (np.array(False), x, np.array([9, 9]))
    built = check(forge, model, *runs, runs[0], dump=True)
    assert [port.shape for port in built.manifest.outputs] == [[3, 8], [5]]
    assert "jump_unless" in program_of(built)
    with pytest.raises(RuntimeError, match="code 1"):
        built(np.array(True), x, np.array([9, 9]))


def test_a_branch_may_give_an_input_a_constant_or_one_tensor_twice(forge):
    text = """g (bool c, float[5] x) => (y, z) { y, z = If<
        then_branch = t () => (float[5] a, float[5] b) { a = Identity(x) b = Identity(w) },
        else_branch = e () => (float[5] p, float[5] q) { p = Exp(x) q = Identity(p) }>(c) }"""
    check(forge, parse_model(text, w=(5,)), *((np.array(flag), values(5)) for flag in (True, False)))


def test_branches_of_other_ranks_are_refused(forge):
    text = """g (bool c, float[4] x) => (y) { y = If<then_branch = t () => (a) { a = Neg(x) },
        else_branch = e () => (b) { b = ReduceSum<keepdims=0>(x) }>(c) }"""
    with pytest.raises(InputError, match=r"between float32\[4\] and float32\[\]"):
        forge.model(parse_model(text))


@pytest.mark.parametrize("options", [{}, {"target": "x86-64-any"}, {"kernels": "reference"}], ids=str)
def test_the_data_ends_a_loop_and_so_decides_its_rows(forge, options):
    if "target" in options and not HOST.startswith("x86"):
        pytest.skip("needs x86-64")
    runs = ([np.full(4, start, "float32")] for start in (1e9, 0.5, 40))
    built = forge.model(model := parse_model(HALVING, **CONSTANTS), **options)
    assert built.manifest.outputs[1].shape == [2048]
    for inputs in runs:
        assert_close(built(*inputs), run_onnxruntime(model, *inputs))


def test_a_loop_that_does_not_end_fails_its_run_and_the_next_one_works(forge):
    built = forge.model(parse_model(HALVING, **CONSTANTS), max_dynamic_size=5)
    assert built.manifest.verification.status == "passed"
    with Bundle(built.folder) as bundle:
        for start in (np.inf, 33):
            with pytest.raises(RuntimeError, match=r"code 4: .* max_dynamic_size"):
                bundle(np.full(4, start, "float32"))
        assert bundle(np.full(4, 32, "float32"))[1].tolist() == [16, 8, 4, 2, 1]


def test_verification_ends_though_no_input_ends_the_loop(forge):
    built = forge.model(
        parse_model(HALVING.replace("Mul(v, half)", "Max(v, most_float)"), most_float=np.float32(9), **CONSTANTS)
    )
    assert built.manifest.verification.status == "not_run"
    assert "max_dynamic_size" in built.manifest.verification.reason


def test_a_trip_count_may_be_an_input_and_states_may_swap(forge):
    text = """g (int64 n, float[3] x, float[3] y) => (p, q, rows) { p, q, rows = Loop<
        body = b (int64 i, bool c, float[3] u, float[3] v) => (bool d, float[3] s, float[3] t, int64 r) {
            d = Identity(c) s = Identity(v) t = Add(u, v) r = Mul(i, i) }>(n, "", x, y) }"""
    check(forge, parse_model(text), *((np.array(n), values(3), values(3) * 2) for n in (7, 0, -2, 1)))


def test_nested_loops_and_branches_keep_what_later_passes_read(forge):
    """Each temporary could take the place of `far` or of the rows, were those not kept through the whole loop."""
    text = """g (float[20,64] x) => (y, rows) { far = Softmax(x) start = ReduceMean<keepdims=0>(x, zero)
        y, rows = Loop<body = outer (int64 i, bool c, float[64] v) => (bool d, float[64] u, float[64] r) {
            d = Identity(c) row = Gather(far, i) sum = Add(v, row) a = MatMul(sum, w)
            b = Loop<body = inner (int64 j, bool e, float[64] s) => (bool f, float[64] t) {
                f = Identity(e) m = MatMul(s, w) k = Tanh(m) t = Add(k, a) }>(i, "", a)
            first = Gather(b, none) is_up = Greater(first, nought)
            r = If<then_branch = up () => (float[64] p) { p = Softmax(b) }, else_branch = down () => (float[64] q) {
                g = MatMul(b, w) q = Softmax(g) }>(is_up)
            u = Add(r, row) }>(n, "", start) }"""
    weights = {"w": values((64, 64)) / 16, "n": 20, "zero": [0], "none": 0, "nought": np.float32(0)}
    check(forge, parse_model(text, **weights), [values((20, 64))], [-values((20, 64))])


def test_a_variable_that_is_only_handed_on_stays_a_constant(forge):
    text = """g (float[6] x) => (y) { y, same = Loop<
        body = b (int64 i, bool c, float[6] v, int64[2] shape) => (bool d, float[6] u, int64[2] kept) {
            d = Identity(c) kept = Identity(shape) m = Reshape(v, shape) t = Transpose(m) f = Reshape(t, flat)
            u = Sin(f)
        }>(n, yes, x, sizes) }"""
    built = check(forge, parse_model(text, n=5000, yes=np.bool_(True), sizes=[2, 3], flat=[6]), [values(6)])
    assert len(built.manifest.steps) < 9


def test_a_long_loop_whose_shapes_change_is_unrolled(forge):
    text = """g (float[1] x) => (y) { y = Loop<body = b (int64 i, bool c, float[N] v) => (bool d, float[M] u) {
        d = Identity(c) u = Concat<axis=0>(v, x) }>(n, "", x) }"""
    assert check(forge, parse_model(text, n=20), [values(1)]).manifest.outputs[0].shape == [21]


def test_a_variable_may_grow_until_the_data_ends_the_loop(forge):
    text = """g (float[1] x, int64 n) => (y) { y = Loop<body = b (int64 i, bool c, float[N] v) => (bool d, float[M] u) {
        d = Identity(c) u = Concat<axis=0>(v, x) }>(n, "", x) }"""
    built = check(forge, parse_model(text), *([values(1), np.array(n)] for n in (0, 1, 40)))
    with pytest.raises(RuntimeError, match="max_dynamic_size"):
        built(values(1), np.array(5000))


@pytest.mark.parametrize(("added", "largest"), [("x", 7), ("v", 2049)])
def test_a_variable_has_room_for_what_its_passes_can_add(forge, added, largest):
    text = f"""g (float[1] x, bool[6] mask) => (y) {{ at = NonZero(mask) n = Size(at) y = Loop<
        body = b (int64 i, bool c, float[N] v) => (bool d, float[M] u) {{
            d = Identity(c) u = Concat<axis=0>(v, {added}) }}>(n, "", x) }}"""
    built = check(forge, parse_model(text), *([values(1), np.arange(6) < n] for n in (6, 0, 3)))
    assert built.manifest.outputs[0].shape == [largest]


def test_a_long_scan_takes_its_axes_and_directions(forge):
    text = """g (float[3] s, float[3,30] a, float[30,3] b) => (last, p, q) { last, p, q = Scan<num_scan_inputs=2,
        scan_input_axes=[-1,0], scan_input_directions=[1,0], scan_output_axes=[-1,0], scan_output_directions=[0,1],
        body = b (float[3] v, float[3] x, float[3] y) => (float[3] u, float[3] r, float[3] t) {
            m = Mul(v, x) k = Add(m, y) u = Tanh(k) r = Neg(u) t = Mul(x, y) }>(s, a, b) }"""
    built = check(forge, parse_model(text), [values(3), values((3, 30)), values((30, 3))], dump=True)
    assert "copy_row" in program_of(built)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_recurrent_layer_has_the_same_steps_however_long_it_is(forge, op, gates):
    def layer(steps):
        text = f"""g (float[{steps},2,5] x, int32[2] lengths) => (y, h) {{
            y, h = {op}<direction="bidirectional", hidden_size=8>(x, w, r, b, lengths) }}"""
        weights = {"w": (2, gates * 8, 5), "r": values((2, gates * 8, 8)) / 8, "b": (2, gates * 16)}
        return parse_model(text, **weights)

    long = check(forge, layer(20_000), [values((20_000, 2, 5)), np.int32([20_000, 77])])
    assert len(long.manifest.steps) == len(forge.model(layer(2000), verify=False).manifest.steps)


def test_a_profile_adds_up_a_loops_passes(forge):
    text = """g (float[8,64] x) => (y) { y = Loop<body = b (int64 i, bool c, float[8,64] v) => (bool d, float[8,64] u) {
        d = Identity(c) u = MatMul(v, w) }>(n, "", x) }"""
    manifest = forge.model(parse_model(text, n=100, w=np.eye(64, dtype="float32")), profile=True, tune=0.1).manifest
    assert 100 * 2 * 8 * 64 * 64 <= manifest.flops < 101 * 2 * 8 * 64 * 64
    assert {each.kernel for each in manifest.profile.kernels} & {"packed_matmul", "gemv_matmul"}


def test_quantised_products_in_a_loop_run_in_integers(forge):
    text = """g (float[8,64] x) => (y) { y = Loop<body = b (int64 i, bool c, float[8,64] v) => (bool d, float[8,64] u) {
        d = Identity(c) q = QuantizeLinear(v, s, z) a = DequantizeLinear(q, s, z) f = DequantizeLinear(w, t)
        u = MatMul(a, f) }>(n, "", x) }"""
    weights = np.random.default_rng(0).integers(-8, 9, (64, 64), "int8")
    model = parse_model(text, n=20, s=np.float32(2**-5), t=np.float32(2**-5), z=np.uint8(128), w=weights)
    assert "integer_matmul" in check(forge, model, [values((8, 64))]).kernels


@pytest.mark.parametrize("seed", range(4))
def test_random_nests(forge, seed):
    model, runs = random_control(seed)
    with Bundle(forge.model(model, verify=False, max_dynamic_size=8).folder, threads=2) as bundle:
        for inputs in runs:
            assert_close(bundle(*inputs), run_onnxruntime(model, *inputs))


COUNTING = "d = Identity(c) m = Add(k, one)"
NEED_CONSTANTS = {
    "in the body": f"""g (float[1,1,30] x, float[1,1,1] s) => (y) {{ y, last = Loop<
        body = b (int64 i, bool c, float[1,1,1] v, int64[1] k) => (bool d, float[1,1,1] u, int64[1] m) {{ {COUNTING}
            e = Add(k, three) p = Slice(x, k, e, two) q = Conv(p, w) u = Add(v, q) }}>(n, yes, s, zero) }}""",
    "behind it": f"""g (float[1,1,40] x, float[1,1,1] s) => (y) {{ t, rows = Loop<
        body = b (int64 i, bool c, float[1,1,40] v, int64[1] k) => (bool d, float[1,1,40] u, int64[1] m) {{ {COUNTING}
            u = Sin(v) }}>(n, yes, x, zero) shape = Concat<axis=0>(rows, two) y = Reshape(t, shape) }}""",
}


@pytest.mark.parametrize("text", NEED_CONSTANTS.values(), ids=NEED_CONSTANTS)
def test_a_long_loop_is_unrolled_where_a_shape_needs_what_it_counts(forge, text):
    model = parse_model(text, n=20, yes=np.True_, zero=[0], one=[1], two=[2], three=[3], w=(1, 1, 3))
    check(
        forge, model, [values((1, 1, model.graph.input[0].type.tensor_type.shape.dim[2].dim_value)), values((1, 1, 1))]
    )


def test_a_counter_may_end_a_loop_past_the_limit_for_the_data(forge):
    text = """g (float[4] x) => (y) { y = Loop<body = b (int64 i, bool c, float[4] v) => (bool d, float[4] u) {
        d = Less(i, n) u = Neg(v) }>(most, yes, x) }"""
    check(forge, parse_model(text, n=10, **CONSTANTS), [values(4)], max_dynamic_size=5)


def test_a_long_loop_within_one_that_the_data_ends_is_not_unrolled(forge):
    text = """g (float[4] x, float[12000,4] z) => (y) { y = Loop<
        body = b (int64 i, bool c, float[4] v) => (bool d, float[4] u) {
            u = Scan<num_scan_inputs=1, body = s (float[4] p, float[4] e) => (float[4] q) { q = Max(p, e) }>(v, z)
            m = ReduceMax<keepdims=0>(u) d = Less(m, half) }>(n, yes, x) }"""
    check(forge, parse_model(text, n=5, **CONSTANTS), [values(4), values((12000, 4))])


@pytest.mark.parametrize("operands", ['n, ""', '"", ""'])
def test_a_bodys_condition_counts_though_the_loop_is_given_none(forge, operands):
    check(forge, parse_model(HALVING.replace("most, yes", operands), n=30, **CONSTANTS), [np.full(4, 40, "float32")])


def test_the_one_branch_that_fits_may_hold_a_loop(forge):
    text = """g (bool flag, int64 n, float[4] x) => (y) { y = If<then_branch = t () => (a) { a = MatMul(x, w) },
        else_branch = e () => (z) { z = Loop<body = b (int64 i, bool c, float[4] v) => (bool d, float[4] u) {
            d = Identity(c) u = Add(v, v) }>(n, "", x) }>(flag) }"""
    built, x = forge.model(parse_model(text, w=(3, 4)), verify=False), values(4)
    assert_close([built(np.array(False), np.array(3), x)], [8 * x])
    with pytest.raises(RuntimeError, match="code 1"):
        built(np.array(True), np.array(3), x)


def test_an_oracle_stops_a_loop_whose_trip_count_is_computed(forge, monkeypatch):
    monkeypatch.setattr("workers.verification.endless.MAX_PASSES_OF_A_LOOP", 3000)
    text = HALVING.replace("Mul(v, half)", "Max(v, nine)").replace("{ y, seen", "{ n = Identity(most) y, seen")
    model = parse_model(text.replace("(most, yes", "(n, yes"), nine=np.float32(9), **CONSTANTS)
    assert forge.model(model).manifest.verification.status == "not_run"
