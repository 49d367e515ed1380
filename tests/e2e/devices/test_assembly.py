"""The hot loops of each target multiply whole vectors, and keep their values in registers."""

import platform

import capstone
import lief
import pytest
import wasmtime

from ops.backends.cpu import split_bfloat16_kernels
from ops.plugins import load_registry
from tests.e2e.devices.assembly import assembly_of, innermost_loops, loops_by_function
from tests.support.building import parse_model, values

LAYERS = parse_model(
    """g (float[96,256] a, float[1,32,28,28] x, float[4096] e) => (matmul, winograd, strided, depthwise, exp, floor) {
        matmul = MatMul(a, wide) winograd = Conv<pads=[1,1,1,1]>(x, square) strided = Conv<strides=[2,2]>(x, square)
        depthwise = Conv<group=32>(x, each) exp = Exp(e) floor = Floor(e)
    }""",
    wide=(256, 192),
    square=(32, 32, 3, 3),
    each=(32, 1, 3, 3),
)
PRODUCTS = ("matmul", "winograd", "strided")
# The fewest multiplications in a product's tile, and the most instructions for each.
TILES = {"aarch64": (20, 2), "armv7": (10, 3.5), "riscv64": (20, 2), "riscv64-v": (20, 2.5), "wasm32": (8, 13)}


@pytest.mark.parametrize("target", TILES)
def test_hot_loops_are_vectorised_and_do_not_spill(forge, target):
    built, assembly = assembly_of(lambda: forge.model(LAYERS, target=target, verify=False))
    by_function, (fewest, most_instructions) = (
        loops_by_function(assembly, load_registry().target(target).machine),
        TILES[target],
    )

    def products(loop):
        return loop.scalar_arithmetic if target == "riscv64" else loop.vector_products

    for layer in (port.name for port in built.manifest.outputs):
        loops = [loop for step in built.manifest.steps if layer in step.nodes for loop in by_function[step.symbol]]
        hot = max(loops, key=lambda loop: products(loop) / (len(loop.lines) if layer in PRODUCTS else 1))
        listing = "\n".join([layer, *hot.lines])
        assert not any(loop.calls for loop in (loops if layer == "floor" else [hot])), listing
        assert target == "riscv64" or not hot.scalar_arithmetic, listing
        assert products(hot) >= fewest or layer == "floor", listing
        if layer in PRODUCTS:
            assert not hot.spills and len(hot.lines) <= most_instructions * products(hot), listing
        else:
            assert hot.spills <= len(hot.lines) / 100, listing


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86-64 has the fewest registers")
def test_an_engine_keeps_the_sums_of_a_webassembly_tile_in_registers(forge):
    net = parse_model("g (float[96,256] a) => (y) { y = MatMul(a, w) }", w=(256, 192))
    built = forge.model(net, target="wasm32", verify=False)
    compiled = wasmtime.Module.from_file(wasmtime.Engine(), built.folder / "net.wasm").serialize()
    text = lief.ELF.parse(list(compiled)).get_section(".text")
    reader = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    reader.syntax, reader.skipdata = capstone.CS_OPT_SYNTAX_ATT, True
    lines = [
        line for at, _, *words in reader.disasm_lite(bytes(text.content), 0) for line in (f"{at:#x}:", " ".join(words))
    ]
    hot = max(innermost_loops(lines, "x86_64"), key=lambda loop: loop.vector_products)
    assert hot.vector_products >= 8 and not hot.spills, "\n".join(hot.lines)


@pytest.mark.parametrize(
    ("target", "instruction", "fewest", "most_instructions"),
    [
        ("x86-64-v2", "pmaddubsw", 10, 6),
        ("x86-64-v3", "vpmaddubsw", 10, 4.3),
        ("x86-64-v4", "vpmaddubsw", 20, 3.7),
        ("x86-64-v3-vnni", "vpdpbusd", 10, 2.1),
        ("x86-64-v4-vnni", "vpdpbusd", 20, 1.7),
        ("x86-64-v4-amx", "tdpbusd", 4, 10),
        ("aarch64-dotprod", "sdot", 20, 2),
        ("aarch64-i8mm", "smmla", 16, 2.4),
        ("wasm32", "i32x4.dot_i16x8_s", 8, 13),
        ("x86-64-v4-bf16", "vdpbf16ps", 20, 1.7),
        ("x86-64-v4-amx", "tdpbf16ps", 4, 10),
        ("aarch64-i8mm", "bfmmla", 16, 2.4),
    ],
)
def test_narrow_products_use_the_targets_instruction(forge, target, instruction, fewest, most_instructions):
    net = parse_model("g (uint8[96,2048] a) => (y) { y = MatMulInteger(a, w) }", w=values((2048, 192), "int8"))
    options = {"precision": "bfloat16"} if "bf" in instruction else {}
    if options:
        net = parse_model("g (float[96,2048] a) => (y) { y = MatMul(a, w) }", w=(2048, 192))
    _, assembly = assembly_of(lambda: forge.model(net, target=target, verify=False, **options))
    functions = loops_by_function(assembly.replace("{vex}\t", ""), load_registry().target(target).machine)

    def products(loop):
        return sum(line.startswith(instruction) for line in loop.lines)

    # A guard has the same products as its tile, and takes their least.
    loops = [loop for loops in functions.values() for loop in loops if "pminsw" not in "".join(loop.lines)]
    hot = max(loops, key=products)
    listing = "\n".join(hot.lines)
    assert products(hot) >= fewest and not hot.spills, listing
    # How much is prefetched depends on the size of the weights, and not on the microkernel.
    assert sum(not line.startswith("prefetch") for line in hot.lines) <= most_instructions * products(hot), listing


def test_float32_in_pieces_takes_six_tile_products_and_does_not_spill(forge, monkeypatch):
    monkeypatch.setattr(split_bfloat16_kernels, "SCORE", 100)
    net = parse_model("g (float[96,2048] a) => (y) { y = MatMul(a, w) }", w=(2048, 192))
    _, assembly = assembly_of(lambda: forge.model(net, target="x86-64-v4-amx", verify=False))
    loops = [loop for each in loops_by_function(assembly, "x86_64").values() for loop in each]

    def count(loop, instruction):
        return sum(line.startswith(instruction) for line in loop.lines)

    hot = [loop for loop in loops if count(loop, "tdpbf16ps")]
    # LLVM may unroll the short loop of the high pieces.
    assert max(count(loop, "tdpbf16ps") for loop in hot) == 20 and len(hot) == 2
    for loop in hot:
        listing, products = "\n".join(loop.lines), count(loop, "tdpbf16ps")
        assert count(loop, "tileloadd") == (12 if products == 20 else products), listing
        assert len(loop.lines) - count(loop, "prefetch") <= 4 * products, listing
        assert not any(line.endswith("(%rsp)") for line in loop.lines), listing
    assert not any(loop.spills for loop in loops)
