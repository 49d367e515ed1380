"""Schedules, TVMScript and Relax, which stock TVM lowers."""

import re

import capstone
import lief
import numpy as np
import pytest
import tvm
from tvm import s_tir, te

from opforge.loader import Bundle
from ops.backends.cpu.stock.steps import StockObject
from ops.library.stock import StockFunction
from ops.plugins import load_registry
from tests.support.building import FOREIGN_TARGET, assert_identical, values
from tests.support.tvm_code import FIRST_LINE, MATMUL, build, refusal_of

A, B, V = values((9, 70)), values((70, 80), seed=1), values(64)


def script(body, buffers="x: T.Buffer((64,), 'float32'), y: T.Buffer((64,), 'float32')", more=""):
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    return f"@T.prim_func(s_tir=True)\ndef f({buffers}):\n{lines}\n{more}"


def misaligned(array):
    """Aligned to its element size and no more."""
    room = np.empty(array.size + 32, array.dtype)
    start = -room.ctypes.data % 64 // array.itemsize + 1
    room[start : start + array.size] = array.ravel()
    return room[start : start + array.size].reshape(array.shape)


@pytest.fixture(scope="module")
def matmul(forge):
    return build(forge, MATMUL, A, B, profile=True)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_schedule_runs_on_our_pool_with_unaligned_buffers(matmul, threads):
    out = misaligned(np.zeros((9, 80), "float32"))
    with Bundle(matmul.folder, threads) as bundle:
        bundle(misaligned(A), misaligned(B), out=[out])
    np.testing.assert_allclose(out, A @ B, rtol=1e-4, atol=1e-4)


def test_the_manifest_says_how_a_schedule_was_built_checked_and_timed(matmul):
    manifest = matmul.manifest
    assert matmul.kernels == ["stock_tvm"]
    assert (manifest.verification.oracle, manifest.verification.covers) == ("the unscheduled compute", "compilation")
    # Each thread has its own panel.
    assert manifest.scratch_bytes_per_thread >= 70 * 16 * 4
    assert [each.kernel for each in manifest.profile.kernels] == ["stock_tvm"]
    assert manifest.flops == 2 * 9 * 70 * 80
    assert "packed_matmul" in [each.kernel for each in manifest.profile.with_our_schedules.kernels]


def tiled_matmul(rows, columns, size=512):
    a, b, k = te.placeholder((size, size)), te.placeholder((size, size)), te.reduce_axis((0, size))
    panel = te.compute((size // columns, size, columns), lambda p, q, r: b[q, p * columns + r], name="panel")
    c = te.compute((size, size), lambda i, j: te.sum(a[i, k] * panel[j // columns, k, j % columns], axis=k), name="c")
    s = s_tir.Schedule(te.create_prim_func([a, b, c]))
    i, j, k = s.get_loops("c")
    (io, ii), (jo, ji) = s.split(i, [None, rows]), s.split(j, [None, columns])
    s.reorder(jo, io, k, ii, ji)
    store = s.cache_write("c", 0, "local")
    s.reverse_compute_at(store, io)
    s.compute_at("panel", jo)
    for loop in (ji, s.get_loops(store)[-1], s.get_loops("panel")[-1]):
        s.vectorize(loop)
    for loop in (ii, s.get_loops(store)[-2]):
        s.unroll(loop)
    s.parallel(jo)
    s.decompose_reduction("c", k)
    return s.mod


def spills_of_the_inner_loop(path):
    """The stores to the stack in the shortest loop that has a multiply-add."""
    binary = lief.parse(path)
    text = bytes(binary.get_section(".text").content)
    code = list(capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64).disasm_lite(text, 0))
    jumps = [(int(to, 0), at) for at, _, name, to in code if name.startswith("j") and to[0].isdigit()]
    loops = ([f"{name} {operands}" for at, _, name, operands in code if start <= at <= end] for start, end in jumps)
    inner = min((loop for loop in loops if any(each.startswith("vfmadd") for each in loop)), key=len)
    return sum(bool(re.match(r"vmov\w+ ymmword ptr \[r[sb]p\b", each)) for each in inner)


@pytest.mark.parametrize(("rows", "columns"), [(4, 32), (2, 64), (4, 64)])
def test_a_tile_too_large_for_the_registers_spills_no_more_than_under_stock_tvm(tmp_path, rows, columns):
    module, target = tiled_matmul(rows, columns), load_registry().target("x86-64-v3")
    ours, stock = tmp_path / "ours.o", tmp_path / "stock.o"
    ours.write_bytes(StockObject.of(StockFunction("matmul", module, 2), "matmul", target).code)
    tvm.compile(module, target={"kind": "llvm", **target.llvm}).mod.write_to_file(str(stock))
    assert 0 < spills_of_the_inner_loop(ours) <= spills_of_the_inner_loop(stock)


def test_a_loop_of_no_fixed_length_counts_no_flops(forge):
    body = "for i in range(64):\n    y[i] = 0.0\n    for j in range(i):\n        y[i] = y[i] + x[j]"
    assert build(forge, script(body), V).manifest.flops == 0


def test_a_form_feed_ends_no_line(forge):
    source = script("for i in range(64):\n    y[i] = x[i]")
    assert_identical(build(forge, f"import os\n\f\n# one\u2028line\n{source}", V)(V), V)


def test_an_unwritten_output_is_named_as_the_cause(forge):
    assert "unwritten" in refusal_of(forge, script("for i in range(32):\n    y[i] = x[i]"), V).message


def test_a_references_fractions_are_not_cut_to_fit_an_integer_output(forge):
    source = """
    def half(x):
        return te.compute(x.shape, lambda i: tirx.truncdiv(x[i], 2))
    def reference(x):
        return x / 2
    """
    assert "reference gives fractions" in refusal_of(forge, source, V.astype("int32")).message


def test_a_reference_is_also_asked_at_large_values(forge):
    source = "def relu6(x):\n    return topi.clip(x, 0.0, 6.0)\ndef reference(x):\n    return np.maximum(x, 0)"
    assert "on wide inputs" in refusal_of(forge, source, V).message


@pytest.mark.parametrize(
    ("compute", "reference"),
    [
        ("topi.nn.softmax(x * 4.0)", "np.exp(x * 4) / np.exp(x * 4).sum()"),
        ("topi.sigmoid(x) * topi.sigmoid(x * -1.0)", "(1 - np.tanh(x / 2) ** 2) / 4"),
        ("topi.log(topi.exp(x * 4.0) + 1.0)", "np.logaddexp(x * 4, 0)"),
    ],
)
def test_overflow_or_saturation_at_large_values_is_no_fault(forge, compute, reference):
    source = f"def f(x):\n    return {compute}\ndef reference(x):\n    return {reference}"
    assert build(forge, source, V).manifest.verification.status == "passed"


def test_loops_that_divide_by_an_input_are_timed(forge):
    source = """
    @T.prim_func(s_tir=True)
    def f(x: T.Buffer((64,), "int32"), k: T.Buffer((64,), "int32"), y: T.Buffer((64,), "int32")):
        for i in range(64):
            y[i] = x[i] // k[i]
    """
    assert build(forge, source, profile=True).manifest.profile.runs


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("from tvm.script import tir\ndef f(x):\n    return x", "tirx and s_tir"),
        ("def f(x):\n    return tvm.tir.exp(x)", "tirx and s_tir"),
        ("def f(x):\n    return te.create_schedule(x.op)", "s_tir.Schedule"),
    ],
)
def test_an_older_tvms_names_get_advice(forge, source, advice):
    assert advice in refusal_of(forge, source, V).message


def test_a_parallel_loop_may_lie_in_a_serial_one(forge):
    body = """t = T.alloc_buffer((4096,), "float32")
for i in range(4096):
    t[i] = x[i % 64]
for step in range(3):
    for i in T.parallel(64):
        for j in T.parallel(64):
            t[i * 64 + j] = t[i * 64 + j] * 2.0
for i in T.vectorized(64):
    y[i] = t[4032 + i]"""
    built = build(forge, script(body), V)
    assert_identical(built(V, threads=3), V * 8)
    assert built.manifest.arena_bytes >= 4096 * 4


def test_a_prim_func_takes_symbols_scalars_and_several_outputs(forge):
    body = """n = T.int64()
x = T.match_buffer(a, (n,), "float32")
y = T.match_buffer(b, (n,), "float32")
z = T.match_buffer(c, (n * 2,), "int32")
for i in range(n):
    y[i] = T.exp(x[i] * alpha)
for i in range(n * 2):
    z[i] = T.Cast("int32", x[i // 2])"""
    reference = "def reference(x, alpha):\n    return np.exp(x * alpha), np.trunc(x).repeat(2)"
    source = script(body, "a: T.handle, b: T.handle, c: T.handle, alpha: T.float32", reference)
    built = build(forge, source, V, attrs={"alpha": 0.5})
    y, z = built(V)
    np.testing.assert_allclose(y, np.exp(V / 2), rtol=1e-6)
    assert_identical(z, V.astype("int32").repeat(2))
    assert built.manifest.verification.covers == "source"


def test_the_inputs_of_a_prim_func_may_be_left_out(forge):
    built = build(forge, script("for i in range(64):\n    y[i] = x[63 - i]"))
    assert_identical(built(V), V[::-1])


def test_indices_in_the_data_are_drawn_so_that_they_fit(forge):
    buffers = "x: T.Buffer((9, 70), 'float32'), at: T.Buffer((5,), 'int32'), y: T.Buffer((5,), 'float32')"
    at = np.array([8, 0, 3, 3, 1], "int32")
    built = build(forge, script("for i in range(5):\n    y[i] = x[at[i], i]", buffers), A, at)
    assert_identical(built(A, at), A[at, np.arange(5)])


def test_a_failed_assertion_fails_the_run(forge):
    built = build(forge, script('assert x[0] < 50.0, "too large"\nfor i in range(64):\n    y[i] = x[i]'), V)
    assert_identical(built(V), V)
    with pytest.raises(RuntimeError, match="code 1"):
        built(V + 100)


RELAX = """
@I.ir_module
class Net:
    @T.prim_func(private=True, s_tir=True)
    def halves(x: T.Buffer((9, 80), "float32"), a: T.Buffer((9, 40), "float32"), b: T.Buffer((9, 40), "float32")):
        for i in T.parallel(9):
            for j in range(40):
                a[i, j] = x[i, j]
                b[i, j] = x[i, j + 40]

    @R.function
    def main(x: R.Tensor((9, 70), "float32"), w: R.Tensor((70, "n"), "float32")):
        with R.dataflow():
            y = R.nn.relu(R.matmul(x, w)) + R.const(np.full((9, 80), 2, "float32"))
            parts = R.call_tir(Net.halves, (y,), out_ty=[R.Tensor((9, 40), "float32"), R.Tensor((9, 40), "float32")])
            results = (R.reshape(parts[1], (360,)), y, x)
            R.output(results)
        return results
"""


def test_a_relax_module(forge):
    built, y = build(forge, RELAX, A, B), np.maximum(A @ B, 0) + 2
    for got, want in zip(built(A, B), (y[:, 40:].ravel(), y, A), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
    assert [port.name for port in built.manifest.inputs] == ["x", "w"]


BLOCK = "for i in range({}):\n    with T.sblock('y'):\n        v = T.axis.spatial(64, i)\n        y[v] = x[v] + 1.0"
COPY = "for i in range(64):\n    y[i] = x[i]\n"
# fmt: off
WRONG = [
    (BLOCK.format(63), "disagrees with the unscheduled compute"),
    ("for i in range(63):\n    y[i] = x[i]", "disagrees with the unscheduled compute"),
    ("for i in range(64):\n    y[i] = y[i] + x[i]", "disagrees"),
    ("for i in range(65):\n    y[i] = x[i % 64]", 'writes outside its buffer "y"'),
    (COPY + "y[100000] = 1.0", 'writes outside its buffer "y"'),
    ("for i in range(64):\n    y[i] = x[i - 1]", 'reads outside its buffer "x"'),
    ("t = T.alloc_buffer((8,), 'float32')\nfor i in range(64):\n    t[i] = x[i]\n    y[i] = t[i]", 'its buffer "t"'),
    (COPY + "x[3] = 0.0", 'writes to its input "x"'),
    (COPY + "for i in T.parallel(64):\n    y[0] = y[0] + x[i]", 'passes share an element of "y"'),
    (COPY + "for i in T.parallel(63):\n    y[i + 1] = y[i] + x[i]", "disagrees"),
    (COPY + "for i in T.vectorized(8):\n    y[i + 1] = y[i] + x[i]", "disagrees"),
]
# fmt: on


@pytest.mark.parametrize(("body", "words"), WRONG)
def test_a_wrong_kernel_fails_its_job(forge, body, words):
    refusal = refusal_of(forge, script(body), V)
    assert refusal.code == "verification_failed" and words in refusal.message


def test_a_wrong_kernel_fails_where_its_library_cannot_be_run(forge):
    assert build(forge, script(BLOCK.format(64)), V, target=FOREIGN_TARGET).manifest.verification.status == "not_run"
    assert refusal_of(forge, script(BLOCK.format(63)), V, target=FOREIGN_TARGET).code == "verification_failed"


def test_a_schedule_that_changes_the_result_fails(forge):
    source = MATMUL.replace('s.decompose_reduction("c", k)', 's.unsafe_set_dtype("panel", 0, "int8")')
    assert "disagrees with the unscheduled compute" in refusal_of(forge, source, A, B).message


# fmt: off
REFUSALS = [
    (script("for i in range(64):\n    y[i] = z[i]"), [V], f"line {FIRST_LINE + 3}, column 9"),
    (script(COPY), [V[:8]], 'takes float32[64] as "x", and is given float32[8]'),
    (script(COPY), [V, V], "none is left for an output"),
    (script(COPY + "T.call_extern('int32', 'getpid')"), [V], 'calls "getpid"'),
    (script(COPY + "T.call_packed('print')"), [V], "only TVM's runtime has"),
    (script("for i in T.thread_binding(64, 'threadIdx.x'):\n    y[i] = x[i]"), [V], "GPU"),
    ("@R.function\ndef f(x: R.Tensor((64,), 'float32')):\n    return R.unique(x)", [V], "virtual machine"),
]
# fmt: on


@pytest.mark.parametrize(("source", "arrays", "words"), REFUSALS)
def test_what_cannot_be_built_is_refused_with_its_cause(forge, source, arrays, words):
    assert words in refusal_of(forge, source, *arrays).message


def test_a_schedule_needs_fixed_sizes(forge):
    inputs = [{"shape": ["rows", 70]}, {"shape": [70, 80]}]
    assert refusal_of(forge, MATMUL, inputs=inputs, dims={"rows": {"max": 9}}).code == "dynamic_size"


def test_a_float16_sum_may_round_after_each_term(forge):
    a, b = values((8, 256), "float16"), values((256, 8), "float16", seed=1)
    built = build(forge, "def f(a, b):\n    return te.create_prim_func([a, b, topi.matmul(a, b)])", a, b)
    exact = a.astype("float64") @ b
    np.testing.assert_allclose(built(a, b), exact, atol=0.02 * abs(exact).max())


def test_a_schedule_is_not_tuned(forge):
    assert 'leave out "tune"' in refusal_of(forge, MATMUL, A, B, tune=1).message
