"""The index of artifacts by their inputs' shapes, and by the ranges of those that are dynamic."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, case, func, literal, select

from opforge.manifest import DynamicDim, Manifest, Port
from opforge.specs import MAX_DIM_SIZE, MAX_RANK
from service.store.database import upsert
from service.store.models import Artifact, ArtifactRange, ArtifactShape


def _text(shape: Sequence[int | None]) -> str:
    return "x".join(map(str, shape))


def index_inputs(connection: Connection, artifact_id: str, manifest: Manifest) -> None:
    dims = {each.name: each for each in manifest.dims or ()}
    for position, port in enumerate(manifest.inputs):
        if dims and any(port.axes or ()):
            rows = upsert(connection, ArtifactRange).values(artifact_id=artifact_id, input=position)
            connection.execute(rows.on_conflict_do_nothing(), _ranges(port, dims))
        elif port.shape is not None and None not in port.shape:
            row = upsert(connection, ArtifactShape).values(shape=_text(port.shape), artifact_id=artifact_id)
            connection.execute(row.on_conflict_do_nothing())


def _ranges(port: Port, dims: dict[str, DynamicDim]) -> list[dict[str, Any]]:
    names, rows = port.axes or [], []
    for axis, (name, size) in enumerate(zip(names, port.shape or (), strict=False)):
        sizes = dims[name].model_dump(exclude={"name"}) if name in dims else {"min": size, "max": size, "step": 1}
        rows.append({"axis": axis, "rank": len(names), "equals_axis": names.index(name) if name else axis, **sizes})
    return rows


def takes(shape: Sequence[int]) -> ColumnElement[bool]:
    """Whether one of an artifact's inputs may have this shape."""
    has_it = Artifact.id.in_(select(ArtifactShape.artifact_id).filter_by(shape=_text(shape)))
    if not 0 < len(shape) <= MAX_RANK or max(shape) > MAX_DIM_SIZE:
        return has_it
    sizes = {axis: literal(size, BigInteger) for axis, size in enumerate(shape)}
    size, equal = (case(sizes, value=axis) for axis in (ArtifactRange.axis, ArtifactRange.equals_axis))
    fitting = select(ArtifactRange.artifact_id).filter_by(rank=len(shape))
    fitting = fitting.where(size.between(ArtifactRange.min, ArtifactRange.max), size % ArtifactRange.step == 0)
    inputs = fitting.where(size == equal).group_by(ArtifactRange.artifact_id, ArtifactRange.input)
    return has_it | Artifact.id.in_(inputs.having(func.count() == len(shape)))
