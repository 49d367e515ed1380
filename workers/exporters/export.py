"""Write a model as ONNX or as OpenVINO IR."""

from pathlib import Path

import onnx

from opforge.manifest import Manifest, Port, Verification
from opforge.specs import ConvertOptions
from workers.compiler.bundle import write_manifest
from workers.compiler.toolchain import toolchain
from workers.converters.model import Model


def export(model: Model, options: ConvertOptions, scratch: Path) -> Manifest:
    folder = scratch / "bundle"
    folder.mkdir()
    path = (folder if options.to == "onnx" else scratch) / "model.onnx"
    onnx.save(model.proto(), path)
    if options.to == "openvino":
        import openvino

        openvino.save_model(openvino.Core().read_model(path), folder / "model.xml", compress_to_fp16=False)
    inputs, outputs = (
        [Port(name=name, shape=None if t.shape is None else list(t.shape), dtype=t.dtype or "") for name, t in side]
        for side in (
            model.inputs.items(),
            [(name, model.tensors[name]) for name in model.outputs if name in model.tensors],
        )
    )
    manifest = Manifest(
        name=options.name or "",
        to=options.to,
        inputs=inputs,
        outputs=outputs,
        verification=Verification(status="not_run"),
        request=options.model_dump(mode="json", exclude_none=True),
        toolchain=toolchain(),
    )
    write_manifest(manifest, folder)
    return manifest
