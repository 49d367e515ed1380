"""Dynamic dimensions on `/compile`, and as the C ABI and the loader show them."""

import subprocess

import numpy as np
import pytest

from opforge import InputError
from opforge.loader import BAD_DIMS, Bundle
from tests.support.building import needs_cc, values
from tests.support.dynamic import ATTENTION, ATTENTION_DIMS, PYRAMID, PYRAMID_DIMS, tokens

RANGES = {"n": {"min": 0, "max": 70}, "k": {"max": 45}}
# The op or its source, its inputs' shapes, and NumPy's own.
OPS = [
    ("def f(x): return pad(x, ((0, 0), (2, 1)), 'reflect')", ["n,k"], lambda x: np.pad(x, ((0, 0), (2, 1)), "reflect")),
    ("subtract", ["n,k", "k"], np.subtract),
    ("batch_matmul", ["n,k", "k,33"], np.matmul),
    ("batch_matmul", ["2,5,n", "2,n,k"], np.matmul),
    ("l2_loss", ["n,k"], lambda x: np.asarray((x * x).sum() / 2)),
    ("onnx.Softmax", ["n,k"], lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    ("def f(x): return x - x.mean(axis=1, keepdims=True)", ["n,k"], lambda x: x - x.mean(1, keepdims=True)),
    ("def f(x): return x.reshape(-1)[::-2] * len(x)", ["n,k"], lambda x: x.reshape(-1)[::-2] * len(x)),
    ("def f(x, y): return concatenate([x, y[None], x])", ["n,k", "k"], lambda x, y: np.concatenate([x, y[None], x])),
    (
        "def f(x): return compute((len(x),) * 2, lambda i, j: max(abs(x[i, r] - x[j, r]) for r in range(x.shape[1])))",
        ["n,k"],
        lambda x: np.abs(x[:, None] - x).max(2),
    ),
]


def spec_of(op, shapes):
    shapes = [[int(size) if size.isdigit() else size for size in shape.split(",")] for shape in shapes]
    return {"source" if op.startswith("def") else "op": op, "inputs": [{"shape": x} for x in shapes], "dims": RANGES}


@pytest.mark.parametrize(("op", "shapes", "numpy"), OPS, ids=[row[0][:40] for row in OPS])
def test_an_op_at_every_size(forge, op, shapes, numpy):
    built = forge.spec(**(spec := spec_of(op, shapes)))
    assert built.manifest.verification.status == "passed"
    with Bundle(built.folder) as bundle:
        for n, k in ((70, 45), (1, 1), (0, 3), (17, 16), (8, 33)):
            arrays = [values([{"n": n, "k": k}.get(size, size) for size in x["shape"]]) for x in spec["inputs"]]
            np.testing.assert_allclose(bundle(*arrays)[0], numpy(*arrays), 1e-4, 1e-4, strict=True)


def test_a_name_with_no_range_is_refused_with_the_dims_to_send(forge):
    with pytest.raises(InputError, match=r'no max for "k"; send, for example, "dims": \{"n": 4, "k": \{"max": 512'):
        forge.spec(**spec_of("exp", ["n,k"]) | {"dims": {"n": 4}})


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("return x * (f'{len(x)}' == '6')", "a dynamic size has no text"),
        ("return compute(x.shape, lambda i, j: x[i, j - 1])", r"line 1, .* to wrap around.* at the sizes typical"),
        ("assert len(x) == x.shape[1], f'{len(x)} rows'; return x", "it needs (n = k|k = n), so change their max"),
    ],
)
def test_a_source_that_a_static_build_would_not_agree_with_is_refused(forge, body, complaint):
    with pytest.raises(InputError, match=complaint):
        forge.spec(**spec_of(f"def f(x): {body}", ["n,k"]))


def test_sizes_at_which_python_would_divide_by_zero_are_refused(forge):
    built = forge.spec(**spec_of("def f(x): return x * (6 // (len(x) - 2) if x.shape[1] > 1 else 1)", ["n,k"]))
    assert (built(np.ones((4, 2), "float32"))[0, 0], built(np.ones((2, 1), "float32"))[0, 0]) == (3, 1)
    with pytest.raises(ValueError, match="cannot run with n = 2, k = 2"):
        built(values((2, 2)))


def test_a_fixed_dimension_gives_the_static_library(forge):
    fixed = forge.spec(**spec_of("exp", ["n,k"]) | {"dims": {"n": 4, "k": {"min": 6, "max": 7, "step": 3}}})
    assert fixed.manifest.request == forge.op("exp", values((4, 6))).manifest.request


@pytest.fixture(scope="module")
def pyramid(forge):
    return forge.model(PYRAMID, dims=PYRAMID_DIMS, name="net", verify=False)


def test_the_manifest_has_the_ranges_and_the_largest_shapes(pyramid):
    ranges = [tuple(each.model_dump().values()) for each in pyramid.manifest.dims]
    assert ranges == [("n", 1, 3, 1), ("h", 4, 72, 4), ("w", 1, 100, 1)]
    assert [(port.shape, port.axes) for port in pyramid.manifest.inputs + pyramid.manifest.outputs] == [
        ([3, 3, 72, 100], ["n", None, "h", "w"]),
        ([3, 2, 72, 100], ["n", None, "h", None]),
        ([3, 10], ["n", None]),
    ]


def test_sizes_hold_until_others_are_accepted(pyramid):
    with Bundle(pyramid.folder) as bundle:
        context = bundle.context
        assert context.output_shape(0, 4) == [3, 2, 72, 100]
        assert (context.set_dims([2, 8, 7]), context.output_shape(0, 4)) == (0, [2, 2, 8, 8])
        # At a width of 10, the pyramid's levels do not fit.
        for sizes in ([0, 8, 8], [4, 8, 8], [1, 6, 8], [1, 8, -(2**63)], [1, 2**32 + 8, 8], [1, 8, 10]):
            assert (context.set_dims(sizes), context.output_shape(0, 4)) == (BAD_DIMS, [2, 2, 8, 8])


def test_the_loader_takes_inputs_by_name_and_says_which_size_is_wrong(forge):
    with Bundle(forge.model(ATTENTION, dims=ATTENTION_DIMS, verify=False).folder) as bundle:
        ids, mask = tokens(2, 9)
        (y,), room = bundle(ids, mask), np.empty((4, 80, 35), "float32")
        for same in (bundle(mask=mask, ids=ids), bundle({"ids": ids, "mask": mask}), bundle(ids, mask, out=[room])):
            np.testing.assert_array_equal(same[0], y, strict=True)
        for inputs, complaint in (
            ([ids, mask[:, :8]], "tokens is 9 in ids, and 8 in mask"),
            (tokens(1, 81), "tokens is 81 in ids; it must be from 1 to 80"),
            ([ids[0], mask], r"ids must be int64\[batch, tokens\], not int64\[9\]"),
        ):
            with pytest.raises(ValueError, match=complaint):
                bundle(*inputs)


# It counts the allocations of a run, and the pages that it touches.
PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include "wide.h"

static long allocations;
void *__real_malloc(size_t), *__real_calloc(size_t, size_t);
void *__wrap_malloc(size_t size) { return allocations++, __real_malloc(size); }
void *__wrap_calloc(size_t count, size_t size) { return allocations++, __real_calloc(count, size); }

static long pages(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt;
}

int main(void) {
    static float x[3 * 8 * 8], map[2 * 8 * 8], scores[10];
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    void *context = wide_create(1);
    const int64_t dims[] = {1, 8, 8};
    long before = pages(), allocated = allocations;
    int status = wide_set_dims(context, dims) || wide_run(context, (const void *[]){x}, (void *[]){map, scores});
    printf("%d %ld %ld", status, allocations - allocated, pages() - before);
}
"""


@needs_cc
def test_a_small_run_allocates_nothing_and_touches_little_of_a_large_arena(forge):
    built = forge.model(
        PYRAMID, dims={name: {"max": 256} for name in "nhw"} | {"n": {"max": 32}}, name="wide", verify=False
    )
    (built.folder / "main.c").write_text(PROGRAM)
    link = ["libwide.a", "-lm", "-pthread", "-Wl,--wrap=malloc,--wrap=calloc"]
    subprocess.run(["cc", "main.c", *link, "-o", "main"], cwd=built.folder, check=True)
    status, allocations, pages = map(int, subprocess.check_output([built.folder / "main"]).split())
    assert (status, allocations) == (0, 0)
    assert pages * 4096 < built.manifest.arena_bytes / 100


@needs_cc
def test_the_example_runs(pyramid):
    command = ["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "example.c", "libnet.a", "-lm", "-pthread"]
    subprocess.run(command, cwd=pyramid.folder, check=True)
    assert "output 1, float32[" in subprocess.check_output([pyramid.folder / "a.out"], text=True)
