"""Build the index that a config's `FeatureExtractionOp` searches. The service finds the vectors, with that step."""

import pickle
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import yaml

import opforge
from opforge.client.folders import replacing
from opforge.errors import InputError
from opforge.pipelines.files import segments_of

STEP = "FeatureExtractionOp"


@dataclass(frozen=True)
class Search:
    """`step` is the config's, on whole images and without its search."""

    step: dict[str, Any]
    distance: str
    # Of the index and the id map.
    names: tuple[str, ...]

    @classmethod
    def of(cls, config: Path) -> "Search":
        try:
            (step,) = (each[STEP] for each in yaml.safe_load(config.read_bytes())["MODEL"] if STEP in each)
            (at,) = (at for at, each in enumerate(step["PostProcess"]) if "Index" in each)
            own = step["PostProcess"][at]["Index"]
            alone = step | {"name": "gallery", "PostProcess": step["PostProcess"][:at], "Inputs": ["input.image"]}
            names = tuple(segments_of(own[key])[-1] for key in ("vector_path", "id_map_path"))
            return cls(alone, own["dist_type"], names)
        except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError):
            problem = f"give a config with one {STEP}, whose Index has vector_path, id_map_path and dist_type"
            raise InputError("bad_config", f"{config}: {problem}") from None


def _index_bytes(vectors: list[list[float]], distance: str) -> bytes:
    """A flat index, whose search is exact."""
    import faiss

    if distance == "hamming":
        (bits := faiss.IndexBinaryFlat(8 * len(vectors[0]))).add(np.array(vectors, "uint8"))
        return faiss.serialize_index_binary(bits).tobytes()
    index = faiss.IndexFlat(len(vectors[0]), faiss.METRIC_L2 if distance == "L2" else faiss.METRIC_INNER_PRODUCT)
    index.add(np.array(vectors, "float32"))
    return faiss.serialize_index(index).tobytes()


def _line(name: str) -> str:
    path = PurePosixPath(name.replace("\t", " "))
    return f"{path}\t{path.parent.name or path.stem}"


def build_index(
    client: "opforge.Client", config: Path, files: list[Any], gallery: Path, folder: Path, force: bool, timeout: Any
) -> dict[str, Any]:
    if not find_spec("faiss"):
        raise InputError("missing_package", "an index is written with faiss; run `pip install faiss-cpu`")
    search = Search.of(config)
    paths = [folder / name for name in search.names]
    for path in (path for path in paths if path.exists() and not force):
        raise InputError("in_the_way", f'"{path}" exists; add --force to replace it, or choose another folder')
    with tempfile.TemporaryDirectory() as scratch:
        (own := Path(scratch, f"{config.stem}-gallery.yml")).write_text(
            yaml.safe_dump({"MODEL": [{STEP: search.step}]})
        )
        pipeline = client.create_pipeline(own, [*files, config.parent], timeout=timeout)
    records = client.run_pipeline(pipeline, [gallery], timeout=timeout).result
    left_out = {each["fn"]: each["error"]["message"] for each in records if "error" in each}
    if not (found := [each for each in records if "error" not in each]):
        raise InputError("bad_image", f'"{gallery}" has no image that can be used: {next(iter(left_out.values()), "")}')
    lines = [_line(each["fn"]) for each in found]
    contents = (
        _index_bytes([each["feature"][0] for each in found], search.distance),
        pickle.dumps(dict(enumerate(lines))),
    )
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in zip(paths, contents, strict=True):
        with replacing(path) as file:
            file.write(content)
    labels = {line.partition("\t")[2] for line in lines}
    return {"files": list(map(str, paths)), "images": len(found), "labels": len(labels), "left_out": left_out}
