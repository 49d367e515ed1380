"""The sources in examples/ops, and the kernels that they get."""

# ruff: noqa: E501

from pathlib import Path

import numpy as np
import pytest

from benchmarks import custom
from tests.ops.dsl.python import assert_agrees, ports
from tests.support.building import values

EXAMPLES = Path(__file__).parents[3] / "examples" / "ops"
IMAGES = values((2, 3, 7, 9))
THETA = np.array([[0.9, 0.2, 0.1, -0.3, 0.8, 0], [1, 0, 0, 0, 1, 0]], "float32")


def example(forge, name, *arrays, **fields):
    return forge.spec(source=(EXAMPLES / f"{name}.py").read_text(), inputs=ports(*arrays), **fields)


@pytest.mark.parametrize(
    ("name", "arrays", "attrs"),
    [
        ("spatial_transformer", [IMAGES, THETA], {}),
        ("spatial_transformer", [IMAGES.astype("float64"), THETA.astype("float64")], {"output_h": 5, "output_w": 20}),
        ("upsample", [IMAGES], {"scale": 2}),
        ("upsample", [IMAGES.astype("int8")], {"scale": 3, "data_format": "channels_last"}),
        ("reduction", [IMAGES], {"operation": "SUMSQ", "axis": -2, "coeff": 0.5}),
        ("reduction", [IMAGES], {"operation": "MEAN", "axis": 1}),
    ],
)
def test_a_rewritten_op_agrees_with_the_built_in_one(forge, name, arrays, attrs):
    built = example(forge, name, *arrays, attrs=attrs, verify={"required": True})
    assert_agrees(built(*arrays), forge.run(f"caffe.{name}", *arrays, attrs=attrs))


@pytest.mark.parametrize(
    ("name", "numpy", "arrays"),
    [
        ("mish", custom.mish, [values((5, 40))]),
        ("rms_norm", custom.rms_norm, [values((5, 40)), values((40,))]),
        ("pairwise_distances", custom.pairwise_distances, [values((9, 70)), values((7, 70), seed=1)]),
        ("box_iou", custom.box_iou, [custom.boxes(9), custom.boxes(40)]),
        ("rotary_embedding", custom.rotary_embedding(5, 20), [values((3, 5, 40))]),
        ("stencil", custom.stencil, [values((6, 40)), values((3, 3))]),
    ],
)
def test_an_example_agrees_with_numpy(forge, name, numpy, arrays):
    assert_agrees(example(forge, name, *arrays)(*arrays), numpy(*arrays))


def test_a_contraction_gets_the_matmul_kernel_and_its_epilogue(forge):
    a, b = values((40, 30)), values((30, 50), seed=1)
    built = example(forge, "scaled_matmul_relu", a, b, attrs={"alpha": 0.5})
    assert_agrees(built(a, b), np.maximum(0.5 * a @ b, 0))
    assert (built.kernels[0], len(built.manifest.steps)) == ("packed_matmul", 1)
    assert [port.name for port in (*built.manifest.inputs, *built.manifest.outputs)] == ["a", "b", "output"]


def test_other_spellings_of_a_contraction_get_it_too(forge):
    source = """
    def products(a, b, images, filters):
        def by_loop(i, j):
            total = 0
            for r in range(30):
                total += a[i, r] * b[r, j]
            return total

        def scaled(i, j):
            return sum(a[i, r] * b[r, j] * 0.5 * 2 for r in range(30))

        def pixel(i, j, c):
            return images[i, j, c] if 0 <= i < 8 and 0 <= j < 9 else 0

        def convolved(i, j, f):
            return sum(pixel(i + r - 1, j + s - 1, c) * filters[r, s, c, f] for r in range(3) for s in range(3) for c in range(4))

        return compute((40, 50), by_loop), (a[:, :, None] * b).sum(1), compute((40, 50), scaled), compute((8, 9, 32), convolved)
    """
    arrays = [values((40, 30)), values((30, 50), seed=1), values((8, 9, 4)), values((3, 3, 4, 32))]
    built = forge.spec(source=source, inputs=ports(*arrays))
    assert sum("packed_matmul" in kernel for kernel in built.kernels) == 3 and "direct_conv" in built.kernels
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(arrays[2], [(1, 1), (1, 1), (0, 0)]), (3, 3), (0, 1))
    wanted = [arrays[0] @ arrays[1]] * 3 + [np.einsum("ijcrs,rscf->ijf", windows, arrays[3])]
    for got, want in zip(built(*arrays), wanted, strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-4)
