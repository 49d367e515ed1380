"""Lookup tables with integer keys that are filled once, when the model is loaded."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opforge.errors import InputError
from ops.library.onnx import unsupported
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.nodes import Node, origin_of, producers_of, shared_name
from workers.converters.tensorflow.operands import malformed, scalar
from workers.graph.builder import GraphBuilder, Value

TABLES = ("HashTable", "HashTableV2")
FROM_TENSORS = ("InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2")
INITIALIZERS = (*FROM_TENSORS, "InitializeTableFromTextFile", "InitializeTableFromTextFileV2")


@dataclass(frozen=True)
class Table:
    """Its keys ascend."""

    keys: np.ndarray
    values: np.ndarray


def with_filled_tables(nodes: Sequence[Node]) -> list[Node]:
    """Make each table read the keys and values of its initializer, which no output leads to."""
    producers, found = producers_of(nodes), defaultdict[str, list[Node]](list)
    for node in (node for node in nodes if node.type in INITIALIZERS):
        if table := producers.get(origin_of(node.inputs[0], producers)):
            found[shared_name(table)].append(node)

    def filled(table: Node) -> Node:
        initializers = found[shared_name(table)]
        has_text = "string" in (table.attrs["key_dtype"], table.attrs["value_dtype"])
        if has_text or any(each.type not in FROM_TENSORS for each in initializers):
            return replace(table, attrs=table.attrs | {"is_from_file": not has_text})
        return replace(table, inputs=[name for each in initializers for name in each.inputs[1:]])

    return [filled(node) if node.type in TABLES else node for node in nodes]


@maps(*TABLES, ignores=["container", "shared_name", "use_node_name_sharing"])
def hash_table(
    g: GraphBuilder, *contents: Value, key_dtype: str, value_dtype: str, is_from_file: bool = False
) -> Table:
    """`contents` has the keys and then the values of each initializer."""
    if "string" in (key_dtype, value_dtype):
        raise unsupported("a table of strings")
    if is_from_file:
        problem = "a table that is filled from a text file is not supported"
        raise InputError("unsupported_ops", f"{problem}; export the model with its vocabulary as a list")
    if not contents:
        problem = "the file does not hold this table's entries, as freezing drops them"
        raise InputError("not_frozen", f"{problem}; export a SavedModel and zip its folder")
    first, *others = (
        _sorted(keys.known("keys").ravel(), values.known("values").ravel())
        for keys, values in zip(contents[::2], contents[1::2], strict=True)
    )
    if not all(np.array_equal(first.keys, each.keys) and _are_same(first.values, each.values) for each in others):
        raise unsupported("a table that is filled in several ways")
    return first


def _sorted(keys: np.ndarray, values: np.ndarray) -> Table:
    if keys.size != values.size:
        raise malformed(f"it has {keys.size} keys and {values.size} values")
    distinct, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    if not _are_same(values[firsts][places], values):
        raise malformed("it has different values for one key")
    return Table(distinct, values[firsts])


def _are_same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=True)


@maps("LookupTableFind", "LookupTableFindV2")
def find(g: GraphBuilder, table: Table, wanted: Value, default: Value) -> Value:
    """A binary search for the last key that is not above the wanted one, so time grows slowly with the table."""
    if not table.keys.size:
        return g.Expand(scalar(g, default), g.Shape(wanted))
    keys, place, left = g.constant(table.keys), g.constant(0, "int64"), table.keys.size
    while left > 1:
        probe = place + left // 2
        place = g.Where(g.Less(wanted, g.Gather(keys, probe)), place, probe)
        left -= left // 2
    is_found = g.Equal(g.Gather(keys, place), wanted)
    return g.Gather(g.Concat(table.values, g.Reshape(default, [1]), axis=0), g.Where(is_found, place, table.keys.size))


maps("LookupTableSize", "LookupTableSizeV2")(lambda g, table: g.constant(table.keys.size, "int64"))
