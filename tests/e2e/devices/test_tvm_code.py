"""Loops that stock TVM lowers, on every CPU target."""

import pytest

from tests.e2e.devices.conftest import require_runnable
from tests.support.building import CPU_TARGETS, values
from tests.support.tvm_code import build, refusal_of
from workers.verification.abilities import ability

# It has a parallel loop with a buffer for each task, one in the arena, the C library's maths, and float16.
SOURCE = """
def f(a, b, h):
    k = te.reduce_axis((0, 70), "k")
    left = te.compute(a.shape, lambda i, q: te.tanh(a[i, q]) + te.exp(a[i, q] / 4) + te.floor(a[i, q]), name="left")
    panel = te.compute(b.shape, lambda q, j: b[q, j] + (h[j] * h[j]).astype("float32"), name="panel")
    c = te.compute((9, 80), lambda i, j: te.sum(left[i, k] * panel[k, j], axis=k), name="c")
    s = s_tir.Schedule(te.create_prim_func([a, b, h, c]))
    i, j, k = s.get_loops("c")
    jo, ji = s.split(j, [None, 16])
    s.reorder(jo, i, k, ji)
    s.compute_at("panel", jo)
    s.vectorize(ji)
    s.vectorize(s.get_loops("panel")[-1])
    s.parallel(jo)
    return s
"""
INPUTS = values((9, 70)), values((70, 80), seed=1), values(80, "float16", seed=2)


@pytest.mark.parametrize("target", CPU_TARGETS, ids=lambda target: target.name)
def test_a_schedule_links_for_every_cpu_and_is_right_where_it_can_be_run(forge, target):
    built = build(forge, SOURCE, *INPUTS, target=target.name)
    runs = all(ability(each).runs for each in target.variants or [target])
    assert built.manifest.verification.status == ("passed" if runs else "not_run"), built.manifest.verification.reason
    assert (built.folder / built.manifest.library).exists()


INTRINSIC = """
@T.prim_func(s_tir=True)
def f(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    zeros = T.Broadcast(T.float32(0), 8)
    y[0:8] = T.call_llvm_pure_intrin("float32x8", "llvm.x86.avx.max.ps.256", x.vload(0, "float32x8"), zeros)

def reference(x):
    return np.maximum(x, 0)
"""


def test_an_intrinsic_is_refused_for_a_cpu_that_lacks_it(forge):
    require_runnable("x86-64-v3")
    assert build(forge, INTRINSIC, values(8), target="x86-64-v3").manifest.verification.status == "passed"
    for target in ("x86-64-v2", "aarch64"):
        assert refusal_of(forge, INTRINSIC, values(8), target=target).code == "unsupported_target"


def test_a_function_that_the_c_library_lacks_is_named(forge):
    source = "def f(x):\n    return te.create_prim_func([x, x.astype('float16')])"
    assert "__truncdfhf2" in refusal_of(forge, source, values(8, "float64"), target="x86-64-v2").message


def test_beside_a_gpu_a_compute_goes_there_and_a_schedule_stays_on_the_cpu(forge):
    require_runnable("opencl")
    in_te = build(forge, "def f(a, b, h):\n    return topi.nn.softmax(topi.matmul(a, b))", *INPUTS, target="opencl")
    scheduled = build(forge, SOURCE, *INPUTS, target="opencl")
    assert [{each.device for each in x.manifest.kernels} for x in (in_te, scheduled)] == [{"opencl"}, {"cpu"}]
    assert [x.manifest.verification.status for x in (in_te, scheduled)] == ["passed"] * 2
