"""The targets of other CPUs, run under QEMU and Wasmtime as a worker runs them."""

import platform
import subprocess

import numpy as np
import pytest

from opforge.errors import OpforgeError
from ops.plugins import load_registry
from tests.e2e.devices.catalogue import EVERY_FUNCTION, NETWORK, OPS, build_ops, check_ops
from tests.e2e.devices.conftest import require_runnable
from tests.support.building import assert_identical, parse_model, ulps, values
from tests.support.dynamic import ATTENTION, ATTENTION_DIMS, PYRAMID, PYRAMID_DIMS
from tests.support.quantized import bfloat16_products, integer_products, qdq_network
from workers.compiler.zig import Zig
from workers.verification import libraries, qemu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
# Where a CPU may lack an instruction, or a compiler may call a helper.
HARD_OPS = {
    "float16": "exp rint pow batch_matmul",
    "bfloat16": "exp subtract batch_matmul",
    "float64": "ceil rint sqrt exp mod pow l2_loss batch_matmul",
    "int8": "mod square maximum",
    "int16": "pow",
    "uint32": "truncatemod greater_equal",
    "int64": "abs mod pow square cumprod batch_matmul",
    "bool": "logical_not logical_and",
}


def running(forge, built):
    target = load_registry().target(built.manifest.target)
    return libraries.guarded_library(built.folder, built.manifest, target, forge.builder.zig_cache)


def test_the_36_ops_agree_with_numpy(forge, emulated):
    wanted = [(op, "float32") for op in OPS] + [(op, dtype) for dtype, ops in HARD_OPS.items() for op in ops.split()]
    graph, artifact, _ = build_ops(forge, emulated, wanted)
    assert len({call.definition for call in graph.calls}) == 36
    assert artifact.manifest.flushes_denormals == (emulated == "armv7" or None)
    with artifact.start() as run:
        check_ops(graph, run, flushes=emulated == "armv7")


def test_a_network_is_verified_by_its_job(forge, emulated):
    built = forge.model(NETWORK, target=emulated)
    verification = built.manifest.verification
    assert (verification.status, verification.oracle) == ("passed", "onnxruntime")
    assert {"winograd_conv", "depthwise_conv", "direct_conv"} <= set(built.kernels)
    target = load_registry().target(emulated)
    assert verification.emulator == (None if target.machine == platform.machine() else target.emulator[0])


def test_dynamic_dimensions_are_verified_by_their_job(forge, emulated):
    for model, dims in ((PYRAMID, PYRAMID_DIMS), (ATTENTION, ATTENTION_DIMS)):
        verification = forge.model(model, dims=dims, target=emulated).manifest.verification
        assert {"largest", "smallest", "odd"} <= {each.partition(" ")[0] for each in verification.samples}


def test_each_function_and_cast_links_and_is_verified(forge, emulated):
    assert forge.spec(**EVERY_FUNCTION, target=emulated).manifest.verification.status == "passed"


def test_a_bad_index_fails_the_run_and_the_next_one_works(forge, emulated):
    built = forge.model(parse_model("g (float[9] x, int64[5] i) => (y) { y = Gather(x, i) }"), target=emulated)
    x = values(9)
    with running(forge, built) as run:
        # Its low 32 bits are in range.
        with pytest.raises(RuntimeError, match="code 1"):
            run([x, np.array([0, 1, 2**32 + 1, 3, 4])])
        assert_identical(run([x, np.array([8, -1, 0, 3, 3])])[0], x[[8, -1, 0, 3, 3]])


def test_armv7_flushes_denormals_and_verification_allows_that_there_alone(forge):
    require_runnable("armv7")
    x = np.resize(np.float32([-100, -1]), 64)
    with running(forge, forge.op("exp", x, target="armv7")) as run:
        (y,) = run([x])
    assert (y[::2] == 0).all() and ulps(y[1::2], np.exp(x[1::2].astype("float64"))).max() <= 4
    # From a denormal on, the two differ without bound.
    custom = forge.spec(source="def f(x):\n    return log(exp(x))", inputs=[{"shape": [999]}], target="armv7")
    assert "special" in custom.manifest.verification.samples
    graph, artifact, _ = build_ops(forge, "armv7", [("exp", "float32")])
    with artifact.start() as run, pytest.raises(OpforgeError, match=r"is 0\.0 and should be"):
        check_ops(graph, run, flushes=False)


@pytest.mark.parametrize(
    ("target", "cpu"), [("armv7", "cortex-a9,neon=off"), ("riscv64-v", "sifive-u54")], ids=["armv7", "riscv64-v"]
)
def test_the_example_runs_from_the_static_library_and_create_checks_the_cpu(forge, target, cpu):
    require_runnable(target)
    built = forge.op("exp", values(9), target=target, verify=False)
    chosen, helpers = load_registry().target(target), ["-fcompiler-rt"] * (target == "armv7")
    Zig(chosen, built.folder, forge.builder.zig_cache).build("exe", "-lc", *helpers, "example.c", "libop_exp.a")
    able, unable = (
        subprocess.run([*qemu.qemu_command(chosen), *more, built.folder / "example"], capture_output=True, text=True)
        for more in ([], ["-cpu", cpu])
    )
    assert able.stdout == "output 0, float32[9]: 2.71828 2.71828 2.71828 2.71828 ...\n"
    assert (unable.returncode, unable.stderr) == (1, f"this machine cannot run {target} code\n")


def test_a_library_that_crashes_its_emulator_fails_its_job(forge, monkeypatch):
    require_runnable("riscv64")
    with_vectors = load_registry().target("riscv64-v").llvm
    monkeypatch.setitem(load_registry().target("riscv64").llvm, "mattr", with_vectors["mattr"])
    with pytest.raises(OpforgeError, match="qemu-riscv64 ended with -4") as caught:
        forge.op("exp", values(99), target="riscv64")
    assert caught.value.code == "verification_failed"


def test_what_would_take_qemu_minutes_is_run_only_on_demand(forge, monkeypatch):
    require_runnable("riscv64")
    monkeypatch.setattr(libraries, "MAX_QEMU_FLOPS", 1000)
    x = values((8, 8))
    built = forge.op("batch_matmul", x, x, target="riscv64")
    assert (built.manifest.flops, built.manifest.verification.status) == (1024, "not_run")
    assert '{"required": true}' in built.manifest.verification.reason
    demanded = forge.op("batch_matmul", x, x, target="riscv64", verify={"required": True})
    assert demanded.manifest.verification.status == "passed"


@pytest.mark.parametrize("emulated", ["aarch64", "aarch64-dotprod", "aarch64-i8mm", "armv7", "riscv64-v", "wasm32"])
def test_narrow_products_are_exact(forge, emulated):
    require_runnable(emulated)
    products, sums = integer_products()
    for net, wanted in ((products, sums), (qdq_network(), None), (bfloat16_products(), None)):
        with running(forge, forge.model(net.model, target=emulated, verify=False)) as run:
            net.check(run(net.arrays), wanted)


def test_each_variant_for_arm_is_verified_on_a_cpu_that_has_no_more(forge):
    require_runnable("aarch64")
    manifest = forge.model(qdq_network().model, target="aarch64-any").manifest
    assert (manifest.variants, manifest.verification.status) == (["aarch64-dotprod", "aarch64"], "passed")
