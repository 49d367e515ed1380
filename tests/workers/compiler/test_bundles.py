"""Bundles as a C or Python programmer meets them."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opforge.loader import Bundle
from tests.support.building import HOST, Forge, assert_identical, needs_cc, parse_model, values
from workers.artifacts import write_zip


def needs(program):
    # CI installs these, so there a missing one is a failure.
    return pytest.mark.skipif(not shutil.which(program) and not os.environ.get("CI"), reason=f"needs {program}")


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


def build_example(built, *link):
    run("cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "example.c", *link, "-o", "example", cwd=built.folder)
    return built.folder / "example"


@needs_cc
@pytest.mark.parametrize("link", [("libop_exp.a", "-lm", "-pthread"), ("-L.", "-lop_exp", "-Wl,-rpath,$ORIGIN")])
def test_the_example_runs_with_either_library(forge, link):
    example = build_example(forge.op("exp", values(9)), *link)
    assert run(example) == "output 0, float32[9]: 2.71828 2.71828 2.71828 2.71828 ...\n"


@needs_cc
@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v4", "aarch64"])
def test_a_bundle_needs_only_the_c_library_and_exports_only_its_own_names(forge, target):
    built = forge.op("pow", values(100, "float16"), values(100, "float16"), target=target, name="mine", verify=False)
    libraries = set(re.findall(r"Shared library: \[(.*)\]", run("readelf", "-d", built.folder / "libmine.so")))
    assert libraries <= {"libc.so.6", "libm.so.6", "libpthread.so.0"}
    for library, table in (("libmine.so", "--dyn-syms"), ("libmine.a", "--syms")):
        rows = [line.split() for line in run("readelf", "-W", table, built.folder / library).splitlines()]
        defined = {row[7] for row in rows if len(row) > 7 and row[4] in ("GLOBAL", "WEAK") and row[6] != "UND"}
        assert {"mine_create", "mine_run", "mine_output_shape", "mine_destroy"} <= defined
        assert all(symbol.startswith("mine_") for symbol in defined)


@needs_cc
def test_two_static_bundles_link_into_one_program(forge, tmp_path):
    first = forge.spec(op="subtract", inputs=[{"shape": [2]}, {"value": [1, 2]}], name="first")
    second = forge.spec(op="batch_matmul", inputs=[{"shape": [1, 2]}, {"value": [[10], [100]]}], name="second")
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "first.h"
        #include "second.h"
        int main(void) {
            float x[] = {4, 7}, y[2], z[1];
            void *a = first_create(0), *b = second_create(2);
            int status = first_run(a, (const void *[]){x}, (void *[]){y}) | second_run(b, (const void *[]){y}, (void *[]){z});
            printf("%g %d %d", z[0], (int)first_output_shape(a, 0)[0], first_run(a, NULL, NULL) == first_ERROR_NULL_POINTER);
            first_destroy(a), second_destroy(b), first_destroy(NULL);
            return status;
        }""")
    parts = [f"-I{first.folder}", f"-I{second.folder}", first.folder / "libfirst.a", second.folder / "libsecond.a"]
    run("cc", "main.c", *parts, "-lm", "-pthread", "-o", "main", cwd=tmp_path)
    assert run(tmp_path / "main") == "530 2 1"


@needs_cc
@needs("qemu-x86_64")
@pytest.mark.skipif(not HOST.startswith("x86"), reason="links with the system's compiler")
@pytest.mark.parametrize(
    ("target", "cpu", "runs"),
    [
        ("x86-64-v2", "core2duo", False),
        ("x86-64-v2", "Nehalem", True),
        ("x86-64-v3", "SandyBridge", False),
        ("x86-64-v3", "Haswell", True),
        ("x86-64-v4", "Haswell", False),
    ],
)
def test_create_gives_null_on_a_cpu_without_the_instructions(forge, target, cpu, runs):
    example = build_example(forge.op("exp", values(99), target=target, verify=False), "libop_exp.a", "-lm", "-pthread")
    done = subprocess.run(["qemu-x86_64", "-cpu", cpu, example], capture_output=True, text=True)
    assert done.returncode == (0 if runs else 1)
    assert ("2.71828" in done.stdout) if runs else (f"cannot run {target}" in done.stderr)


def test_contexts_run_side_by_side(forge):
    x = values((300, 200))
    built = forge.op("batch_matmul", x, x.T)

    def worst_error(seed):
        mine = values(x.shape, seed=seed)
        want = mine.astype("float64") @ mine.T
        with Bundle(built.folder, threads=seed) as bundle:
            return max(abs(bundle(mine, mine.T)[0] - want).max() for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(worst_error, range(8))) < 1e-2


@pytest.mark.parametrize("skew", [1, 7, 15])
def test_buffers_need_only_their_elements_alignment(forge, skew):
    x = values(10_000 + skew)[skew:]
    around = np.full(10_100, 7, "float32")
    with Bundle(forge.op("negative", x).folder) as bundle:
        bundle(x, out=[around[skew + 3 :][:10_000]])
    assert_identical(around, np.concatenate([[7] * (skew + 3), -x, [7] * (97 - skew)], dtype="float32"))


def test_no_read_passes_the_end_of_an_input(forge):
    """The input ends at a page that cannot be read, in a process of its own."""
    built = forge.op("batch_matmul", values((37, 21)), values((21, 3)))
    script = f"""if True:
        import ctypes, mmap, numpy as np
        from opforge_bundle import Bundle
        def at_edge(*shape):
            pages = np.frombuffer(mmap.mmap(-1, 2 * {os.sysconf("SC_PAGESIZE")}), "float32").reshape(2, -1)
            pages[0] = 1
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages[1].ctypes.data), pages[1].nbytes, 0) == 0
            return pages[0, -np.prod(shape):].reshape(shape)
        print(Bundle()(at_edge(37, 21), at_edge(21, 3))[0].mean())"""
    assert run(sys.executable, "-c", script, cwd=built.folder) == "21.0\n"


def test_the_same_request_gives_the_same_bytes_in_another_process(forge, tmp_path):
    text = "g (float[1,4,9,9] x) => (y) { c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) j = Concat<axis=1>(r, x) y = Softmax(j) }"
    write_zip(forge.model(parse_model(text, w=(20, 4, 3, 3))).folder, tmp_path / "here.zip")
    script = f"""if True:
        from pathlib import Path
        from {Forge.__module__} import Forge, parse_model
        from workers.artifacts import write_zip
        root = Path({str(tmp_path)!r})
        write_zip(Forge(root).model(parse_model({text!r}, w=(20, 4, 3, 3))).folder, root / "there.zip")"""
    run(sys.executable, "-c", script)
    assert (tmp_path / "here.zip").read_bytes() == (tmp_path / "there.zip").read_bytes()


def test_output_shape_gives_the_sizes_or_null(forge):
    built = forge.op("tile", values((2, 3)), attrs={"multiples": [2, 5]})
    output_shape = ctypes.CDLL(built.folder / "libtile.so").tile_output_shape
    output_shape.restype = ctypes.POINTER(ctypes.c_int64)
    assert output_shape(None, 0)[:2] == [4, 15]
    assert not output_shape(None, 1)


def test_the_loader_refuses_what_the_library_would_misread(forge):
    x = values((2, 3))
    bundle = Bundle(forge.op("abs", x).folder)
    assert_identical(bundle(np.asfortranarray(x))[0], abs(x))
    for arguments, keywords, complaint in (
        ([x.astype("float64")], {}, r"x must be float32\[2, 3\], not float64"),
        ([x.T], {}, r"not float32\[3, 2\]"),
        ([x, x], {}, "but 2 were given"),
        ([x], {"out": [x]}, "overlap no other"),
    ):
        with pytest.raises((ValueError, TypeError), match=complaint):
            bundle(*arguments, **keywords)
    bundle.close()
    with pytest.raises(RuntimeError, match="closed"):
        bundle(x)


@needs_cc
def test_tensor_names_stay_text_in_generated_code(forge):
    model = parse_model("g (float[2] x) => (y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = name = '*/\n#error "ü" \\ ??/ %s {{ x }}'
    built = forge.model(model)
    assert built.manifest.inputs[0].name == name
    assert run(build_example(built, "libnet.a", "-lm", "-pthread")) == "output 0, float32[2]: -1 -1\n"
