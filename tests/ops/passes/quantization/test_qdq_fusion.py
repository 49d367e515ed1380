import numpy as np
import pytest

from tests.support.building import values
from tests.support.passes import compiled_to, module_after
from tests.support.quantized import GRIDS, TWO_LAYERS, VNNI


def calls_after(forge, text, target=VNNI, **weights):
    return compiled_to(forge, "fuse-qdq", text, target=target, **GRIDS, **weights).graph.calls


def dtypes_read_by(calls, name):
    return [call.inputs[0].dtype for call in calls if call.definition.name == name]


@pytest.mark.parametrize(
    ("target", "channels", "dtype"),
    [
        (VNNI, 6, "uint8"),
        ("x86-64-v3", 16, "uint8"),
        ("x86-64-v3", 6, "int16"),
        ("windows-x86-64", 16, "uint8"),
        ("wasm32", 16, "int16"),
        ("aarch64-dotprod", 16, "int8"),
    ],
)
def test_a_product_takes_the_integers_that_the_target_multiplies(forge, target, channels, dtype):
    graph = TWO_LAYERS.replace("1, 16,", f"1, {channels},")
    calls = calls_after(forge, graph, target, w=values((channels, channels, 1, 1), "int8"))
    assert dtypes_read_by(calls, "onnx.ConvInteger") == [dtype] * 2
    assert not dtypes_read_by(calls, "onnx.Conv")


def test_only_bytes_are_stored_between_layers(forge):
    module = module_after(forge, "fuse", TWO_LAYERS, target=VNNI, w=values((16, 16, 1, 1), "int8"), **GRIDS)
    assert {stage.dtype for stage in module.roots} == {"uint8"}
    assert sum(reduction is not None for reduction in module.roots.values()) == 2


@pytest.mark.parametrize(("axis", "count"), [(1, 1), (0, 0)])
def test_scales_that_vary_along_the_sum_leave_a_product_in_floats(forge, axis, count):
    text = f"""g (uint8[2, 4] x) => (y) {{
        a = DequantizeLinear(x, s, z) b = DequantizeLinear<axis = {axis}>(w, scales) y = MatMul(a, b)
    }}"""
    calls = calls_after(forge, text, w=values((4, 4), "int8"), scales=np.float32([1, 2, 3, 4]))
    assert len(dtypes_read_by(calls, "onnx.MatMulInteger")) == count


@pytest.mark.parametrize(
    ("node", "dtype"),
    [
        ("MaxPool<kernel_shape = [2, 2]>(a)", "uint8"),
        ("Pad(a, pads)", "uint8"),
        ("Pad(a, pads, s)", "float32"),
        ("Resize(a, , twice)", "uint8"),
        ('Resize<mode = "linear">(a, , twice)', "float32"),
    ],
)
def test_what_only_moves_values_moves_bytes(forge, node, dtype):
    text = f"g (uint8[1, 2, 4, 4] x) => (y) {{ a = DequantizeLinear(x, s, z) b = {node} y = QuantizeLinear(b, s, z) }}"
    calls = calls_after(forge, text, pads=np.ones(8, "int64"), twice=np.float32([1, 1, 2, 2]))
    assert [call.inputs[0].dtype for call in calls if call.name == "b"] == [dtype]


def test_the_pieces_of_a_concatenation_are_quantised_before_they_are_joined(forge):
    text = """g (uint8[4] x, float[4] other) => (y) {
        a = DequantizeLinear(x, s, z) b = Concat<axis = 0>(a, other) y = QuantizeLinear(b, s, z)
    }"""
    calls = calls_after(forge, text)
    assert dtypes_read_by(calls, "caffe.concat") == ["uint8"]
    assert [call.inputs[0].name for call in calls if call.definition.name == "onnx.QuantizeLinear"] == ["other"]


@pytest.mark.parametrize(
    ("size", "nodes", "tables"),
    [
        (2048, "b = Sigmoid(a)", 1),
        (2048, "c = Sigmoid(a) d = QuantizeLinear(c, t, z) e = DequantizeLinear(d, t, z) b = Mul(a, e)", 1),
        (2048, "b = Relu(a)", 0),
        (2048, "c = Sigmoid(a) b = Mul(c, other)", 0),
        (100, "b = Sigmoid(a)", 0),
    ],
)
def test_a_costly_function_of_one_byte_is_a_table(forge, size, nodes, tables):
    text = f"""g (uint8[{size}] x, float[{size}] other) => (y) {{
        a = DequantizeLinear(x, s, z) {nodes} y = QuantizeLinear(b, t, z)
    }}"""
    calls = calls_after(forge, text)
    assert len(dtypes_read_by(calls, "look_up")) == tables
    assert {call.outputs[0].size for call in calls if call.definition.name == "onnx.Sigmoid"} <= {
        256 if tables else size
    }
