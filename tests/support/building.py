"""Build bundles in this process, without the service."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
from ml_dtypes import finfo

from opforge import ConvertOptions, OpSpec, plugin
from opforge.loader import Bundle
from opforge.manifest import Manifest
from opforge.specs import Limits
from ops.plugins import host_target, load_registry, why_not_runnable
from ops.requests import canonical_convert_options, canonical_op_spec
from workers.build import Builder

# Those that NumPy itself computes in. bfloat16 has tests of its own.
FLOATS, NUMBERS, DTYPES = (
    tuple(dtype for dtype in each if dtype != "bfloat16") for each in (plugin.FLOATS, plugin.NUMBERS, plugin.DTYPES)
)
HOST = host_target(load_registry())
CPU_TARGETS = load_registry().devices["cpu"].targets
RUNNABLE_TARGETS = [each.name for each in CPU_TARGETS if not each.variants and why_not_runnable(each) is None]
# The others differ from these only in their products of int8 and bfloat16.
ONE_OF_EACH_WIDTH = [name for name in RUNNABLE_TARGETS if not name.endswith(("vnni", "bf16", "amx", "dotprod", "i8mm"))]


@dataclass
class Built:
    manifest: Manifest
    folder: Path

    def __call__(self, *inputs, threads=2):
        if self.manifest.to == "onnx":
            outputs = run_onnxruntime(onnx.load(self.folder / "model.onnx"), *inputs)
        elif self.manifest.to == "openvino":
            model = openvino.Core().compile_model(self.folder / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
            outputs = list(model(list(inputs)).to_tuple())
        else:
            with Bundle(self.folder, threads) as bundle:
                outputs = bundle(*inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    @property
    def kernels(self):
        return [choice.kernel for choice in self.manifest.kernels]


class Forge:
    def __init__(self, root, registry=None):
        self.root = root
        self.builder = Builder(root / "zig-cache", Limits(), registry)
        self.builder.verifies_ir = self.builder.may_bring_code = True
        self.builder.code_refusal = None

    def spec(self, **fields):
        scratch = Path(tempfile.mkdtemp(dir=self.root))
        spec = canonical_op_spec(OpSpec.model_validate(fields), self.builder.registry, HOST)
        return Built(self.builder.compile(spec, scratch), scratch / "bundle")

    def op(self, op, *arrays, attrs=None, **options):
        """A bundle for inputs like these arrays."""
        inputs = [{"shape": list(array.shape), "dtype": array.dtype.name} for array in arrays]
        return self.spec(op=op, inputs=inputs, attrs=attrs or {}, **options)

    def run(self, op, *arrays, **options):
        return self.op(op, *arrays, **options)(*arrays)

    def files(self, files, **options):
        scratch = Path(tempfile.mkdtemp(dir=self.root))
        for name, content in files.items():
            (scratch / name).write_bytes(content)
        canonical = canonical_convert_options(
            ConvertOptions.model_validate(options), list(files), self.builder.registry, HOST
        )
        return Built(self.builder.convert(canonical, scratch, list(files), scratch), scratch / "bundle")

    def mapped(self, files, *inputs, **options):
        """The outputs of the ONNX that the mappings make, which is far quicker to get than a library."""
        return self.files(files, to="onnx", verify=False, **options)(*inputs)

    def model(self, model, **options):
        return self.files({"net.onnx": model.SerializeToString()}, **options)


def parse_model(graph, opset=21, **weights):
    """A model from ONNX's text form. Tuples among the weights are shapes to fill at random."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "acme" : 1]> {graph}')
    random = np.random.default_rng(1)
    for name, value in weights.items():
        array = (random.standard_normal(value) / 3).astype("float32") if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def run_onnxruntime(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)})


def values(shape, dtype="float32", seed=0):
    random = np.random.default_rng(seed)
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.5)
    return np.asarray(random.uniform(-4, 4, shape) if "float" in dtype else random.integers(-60, 60, shape)).astype(
        dtype
    )


def assert_identical(got, want):
    """Equal, with NaN equal to NaN and -0 unequal to 0."""
    if got.dtype.name == want.dtype.name == "bfloat16":
        got, want = got.astype("float32"), want.astype("float32")
    np.testing.assert_array_equal(got, want, strict=True)
    if got.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(want) | np.isnan(want))


def ulps(got, exact):
    """The error against float64 values, in steps of the result's dtype."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(got.dtype)
        same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
        step = np.spacing(np.minimum(np.abs(rounded), finfo(got.dtype).max * 0.75)).astype("float64")
        return np.where(same, 0, np.nan_to_num(np.abs(got - exact) / step, nan=np.inf))


needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler and binutils")


FOREIGN_TARGET = "macos-arm64"
