"""A SavedModel's signature, and the values of its variables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opforge.specs import ConvertOptions
from workers.converters.common.uploads import Uploads
from workers.converters.tensorflow.checkpoint import key_of, read_variables
from workers.converters.tensorflow.nodes import CALLS, Graph, Node, origin_of, producers_of, upstream
from workers.graph.refusals import bad_file, damaged

DEFAULT_SIGNATURE = "serving_default"
# Where a file names the op that its loader runs after the restore.
INIT_SIGNATURE, INIT_COLLECTIONS = b"__saved_model_init_op", (b"saved_model_main_op", b"legacy_init_op")


def serving_graph(file: str, saved_model: Any) -> Any:
    if not saved_model.meta_graphs:
        raise damaged(file, "is cut short or no SavedModel: it holds no graph")
    return min(saved_model.meta_graphs, key=lambda graph: list(graph.meta_info_def.tags) != [b"serve"])


def with_signature(model: Graph, meta_graph: Any, options: ConvertOptions) -> Graph:
    """The signature is the one that has most of the requested names, and else the default one."""
    signatures = {
        entry.key.decode(): (_ports(entry.value.inputs), _ports(entry.value.outputs))
        for entry in meta_graph.signature_def
        if not entry.key.startswith(b"__")
    }
    if not signatures:
        if not options.outputs:
            raise bad_file(model.file, 'has no signature; save it with `signatures=`, or name its "outputs"')
        return replace(model, outputs=[])
    wanted_inputs = {entry.name for entry in options.inputs}

    def fit(name: str) -> tuple[int, bool]:
        inputs, outputs = signatures[name]
        return len(inputs.keys() & wanted_inputs) + len(outputs.keys() & options.outputs), name == DEFAULT_SIGNATURE

    best = max(sorted(signatures), key=fit)
    rivals = sorted(name for name in signatures if fit(name) == fit(best) and signatures[name] != signatures[best])
    if rivals:
        problem = f'has the signatures "{best}" and "{rivals[0]}"; name the "outputs" of one, or save it as the default'
        raise bad_file(model.file, problem, "ambiguous_files")
    inputs, outputs = signatures[best]
    known = {*model.inputs, *producers_of(model.nodes)}
    for key, tensor in (*inputs.items(), *outputs.items()):
        if tensor not in known:
            problem = f'has no dense tensor for "{key}" of its signature; export it with plain tensors'
            raise bad_file(model.file, problem)
    aliases = {**model.aliases, **outputs, **inputs}
    return replace(model, inputs=list(inputs), outputs=list(outputs), aliases=aliases, output_aliases=outputs)


def _ports(entries: Sequence[Any]) -> dict[str, str]:
    return dict(sorted((entry.key.decode(), entry.value.name.decode().removesuffix(":0")) for entry in entries))


def restore_variables(nodes: Sequence[Node], meta_graph: Any, uploads: Uploads, file: str) -> None:
    """Give each variable the attr `value`.

    Its key in the checkpoint is found by following the graph's own restore op, as TensorFlow's serving loader does.
    That holds for both versions of TensorFlow, and where a saver restores a variable from another's name.
    """
    producers = producers_of(nodes)
    restorers = upstream([meta_graph.saver_def.restore_op_name.decode().removesuffix(":0")], producers)
    keys = {name: key for name, key in _restored(restorers, {}) if name in producers}
    if not keys:
        return
    index, arrays = read_variables(uploads, file)
    for name, key in keys.items():
        if key not in arrays:
            raise damaged(index, f'does not match "{file}": it lacks the variable "{key}"')
        variable, array = producers[name], arrays[key]
        if array is not None:
            dtype, shape = variable.attrs.get("dtype"), variable.attrs.get("shape") or array.shape
            fits = len(shape) == array.ndim and all(n in (None, m) for n, m in zip(shape, array.shape, strict=True))
            if dtype != array.dtype.name or not fits:
                problem = f'"{key}" is {array.dtype}{list(array.shape)}, not {dtype}{list(shape)}'
                raise damaged(index, f'does not match "{file}": {problem}')
            variable.attrs["value"] = array


def init_ops(meta_graph: Any) -> list[str]:
    signatures = (entry.value for entry in meta_graph.signature_def if entry.key == INIT_SIGNATURE)
    collections = (entry.value for entry in meta_graph.collection_def if entry.key in INIT_COLLECTIONS)
    names = [name.decode().removesuffix(":0") for each in collections for name in each.node_list.value]
    return [name for each in signatures for name in _ports(each.outputs).values()] or names


def _restored(nodes: Sequence[Node], arguments: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The variables that these nodes assign from a checkpoint, each with its key."""
    producers = producers_of(nodes)
    keys: dict[str, str] = {}
    for node in (node for node in nodes if node.type == "RestoreV2"):
        names_and_parts = (producers[name].attrs["value"] for name in node.inputs[1:])
        keys |= {out: key_of(key, part) for out, key, part in zip(node.outputs, *names_and_parts, strict=False)}
    for node in nodes:
        origins = [origin_of(name, producers) for name in node.inputs]
        outer = [arguments.get(name, name) for name in origins]
        if node.type in ("Assign", "AssignVariableOp") and origins[1] in keys:
            yield outer[0], keys[origins[1]]
        elif node.type in CALLS:
            function = node.attrs["f"]
            yield from _restored(function.nodes, dict(zip(function.inputs, outer, strict=True)))
