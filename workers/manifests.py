"""Describe an artifact."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opforge.manifest import Manifest, Port, State, Verification
from opforge.specs import BuildOptions
from workers.graph.model import Model
from workers.graph.types import TensorType
from workers.toolchain import toolchain


def new_manifest(options: BuildOptions, **fields: Any) -> Manifest:
    return Manifest(
        name=options.name or "",
        to=options.to,
        verification=Verification(status="not_run"),
        request=options.model_dump(mode="json", exclude_none=True),
        toolchain=toolchain(),
        **fields,
    )


def described_model(source: Model, options: BuildOptions, /, **fields: Any) -> Manifest:
    outputs = {name: source.tensors.get(name, TensorType()) for name in source.given_outputs}
    inputs = _ports(source.inputs)
    for port, tensor in zip(inputs, source.inputs.values(), strict=True):
        axes = [size if isinstance(size, str) else None for size in tensor.named_shape] if tensor.shape else []
        port.axes = axes if any(axes) else None
    inputs, kept = inputs[: len(source.given_inputs)], inputs[len(source.given_inputs) :]
    state = [State(**dict(port), output=pair.output) for port, pair in zip(kept, source.state, strict=True)]
    return new_manifest(options, inputs=inputs, outputs=_ports(outputs), state=state or None, **fields)


def _ports(tensors: Mapping[str, TensorType]) -> list[Port]:
    return [
        Port(
            name=name,
            shape=None if each.shape is None else list(each.shape),
            dtype=each.dtype or "unknown",
            scale=each.scale,
            zero_point=each.zero_point,
        )
        for name, each in tensors.items()
    ]


def write_manifest(manifest: Manifest, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "manifest.json").write_bytes(manifest.model_dump_json(indent=2, exclude_none=True).encode() + b"\n")
