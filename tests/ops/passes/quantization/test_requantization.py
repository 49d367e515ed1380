import numpy as np
import pytest

from ops.ir.expressions import subexpressions
from tests.support.building import ONE_OF_EACH_WIDTH, assert_identical, parse_model, run_onnxruntime
from tests.support.passes import module_after
from tests.support.quantized import GRIDS, VNNI


def requantized(nodes):
    return f"""g (uint8[256] x, uint8[256] other) => (y) {{
        a = DequantizeLinear(x, s, z) b = DequantizeLinear(other, s, z) {nodes} y = QuantizeLinear(c, t, zero)
    }}"""


def operations(forge, nodes, zero):
    module = module_after(forge, "fold-requantization", requantized(nodes), target=VNNI, zero=np.uint8(zero), **GRIDS)
    ((nest,),) = (function.nests for function in module.functions())
    return sorted(node.op for node in subexpressions(nest.value) if node.op not in ("cast", "constant", "load"))


def test_a_sum_of_two_grids_is_one_multiplication_for_each(forge):
    wanted = ["multiply", "multiply_add", "quantize", "subtract", "subtract"]
    assert operations(forge, "c = Add(a, b)", 9) == wanted


def test_ties_fall_alike_whether_or_not_the_integers_between_are_stored(forge):
    """Verification holds a library to a second build, in which they are outputs."""
    text = """g (float[65536] x, uint8[65536] other) => ({}) {{
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) b = DequantizeLinear(other, s, z)
        c = Add(a, b) y = QuantizeLinear(c, t, z) }}"""
    # Every sixth sum is at a tie.
    grids = {"s": np.float32(0.013), "t": np.float32(0.078), "z": np.uint8(131)}
    steps, other = np.divmod(np.arange(65536), 256)
    inputs = np.float32((steps - 131) * 0.013), np.uint8(other)
    fused, stored = (forge.model(parse_model(text.format(each), **grids), verify=False) for each in ("y", "y, q"))
    assert_identical(fused(*inputs), stored(*inputs)[0])
    assert_identical(fused(*inputs), *run_onnxruntime(parse_model(text.format("y"), **grids), *inputs))


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize("given", ["uint8[256] x", "float[256] f"])
def test_a_function_of_one_byte_rounds_as_the_graph_does(forge, target, given):
    """The 1 of `erf(x) + 1` is 127.5 steps."""
    text = f"""g ({given}) => (y) {{ {"x = QuantizeLinear(f, s, z)" * ("float" in given)}
        a = DequantizeLinear(x, s, z) b = Add(a, one) y = QuantizeLinear(b, s) }}"""
    model = parse_model(text, s=np.float32(2 / 255), z=np.uint8(128), one=np.float32(1))
    x = np.float32((np.arange(256) - 128) * 2 / 255) if "float" in given else np.arange(256, dtype="uint8")
    assert_identical(forge.model(model, target=target, verify=False)(x), *run_onnxruntime(model, x))


@pytest.mark.parametrize(("zero", "count"), [(0, 0), (1, 1)])
def test_a_relu_is_left_out_if_the_grid_starts_at_zero(forge, zero, count):
    assert operations(forge, "c = Relu(a)", zero).count("maximum") == count


@pytest.mark.parametrize(
    ("nodes", "step"),
    [("c = Identity(a)", 1.1e-7), ("c = Sub(a, b)", 1.1e-7), ("d = Add(a, large) c = Sub(d, large)", 0.25)],
    ids=["a zero point", "two tensors", "two constants"],
)
def test_terms_that_cancel_leave_no_error_on_a_fine_grid(forge, nodes, step):
    constants = {"s": np.float32(0.13), "t": np.float32(step), "zero": np.uint8(99), "large": np.float32(1.5 * 2**23)}
    model, x = parse_model(requantized(nodes), **GRIDS | constants), np.arange(256, dtype="uint8")
    assert_identical(forge.model(model, verify=False)(x, x), *run_onnxruntime(model, x, x))


def test_values_that_are_each_read_twice_are_not_multiplied_out(forge):
    halvings = " ".join(f"half{n} = Mul(a{n}, t) a{n + 1} = Sub(a{n}, half{n})" for n in range(8))
    constants = {"s": np.float32(64), "t": np.float32(0.5), "zero": np.uint8(99)}
    model = parse_model(requantized(f"a0 = Identity(a) {halvings} c = Identity(a8)"), **GRIDS | constants)
    x = np.arange(256, dtype="uint8")
    assert_identical(forge.model(model, verify=False)(x, x), *run_onnxruntime(model, x, x))
