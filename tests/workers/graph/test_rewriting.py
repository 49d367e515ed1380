from onnx import helper

from workers.graph.model import Model, value_info
from workers.graph.rewriting import Rewriter
from workers.graph.types import TensorType


def test_a_new_tensor_takes_no_name_from_a_subgraph():
    flag = TensorType("bool", ())
    ports = [value_info("t#0", TensorType("int64", ())), value_info("t#1", flag)]
    nodes = [helper.make_node("Not", ["t#1"], ["t#2"]), helper.make_node("Not", ["t#2"], ["t#3"])]
    body = helper.make_graph(nodes, "body", ports, [value_info("t#2", flag), value_info("t#3", flag)])
    model = Model({"x": flag}, [helper.make_node("Loop", ["", "x"], ["y"], body=body)], ["y"], {}, {"": 21})
    assert Rewriter(model).tensor(flag, "t").name == "t#4"
