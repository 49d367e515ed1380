"""Read a `.pt2`: its program, its ports, its weights, and the buffers that are state."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from opforge.errors import InputError
from opforge.plugin import Format
from opforge.specs import ConvertOptions
from workers.converters.common.source import SourceModel, mapped_types
from workers.converters.common.uploads import Uploads
from workers.converters.pytorch.archive import MARKER, Archive, open_archive
from workers.converters.pytorch.dimensions import Dimensions
from workers.converters.pytorch.functionalization import Functionalizer, Tensor
from workers.converters.pytorch.program import Ref, read_argument, read_graph
from workers.converters.pytorch.weights import SAVE_AGAIN, Payload, Weights, read_payloads
from workers.graph.refusals import bad_file, damaged, not_understood
from workers.graph.state import StatePair
from workers.registry import registry

SCHEMA_VERSION = 8
OLD_PROGRAM = "serialized_exported_program.json"
# The name of the first entry, in today's layout or the old one.
START = rb"PK\x03\x04.{26}([^/]*/(data/(weights|constants)/|models/|archive_format)|serialized_)"
STORED_INPUTS = ("parameter", "buffer", "tensor_constant", "custom_obj")


def read(uploads: Uploads, options: ConvertOptions) -> SourceModel:
    archive = open_archive(uploads)
    model = _model_name(archive)
    try:
        program = archive.read_json(f"models/{model}.json")
        if (version := program["schema_version"]["major"]) != SCHEMA_VERSION:
            problem = f"has version {str(version)[:20]} of PyTorch's schema, and only {SCHEMA_VERSION} is supported"
            raise bad_file(archive.file, f"{problem}; export it with PyTorch 2.9 to 2.14", "unsupported_format")
        return _source_model(archive, program, read_payloads(archive, model), options)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # JSON of another form can fail in any way.
        raise not_understood(archive.file, "torch.export.load", error) from error


def _model_name(archive: Archive) -> str:
    models = sorted(found[1] for name in archive.names if (found := re.fullmatch(r"models/([^/]+)\.json", name)))
    if "byteorder" in archive.names and archive.read("byteorder").tobytes() != b"little":
        problem = "was saved on a big-endian machine; save it on a little-endian one"
    elif len(models) == 1:
        return models[0]
    elif models:
        problem = f"holds the programs {', '.join(models[:5])}; save one at a time with torch.export.save"
    elif OLD_PROGRAM in archive.names:
        problem = f"is in the layout of PyTorch 2.7 and earlier, whose weights are a pickle; {SAVE_AGAIN}"
    elif any(name.startswith("data/aotinductor/") for name in archive.names):
        problem = "holds AOTInductor's compiled code, and no graph; send the file of torch.export.save"
    elif "data.pkl" in archive.names:
        problem = (
            "is a pickle of torch.save or torch.jit.save; write it with torch.export.save(torch.export.export(...))"
        )
    else:
        raise damaged(archive.file, "holds no program, which would be models/model.json")
    raise bad_file(archive.file, problem, "unsupported_format")


def _specs(program: Mapping[str, Any], side: str) -> list[tuple[str, Any]]:
    return [pair for each in program["graph_module"]["signature"][f"{side}_specs"] for pair in each.items()]


def _user_ports(program: Mapping[str, Any], side: str) -> list[str]:
    """A None or a constant among them has no name, and is no port."""
    ports = (read_argument(spec["arg"]) for kind, spec in _specs(program, side) if kind == f"user_{side}")
    return [each.name for each in ports if isinstance(each, Ref)]


def _source_model(
    archive: Archive, program: Mapping[str, Any], payloads: Mapping[str, Payload], options: ConvertOptions
) -> SourceModel:
    graph = read_graph(program["graph_module"]["graph"])
    # The graph's names for the module's tensors.
    names = {x[f"{kind}_name"]: str(x["arg"]["name"]) for kind, x in _specs(program, "input") if kind in STORED_INPUTS}
    for name in sorted(names.keys() - payloads.keys()):
        raise damaged(archive.file, f'lacks the weight "{name[:200]}"')
    stored = {name: payloads[own] for own, name in names.items()}
    functional, weights = (
        Functionalizer(archive.file, graph, mapped_types(options, "pytorch")),
        Weights(archive, stored),
    )
    tied = _tied(stored)
    functional.scope |= {name: functional.scope[first] for name, first in tied.items()}
    functional.run()

    inputs, outputs, scope = _user_ports(program, "input"), _user_ports(program, "output"), functional.scope
    updates = {name: scope[name] for name in tied.values() if scope[name].version}
    for kind, spec in _specs(program, "output"):
        if kind in ("buffer_mutation", "parameter_mutation"):
            updates[tied[names[spec[kind.replace("mutation", "name")]]]] = scope[spec["arg"]["name"]]
    _refuse_shared_state(archive.file, stored, updates)
    state = [_state_pair(functional, name, tensor, weights) for name, tensor in updates.items()]

    cuts = {x.name: functional.metas[x.name] for x in options.inputs if x.name in functional.metas}
    dimensions = Dimensions(program, {name: graph.metas[name] for name in inputs}, cuts, options)
    latest = {name: functional.read(scope[name]) for name in outputs}
    tensors = {name: meta.type for name, meta in functional.metas.items()} | dimensions.ports
    return SourceModel(
        archive.file,
        functional.nodes,
        inputs,
        outputs,
        weights,
        tensors,
        output_aliases=latest,
        state=state,
        dims=dimensions.ranges,
        assumptions=dimensions.assumptions,
    )


def _tied(stored: Mapping[str, Payload]) -> dict[str, str]:
    """For each weight, the first that is the same elements of the same storage."""
    firsts: dict[Payload, str] = {}
    return {name: firsts.setdefault(payload, name) for name, payload in stored.items()}


def _refuse_shared_state(file: str, stored: Mapping[str, Payload], updates: Mapping[str, Tensor]) -> None:
    users = Counter(each.entry for each in set(stored.values()))
    for name in (name for name in updates if users[stored[name].entry] > 1):
        problem = f'writes to "{name}", which shares its storage with another view in the module'
        raise bad_file(file, f"{problem}; give it its own with clone(), and export again", "unsupported_format")


def _state_pair(functional: Functionalizer, name: str, update: Tensor, weights: Weights) -> StatePair:
    """The update has a name of its own, as it may be an output too."""
    meta = functional.metas[name]
    output = functional.fresh(f"{name}_next", meta)
    functional.call("aten.copy", meta, Ref(name), Ref(functional.read(update)), name=output)
    return StatePair(name, output, weights[name])


registry.add(
    Format(
        "pytorch",
        "PyTorch's exported programs: the .pt2 of torch.export.save",
        (".pt2", MARKER),
        read,
        signature=START,
        folds_batch_norms=True,
    )
)
