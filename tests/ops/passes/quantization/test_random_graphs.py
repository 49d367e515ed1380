import pytest

from tests.support.building import RUNNABLE_TARGETS
from tests.support.random_quantized import RandomGraphs


@pytest.mark.parametrize(("seed", "opset"), [(0, 21), (1, 13), (2, 10)])
def test_random_graphs_give_onnx_runtimes_values(forge, seed, opset):
    net = RandomGraphs(seed, graphs=8, opset=opset)
    model, inputs = net.model_of(net.outputs)
    built = forge.model(model, target=RUNNABLE_TARGETS[-1 - 2 * seed % len(RUNNABLE_TARGETS)], verify=False)
    assert net.differing(net.outputs, built(*inputs)) == []
