"""`to: onnx`: one file that passes ONNX's checker and that ONNX Runtime loads."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from opforge.errors import invalid
from opforge.specs import ConvertOptions
from ops.requests import DEFAULT_OPSET
from workers.artifacts import Artifact
from workers.exporters.corrections import corrected
from workers.exporters.isolation import RuntimeProcess
from workers.exporters.loading import why_not_loaded
from workers.exporters.opsets import in_opset
from workers.exporters.quantized import with_unsigned_integers
from workers.exporters.variables import feeding_back, with_default_state
from workers.graph.model import Model
from workers.graph.ports import open_shape
from workers.graph.saving import WEIGHTS_FILE, annotated, save_apart, save_whole, types_in, weight_bytes
from workers.graph.types import TensorType
from workers.graph.unsigned_weights import with_unsigned_weights
from workers.manifests import described_model
from workers.verification.oracles import find_oracle, onnxruntime_run
from workers.verification.verdict import NotRun, Run

# Protobuf reads no message of 2 GiB.
MAX_WEIGHT_BYTES_IN_ONE_FILE = 2**31 - 2**26


def export_onnx(options: ConvertOptions, model: Model, scratch: Path, seconds: float) -> Artifact:
    """`seconds` is how long the runtime may take over one load or run."""
    opset, folder = options.opset or DEFAULT_OPSET, scratch / "bundle"
    model = with_output_types(with_unsigned_weights(with_unsigned_integers(corrected(in_opset(model, opset)))))
    _check_opset(model, scratch)

    def load(file: Path) -> Run:
        """With the default optimisations, as users load it."""
        return RuntimeProcess(partial(onnxruntime_run, file, is_optimized=True), seconds)

    def loaded(file: Path) -> Run:
        try:
            return load(file)
        except RuntimeError as error:
            raise why_not_loaded(model, "ONNX Runtime", load, error, scratch) from None

    if model.refused:
        raise why_not_loaded(model, "ONNX Runtime", load, None, scratch)
    loaded(save_apart(replace(model, tensors={}), scratch / "twin"))
    model = _with_ranks(model, scratch)
    model = with_default_state(model)
    folder.mkdir()
    is_apart = _keeps_weights_apart(model, options)
    path = save_apart(model, folder) if is_apart else save_whole(model, folder)
    # The same model, in the form that is checked and run without another copy of its weights.
    twin = path if is_apart else save_apart(model, scratch / "twin")
    try:
        onnx.checker.check_model(twin, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        problem = f'ONNX\'s checker refuses its export ({str(error).strip()[:400]}); use another "to"'
        raise invalid("unsupported_ops", "files", problem) from None
    manifest = described_model(model, options, model=path.name, opset=opset)
    if is_apart:
        manifest.weights, manifest.weights_bytes = WEIGHTS_FILE, (folder / WEIGHTS_FILE).stat().st_size
    if model.state:
        return Artifact(manifest, lambda: nullcontext(RuntimeProcess(partial(feeding_back, twin, model), seconds)))
    return Artifact(manifest, lambda: nullcontext(loaded(twin)))


def _keeps_weights_apart(model: Model, options: ConvertOptions) -> bool:
    is_large = (size := weight_bytes(model)) > MAX_WEIGHT_BYTES_IN_ONE_FILE
    if is_large and options.weights == "embedded":
        room = MAX_WEIGHT_BYTES_IN_ONE_FILE / 2**20
        problem = f"the weights take {size / 2**20:,.0f} MiB, and an ONNX file holds {room:,.0f}"
        raise invalid("tensor_too_large", "weights", f'{problem}; use "file", or leave this key out')
    return is_large or options.weights == "file"


def with_output_types(model: Model) -> Model:
    """Dynamic dimensions get names, so that a runtime can tell which of them are equal."""
    inputs = {name: _with_symbols(name, tensor) for name, tensor in model.inputs.items()}
    weights = {name: TensorType(array.dtype.name, array.shape) for name, array in model.weights.items()}
    inferred = types_in(annotated(replace(model, inputs=inputs))) | weights
    stated = {name: model.tensors.get(name, TensorType()) for name in model.outputs}
    outputs = {name: inferred.get(name, TensorType()).completed_by(tensor) for name, tensor in stated.items()}
    return replace(model, inputs=inputs, tensors=model.tensors | outputs)


def _with_symbols(name: str, tensor: TensorType) -> TensorType:
    given = dict(enumerate(tensor.symbols))
    symbols = tuple(given.get(axis) or f"{name}_{axis}" for axis in range(len(tensor.shape or ())))
    return replace(tensor, symbols=symbols)


def _check_opset(model: Model, scratch: Path) -> None:
    nothing = Model({"x": TensorType("float32")}, [onnx.helper.make_node("Neg", ["x"], ["y"])], ["y"], {}, model.opsets)
    try:
        onnxruntime_run(save_apart(nothing, scratch / "twin"))
    except Exception:
        problem = f"ONNX Runtime does not load opset {model.opsets['']}; ask for an older one"
        raise invalid("bad_opset", "options.opset", problem) from None


def _with_ranks(model: Model, scratch: Path) -> Model:
    """ONNX's checker wants the rank of every port. A run shows those that cannot be inferred."""
    for name, tensor in model.inputs.items():
        if tensor.shape is None:
            raise open_shape(name, tensor)
    vague = [name for name in model.outputs if model.tensors[name].shape is None or not model.tensors[name].dtype]
    if not vague:
        return model
    try:
        oracle = find_oracle(replace(model, outputs=vague), scratch / "twin")
    except NotRun:
        problem = f'the rank of the output "{vague[0]}" does not follow from the inputs; give all of their sizes'
        raise invalid("open_shape", "options.inputs", problem) from None
    found = {name: TensorType(a.dtype.name, (None,) * a.ndim) for name, a in zip(vague, oracle.outputs, strict=True)}
    completed = {name: found[name].completed_by(model.tensors[name]) for name in vague}
    return replace(model, tensors=model.tensors | completed)
