"""Static lookup tables, against Python's dict."""

import numpy as np
import pytest

from opforge.errors import InputError
from tests.support.formats.tensorflow_files import (
    FLOAT,
    LONG,
    STRING,
    Call,
    assert_outputs,
    const,
    frozen,
    function,
    node,
    nodes,
    placeholder,
    saved_model,
    zipped,
)

X = np.int64([[99, 10, 7, -5], [-6, 0, 100, 8]])
KEYS, VALUES = np.int64([99, 7, -5, 8, 7]), np.float32([1, 2, 3, 4, 2])
FILL = nodes("fill LookupTableImportV2 table keys values")


def lookup(keys=KEYS, values=VALUES, x=X, key_dtype=LONG):
    table = node("table HashTableV2", key_dtype=key_dtype, value_dtype=FLOAT, shared_name="17")
    return [placeholder("x", x.shape, LONG), table, const("keys", keys), const("values", values), const("none", -1.0)]


def found(keys, values, x):
    entries = dict(zip(keys.tolist(), values.tolist(), strict=True))
    return np.vectorize(lambda key: entries.get(key, -1), "f")(x)


FIND = nodes("y LookupTableFindV2 table x none")


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_a_saved_model_fills_its_table_in_a_function(forge, to):
    serving = nodes("y LookupTableFindV2 table x none; count LookupTableSizeV2 table")
    members = [
        *lookup(),
        function("initializer", "table keys values", FILL, ""),
        function("serve", "x table none", serving, "y:values:0 count:size:0"),
        node("init StatefulPartitionedCall table keys values", f=Call("initializer"), Tout=[]),
        node("call StatefulPartitionedCall x table none", f=Call("serve"), Tout=[FLOAT, LONG]),
    ]
    model = saved_model(members, serving_default=({"ids": "x:0"}, {"found": "call:0", "size": "call:1"}))
    got = forge.files(zipped({"saved_model.pb": model}), to=to)(X)
    assert_outputs(got, [found(KEYS, VALUES, X), np.int64(4)])


@pytest.mark.parametrize("size", [0, 1, 2, 3, 8, 13, 1000])
def test_each_key_is_found_and_no_other(forge, size):
    keys, values = np.random.default_rng(size).permutation(size) * 2**40, np.arange(size, dtype="float32")
    x = np.r_[keys - 1, keys, keys + 1, -(2**63), 2**63 - 1]
    assert_outputs(forge.mapped(frozen(*lookup(keys, values, x), *FILL, *FIND), x), [found(keys, values, x)])


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        (lookup(), "freezing drops them"),
        ([*lookup(key_dtype=STRING), *FILL], "a table of strings"),
        ([*lookup(values=np.float32([1, 2, 3, 4, 5])), *FILL], "different values for one key"),
        ([*lookup(), const("file", b"ids.txt"), node("fill InitializeTableFromTextFileV2 table file")], "a text file"),
        ([*lookup(), *FILL, *nodes("less Neg values; refill InitializeTableV2 table keys less")], "several ways"),
    ],
)
def test_a_table_whose_entries_are_not_known_is_refused(forge, members, cause):
    with pytest.raises(InputError, match=cause):
        forge.files(frozen(*members, *FIND), to="onnx")
