"""Small operator files, written around expressions."""

import numpy as np

HEADER = """\
import te.lang.cce
import topi
from te import tvm
from te.lang import cce
from te.platform.cce_build import build_config
from te.platform.fusion_manager import fusion_manager
from topi import generic
from topi.cce import tf_round, tf_tile, util
"""


def operator_file(expressions, arrays):
    """A file with an input for each array, under its name, and an output for each expression."""
    placeholders = [f"{name} = tvm.placeholder({a.shape}, {a.dtype.name!r}, {name!r})" for name, a in arrays.items()]
    lines = [
        *placeholders,
        "outputs = []",
        *(f"outputs.append({each})" for each in expressions),
        "with tvm.target.cce():",
        "    schedule = generic.auto_schedule(outputs)",
        f"cce.cce_build_code(schedule, {{'need_build': need_build, 'tensor_list': [{', '.join(arrays)}, *outputs]}})",
    ]
    return HEADER + "def rows(need_build=False):\n" + "".join(f"    {line}\n" for line in lines)


def evaluate(forge, expressions, arrays):
    """Each expression's result, from one build."""
    results = forge.spec(source=operator_file(expressions, arrays), language="tvm")(*arrays.values())
    return dict(zip(expressions, results if len(expressions) > 1 else [results], strict=True))


def assert_agrees(got, want):
    """The same shape and dtype; floats within a few roundings, and the others equal."""
    want = np.asarray(want)
    if want.dtype.kind == "f":
        tolerance = 4 * np.finfo("float32").eps
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)
