"""`client.convert(module, example_inputs)`, against what the module itself computes."""

import dataclasses
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import opforge
from opforge.client.sources import Source
from tests.e2e.pytorch.client.helpers import Function, assert_close, assert_covers_source, names
from tests.opforge.client.helpers import scripted

ROWS = {"inputs": [{"name": "x", "shape": ["N", "M"]}], "dims": {"N": {"max": 20}, "M": {"max": 20}}}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small_net():
    net = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Dropout(), nn.ReLU(), nn.Conv2d(8, 4, 3, 2, 1))
    net(torch.randn(4, 3, 8, 8) * 3)
    return net


def test_a_module_in_training_is_built_for_inference_and_left_as_it_was(client):
    net, x = small_net(), torch.randn(2, 3, 8, 8)
    net[3].eval()
    before = {name: each.clone() for name, each in net.state_dict().items()}
    built = client.load(job := client.convert(net, x))
    assert [each.training for each in net] == [True, True, True, False, True]
    assert all(torch.equal(each, before[name]) for name, each in net.state_dict().items())
    assert_covers_source(built.manifest)
    assert (built.manifest["name"], names(built.manifest)) == ("sequential", (["input"], ["output"]))
    x = torch.randn(2, 3, 8, 8)
    assert_close(built(x.numpy()), [net.eval()(x)])
    assert not job.cached


def test_the_same_module_and_examples_hit_the_cache(client):
    net, x = nn.Linear(3, 5), torch.randn(2, 3)
    assert [client.convert(net, given).cached for given in (x, (x,), {"input": x.numpy()})] == [False, True, True]


@pytest.mark.parametrize("to", ["native", "onnx"])
def test_named_sizes_are_dynamic_though_the_example_has_their_least(client, to):
    net, side = small_net().eval(), {"min": 4, "max": 32, "step": 4}
    options = {"inputs": [{"name": "input", "shape": ["batch", 3, "h", "w"]}], "to": to}
    options["dims"] = {"batch": {"max": 5}, "h": side, "w": side}
    job = client.convert(net, torch.randn(1, 3, 4, 8), options)
    assert_covers_source(job.artifact.manifest)
    if to == "onnx":
        session = onnxruntime.InferenceSession(client.unpack(job, "net") / "model.onnx")
    run = client.load(job) if to == "native" else lambda x: session.run(None, {"input": x})
    for shape in [(1, 3, 4, 4), (5, 3, 32, 12), (2, 3, 8, 32)]:
        x = torch.randn(shape)
        assert_close(run(x.numpy()), [net(x)])


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    parts: tuple
    nothing: None
    x: torch.Tensor
    linear: torch.Tensor
    weight: torch.Tensor


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, pair, *, Mask=None, factor=2, **others):
        y = self.layer(x) * factor + pair[0] - pair[1]
        return Result(y, (Mask * 2, others["extra"]["a.b"] + 1), None, x, y, self.layer.weight)


def structured_inputs():
    given = {"x": torch.randn(2, 4), "pair": [torch.randn(3), torch.randn(3)], "Mask": torch.randn(2), "factor": 3}
    return given | {"extra": {"a.b": torch.randn(1)}}


def test_ports_have_the_names_of_the_arguments_and_the_fields(client):
    net, given = Structured(), structured_inputs()
    built = client.load(client.convert(net, example_inputs=structured_inputs()))
    outputs = ["scores", "parts_0", "parts_1", "x_", "linear", "weight"]
    assert names(built.manifest) == (["x", "pair_0", "pair_1", "Mask", "extra_a_b"], outputs)
    want, tensors = net(**given), [given["x"], *given["pair"], given["Mask"], given["extra"]["a.b"]]
    assert_close(built(*map(np.asarray, tensors)), [want.scores, *want.parts, want.x, want.linear, want.weight])


def test_the_sample_follows_the_requests_order_values_and_dtypes(client):
    net, given = Structured(), structured_inputs()
    inputs = [{"name": "Mask", "dtype": "float64"}, {"name": "pair_1", "value": given["pair"][1].numpy()}]
    built = client.load(client.convert(net, given, {"inputs": inputs, "outputs": ["parts_0", "scores"]}))
    assert_covers_source(built.manifest)
    assert names(built.manifest) == (["Mask", "x", "pair_0", "extra_a_b"], ["parts_0", "scores"])
    want, tensors = net(**given), [given["Mask"].double(), given["x"], given["pair"][0], given["extra"]["a.b"]]
    assert_close(built(*map(np.asarray, tensors)), [want.parts[0], want.scores])


def test_one_tensor_given_twice_is_two_inputs(client):
    x, y = torch.randn(2, 3), torch.randn(2, 3)
    built = client.load(client.convert(net := nn.Bilinear(3, 3, 2), (x, x)))
    assert_close(built(x.numpy(), y.numpy()), [net(x, y)])


def test_bfloat16(client):
    net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8)).bfloat16()
    built = client.load(client.convert(net, torch.randn(4, 16).bfloat16()))
    assert_covers_source(built.manifest)
    x = torch.randn(4, 16).bfloat16()
    (y,) = built(x.float().numpy().astype(ml_dtypes.bfloat16))
    # One step of bfloat16 at the largest value.
    assert_close([y.astype("float32")], [net(x).float()], 2**-7)


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.full((3,), 5.0))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 2


def test_state_starts_from_the_buffers_as_they_were_given(client):
    net = Total()
    built = client.load(client.convert(net, torch.ones(3)))
    assert net.total.tolist() == [5, 5, 5]
    for x in torch.randn(3, 3):
        assert_close(built(x.numpy()), [net(x)])


def test_a_module_that_its_trace_departs_from_fails_verification(client):
    net = Function(lambda x: x + 1 if torch.compiler.is_exporting() else x + 2)
    with pytest.raises(opforge.InputError, match=r'differs from "sample\.npz"'):
        client.convert(net, torch.randn(5))


def test_check_takes_a_module_and_files_go_along_with_it(client):
    Path("airy.py").write_text('@maps("pytorch", "aten.special_airy_ai")\ndef airy(x):\n    return x\n')
    net, x = Function(torch.special.airy_ai), torch.randn(3)
    assert [client.check(given, x).converts["native"] for given in (net, [net, "airy.py"])] == [False, True]


def test_the_file_has_no_pickle_and_no_path_of_this_machine():
    with Source(small_net(), [torch.randn(1, 3, 8, 8)], None, None).opened(None, print) as (uploads, _):
        archive = zipfile.ZipFile(uploads.by_name["sequential.pt2"].file)
        content = b"".join(map(archive.read, archive.namelist()))
    assert b"aten.conv2d" in content
    assert [text for text in ("data.pkl", __file__, torch.__path__[0]) if text.encode() in content] == []


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: x * 2 if x.shape[0] > 10 else x, "not one graph for all of these sizes"),
        (lambda x: x * len(x), "not one graph for all of these sizes"),
        (lambda x: x * 2 if x.shape[0] == 1 else x + 1, 'other than its trace when "N" is 1'),
        (lambda x: x.squeeze(), 'other than its trace when "N" is 1'),
        (lambda x: x * 2 if x.shape[0] > x.shape[1] else x, "N <= M, which is false when N is 3 and M is 2"),
        (lambda x: x * 2 if x.numel() > 399 else x, "is false when . is 20 and . is 20"),
        (lambda x: x * 2 if x.sum() > 0 else x, "cannot trace Function: GuardOnDataDependent"),
        (lambda x: x @ x, r"fails on its example inputs \(x \[3, 4\]\)"),
        (lambda x: (x, "label"), 'the output "output_1" is a str; name the "outputs" that you want, of output_0'),
        (lambda x: None, "gives no outputs"),
    ],
)
def test_what_no_one_graph_computes_is_refused_before_anything_is_sent(function, complaint):
    with pytest.raises(opforge.InputError, match=complaint):
        scripted()[0].convert(Function(function), torch.randn(3, 4), ROWS)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], r"call convert\(module, example_inputs\)"),
        ([{"to": "onnx"}], "do not fit Function.forward"),
        ([object()], '"x" is a object'),
        ([3], "no tensor among them"),
        ([torch.ones(2, device="meta")], "on the device meta"),
        ([torch.ones(30, 4), ROWS], 'gives "N" the sizes from 1 to 20'),
        ([torch.ones(3), ROWS], r'"x" has the shape \[3\]'),
        ([torch.ones(3), {"inputs": [{"name": "x", "shape": [4]}]}], "fixes its axis 0 at 4"),
        ([torch.ones(3, 4), {"inputs": [{"name": "x", "shape": ["n", "n"]}]}], "which is 3 elsewhere"),
        ([torch.ones(3), {"dims": {"n": {"max": 4}}}], 'no input has the dimension "n"'),
        ([torch.ones(3), {"inputs": [{"name": "y"}]}], 'no input "y"; use x'),
        ([torch.ones(3), {"outputs": ["outputs"]}], 'no output "outputs"; use output'),
        ([torch.ones(3), {"dim": {}}], 'options: there is no key "dim"; use dims'),
    ],
)
def test_a_request_that_does_not_fit_the_module_is_refused(arguments, complaint):
    with pytest.raises(opforge.InputError, match=complaint):
        scripted()[0].convert(Function(torch.neg), *arguments)
