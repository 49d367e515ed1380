"""A library's bytes are the same whichever CPU the worker has."""

import hashlib
import os
import subprocess
import sys
from decimal import Decimal, localcontext
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy._core._multiarray_umath import __cpu_dispatch__

from ops.library import reproducible
from tests.support.building import Forge, assert_identical, parse_model, run_onnxruntime
from workers.converters.tensorflow import resampling, spectra
from workers.graph.float_folding import FUNCTIONS

# NumPy, its BLAS and the C library as on a CPU with no AVX and no FMA.
OLD_CPU = {
    "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
    "OPENBLAS_CORETYPE": "Nehalem",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX,-AVX2,-FMA,-FMA4,-AVX512F",
}
UNARY = [op for op in FUNCTIONS.split() if onnx.defs.has(op, 21)]
UNARY += ["Elu", "Gelu", "Mish", "Selu", "Softmax", "LpNormalization", "ReduceLogSumExp", "ReduceSum", "ReduceL2"]
FOLDED = [f"{op}(a)" for op in UNARY] + ["Pow(b, a)", "MatMul(a, b)", "Gemm<alpha=0.3, transB=1>(a, b, a)"]
FOLDED += ['Einsum<equation="ij,kj->ki">(a, b)', "LayerNormalization(a, row)", "ReduceMean(a)"]
TABLE = """def op(x):
    angles = arange(64)[:, None] * exp(arange(64) * -0.14)
    return x * sin(angles)
"""


def uniform(seed, *shape, dtype="float32"):
    return np.random.default_rng(seed).uniform(-2, 2, shape).astype(dtype)


def folding_model(dtype, rows):
    """Each row's constant is added to the input."""
    nodes = " ".join(f"c{n} = {row} y{n} = Add(x, c{n})" for n, row in enumerate(rows))
    kind = {"float32": "float", "float64": "double"}[dtype]
    outputs = ", ".join(f"{kind}[?,?] y{n}" for n in range(len(rows)))
    a, b = uniform(0, 96, 96, dtype=dtype), np.abs(uniform(1, 96, 96, dtype=dtype))
    return parse_model(f"g ({kind}[1,1] x) => ({outputs}) {{ {nodes} }}", a=a, b=b, row=b[0])


def digests(folder):
    forge, options = Forge(folder), {"verify": False}
    tables = """g (float[1,32,16,16] x, double[1,3000,1] s) => (float[] y, double[] f, float[] m) {
        y = Conv<pads=[1,1,1,1]>(x, w) f = DFT(s) m = MelWeightMatrix(bands, points, rate, low, high) }"""
    mel = {"bands": 40, "points": 512, "rate": 16000, "low": np.float32(20), "high": np.float32(7600)}
    builds = [forge.model(folding_model(dtype, FOLDED), **options) for dtype in ("float32", "float64")]
    builds.append(forge.model(parse_model(tables, w=uniform(2, 32, 32, 3, 3), **mel), **options))
    builds.append(forge.spec(source=TABLE, inputs=[{"shape": [8, 64, 64], "dtype": "float64"}], **options))
    assert any("winograd" in kernel for kernel in builds[2].kernels)
    contents = [(built.folder / built.manifest.library).read_bytes() for built in builds]
    contents += [spectra._rotations(4096, 2, 4096).tobytes(), spectra._mel_bands(4097, 16000, 20, 7600, 40).tobytes()]
    contents += [kernel(np.arange(9000) / 3000).tobytes() for kernel in resampling.KERNELS.values()]
    return [hashlib.sha256(content).hexdigest() for content in contents]


def test_libraries_are_the_same_on_an_old_cpu(forge):
    code = f"import sys, pathlib, {__name__} as t; print(*t.digests(pathlib.Path(sys.argv[1])))"
    other = subprocess.check_output(
        [sys.executable, "-c", code, forge.root], env=os.environ | OLD_CPU, cwd=Path(__file__).parents[3], text=True
    )
    assert other.split() == digests(forge.root)


def test_folded_constants_are_onnxruntimes(forge):
    model, x = folding_model("float32", FOLDED), np.zeros((1, 1), "float32")
    for row, got, want in zip(FOLDED, forge.model(model, verify=False)(x), run_onnxruntime(model, x), strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 2e-5, err_msg=row, strict=True)


@pytest.mark.parametrize(("name", "exact"), [("exp", Decimal.exp), ("log", Decimal.ln)])
def test_functions_are_correctly_rounded(name, exact):
    x = np.abs(uniform(3, 4000, dtype="float64")) * 50
    with localcontext(prec=60):
        want = np.array([float(exact(Decimal(each))) for each in x])
    assert_identical(reproducible.FUNCTIONS[name](x), want)


def test_functions_keep_their_special_values():
    x = np.array([-np.inf, -1, -0.0, 0, np.inf, np.nan, 4], "float32")
    want = np.array([np.inf, np.nan, 0, 0, np.inf, np.nan, 2], "float32")
    assert_identical(reproducible.FUNCTIONS["power"](x, np.float32(0.5)), want)
    assert_identical(reproducible.sin(x[2:6]), np.array([-0.0, 0, np.nan, np.nan], "float32"))
