"""The machine code for AMX. On a CPU that has all of its target but the tiles, those are trapped and emulated."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest

from opforge.loader import Bundle
from ops.backends.cpu import split_bfloat16_kernels
from tests.e2e.devices.fake_cuda import apart
from tests.support.building import RUNNABLE_TARGETS, assert_identical, run_onnxruntime
from tests.support.dynamic import with_dimensions
from tests.support.quantized import bfloat16_products, integer_products, qdq_network
from tests.support.split_products import exact_layers
from workers.compiler import sources

HAS_TILES = "x86-64-v4-amx" in RUNNABLE_TARGETS
pytestmark = pytest.mark.skipif("x86-64-v4-bf16" not in RUNNABLE_TARGETS, reason="needs AVX-512 with bfloat16")
NETWORKS = {
    "int8": integer_products,
    "QDQ": lambda: (qdq_network(), None),
    "bfloat16": lambda: (bfloat16_products(), None),
}


@pytest.fixture(scope="module")
def traps(tmp_path_factory):
    library = tmp_path_factory.mktemp("amx") / "traps.so"
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", Path(__file__).with_name("trapped_amx.c"), "-o", library], check=True
    )
    return library


def run_trapped(traps, folder, inputs):
    products = ctypes.c_long.in_dll(ctypes.CDLL(str(traps)), "products")
    # The threads of a pool block every signal.
    with Bundle(folder, threads=1) as bundle:
        return bundle(*inputs), products.value


@pytest.fixture
def run(traps, monkeypatch):
    """It gives the results, and whether tiles were multiplied. Without traps, that is whether the code has them."""
    if HAS_TILES:

        def natively(built, inputs):
            code = subprocess.check_output(["objdump", "-d", built.folder / built.manifest.library], text=True)
            with Bundle(built.folder, threads=3) as bundle:
                return bundle(*inputs), "\ttdpb" in code

        return natively
    monkeypatch.setattr(sources, "CHECKED_FLAGS", set(sources.CHECKED_FLAGS) - {"amx_tile"})
    return lambda built, inputs: apart(run_trapped, traps, built.folder, inputs)


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
def test_tile_instructions_give_exact_sums(forge, run, network):
    net, wanted = network()
    built = forge.model(net.model, target="x86-64-v4-amx", verify=False)
    results, products = run(built, net.arrays)
    assert products
    net.check(results, wanted)


def test_float32_in_pieces_gives_exact_sums(forge, run, monkeypatch):
    monkeypatch.setattr(split_bfloat16_kernels, "SCORE", 100)
    model, inputs, wanted = exact_layers()
    built = forge.model(model, target="x86-64-v4-amx", verify=False)
    results, products = run(built, inputs)
    assert products
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.skipif(HAS_TILES, reason="needs a CPU without AMX")
def test_create_refuses_a_cpu_without_tiles(forge):
    built = forge.model(qdq_network().model, target="x86-64-v4-amx", verify=False)
    with pytest.raises(RuntimeError, match="x86-64-v4-amx"):
        Bundle(built.folder)


def test_tiles_follow_dynamic_sizes(forge, run):
    net = qdq_network()
    model, dims = with_dimensions(net.model, [None, None, "h", "w"]), {"h": {"max": 40}, "w": {"max": 50}}
    del model.graph.output[1:], model.graph.node[[node.op_type for node in model.graph.node].index("AveragePool") :]
    built = forge.model(model, dims=dims, target="x86-64-v4-amx", verify=False)
    for x in (net.drawn((1, 3, *sides), "float32") for sides in ((40, 50), (3, 5), (21, 38))):
        (result,), products = run(built, [x])
        assert products or x.size < 100, "only a few rows are left to the vector kernel"
        assert_identical(result, run_onnxruntime(model, x)[0])
