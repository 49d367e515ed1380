"""The archive of a `.pt2`: how it is told, how its weights are read, and what is wrong with a bad one."""

import json
import mmap
import zipfile

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opforge import ConvertOptions
from opforge.errors import InputError
from ops import paging
from tests.support.building import values
from tests.support.formats.pytorch_files import Program, dense_layer, meta, zipped
from workers.converters.common.uploads import Uploads
from workers.converters.pytorch.reader import read

W, X = values((5, 3)), values((2, 3), seed=1)
ENTRIES = dense_layer(W).entries()
WHOLE = zipped(ENTRIES)
CONFIG = "data/weights/model_weights_config.json"


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_each_output_has_the_signatures_ports(forge, to):
    built = forge.files({"model.pt2": WHOLE}, to=to)
    assert [port.name for port in built.manifest.inputs + built.manifest.outputs] == ["x", "relu"]
    np.testing.assert_allclose(built(X), np.maximum(X @ W.T, 0), atol=1e-5)


@pytest.mark.parametrize(
    "files",
    [
        {"net.zip": zipped({"net.pt2": WHOLE})},
        {"renamed.zip": WHOLE},
        {"download": WHOLE},
        {"model.pt": WHOLE},
        {"model.pt2": WHOLE, "config.json": b"{}"},
        {"model.pt2": zipped(ENTRIES, "other/", zipfile.ZIP_DEFLATED)},
    ],
    ids=["in a zip", "as a zip", "no ending", "wrong ending", "beside json", "compressed"],
)
def test_the_format_is_told_from_the_files(forge, files):
    np.testing.assert_allclose(forge.mapped(files, X), np.maximum(X @ W.T, 0), atol=1e-5)


def test_weights_are_views_of_their_storage(forge):
    p, storage = Program(), values(12)
    turned = p.weight("a", storage, described=meta([2, 3], strides=[1, 2], offset=4))
    row = p.weight("b", storage, storage="a", described=meta([3], offset=9))
    narrow = p.call("aten._to_copy", [3], p.weight("c", storage[:3].astype(bfloat16)))
    y = p.call("aten.mul.Tensor", [2, 3], p.input("x", [2, 3]), turned)
    p.returns(p.call("aten.addcmul", [2, 3], y, row, narrow))
    wanted = X * storage[4:10].reshape(3, 2).T + storage[9:] * storage[:3].astype(bfloat16).astype("float32")
    np.testing.assert_allclose(forge.mapped(p.files(), X), wanted, rtol=1e-6)


def test_tied_weights_are_one_mapped_array(tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "MIN_PAGED_BYTES", 0)
    p, table = Program(), values((5, 3), "uint8")
    p.returns(p.call("aten.add.Tensor", meta([5, 3], "uint8"), p.weight("a", table), p.weight("b", table, storage="a")))
    (tmp_path / "m.pt2").write_bytes(p.files()["model.pt2"])
    source = read(Uploads({"m.pt2": tmp_path / "m.pt2"}), ConvertOptions())
    assert source.nodes[0].inputs == ["a", "a"]
    owner = source.weights["a"]
    np.testing.assert_array_equal(owner, table)
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)


def test_a_pickle_that_nothing_reads_is_passed_over(forge):
    p = dense_layer(W)
    p.weight("spare", W)
    p.config["spare"]["use_pickle"] = True
    np.testing.assert_allclose(forge.mapped(p.files(), X), np.maximum(X @ W.T, 0), atol=1e-5)


def without(name):
    return {key: data for key, data in ENTRIES.items() if key != name}


def edited(name, old, new):
    assert old in ENTRIES[name]
    return zipped(ENTRIES | {name: ENTRIES[name].replace(old, new)})


BAD_FILES = {
    "is empty": b"",
    "no whole zip": WHOLE[:-40],
    "Bad CRC": WHOLE.replace(W.tobytes(), W[::-1].tobytes()),
    "holds no program": zipped(without("models/model.json")),
    'lacks its entry "data/weights/w"': zipped(without("data/weights/w")),
    'lacks the weight "w"': edited(CONFIG, '"w": ', '"v": '),
    "do not fit its shape": zipped(ENTRIES | {"data/weights/w": W.tobytes()[:-4]}),
    "meta device": zipped(ENTRIES | {"data/weights/w": b""}),
    "is no JSON": zipped(ENTRIES | {"models/model.json": "{"}),
    "cannot read": edited("models/model.json", '"nodes"', '"knots"'),
    "version 9 of": edited("models/model.json", '"major": 8', '"major": 9'),
    '"w" as a pickle': edited(CONFIG, "false", "true"),
    "as PyTorch 2.8 wrote": zipped(without(CONFIG) | {"data/weights/model.pt": b"PK"}),
    "2.7 and earlier": zipped({"serialized_exported_program.json": "{}", "serialized_state_dict.pt": b"PK"}, ""),
    "AOTInductor": zipped({"data/aotinductor/model/model.so": b"\x7fELF", "archive_format": "pt2"}),
    "pickle of torch.save": zipped({"data.pkl": b"\x80\x02}."}),
    "holds the programs model, other": zipped(ENTRIES | {"models/other.json": "{}"}),
    "big-endian": zipped(ENTRIES | {"byteorder": "big"}),
}


@pytest.mark.parametrize("problem", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(forge, problem):
    with pytest.raises(InputError, match=problem) as refusal:
        forge.files({"model.pt2": BAD_FILES[problem]}, to="onnx")
    assert '"model.pt2"' in refusal.value.message


def test_what_is_compressed_counts_against_the_limit(tmp_path):
    (tmp_path / "m.pt2").write_bytes(zipped(ENTRIES, compression=zipfile.ZIP_DEFLATED))
    with pytest.raises(InputError, match="OPFORGE_MAX_UNPACKED_BYTES"):
        read(Uploads({"m.pt2": tmp_path / "m.pt2"}, room=100), ConvertOptions())


def damaged_copies(tree):
    """With one value of another kind."""
    yield from (None, -1)
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        for damaged in damaged_copies(child):
            copy = tree.copy()
            copy[key] = damaged
            yield copy


@pytest.mark.parametrize("entry", ["models/model.json", CONFIG])
def test_damaged_json_is_refused_or_changes_nothing(forge, entry):
    for damaged in list(damaged_copies(json.loads(ENTRIES[entry])))[::3]:
        try:
            got = forge.mapped({"model.pt2": zipped(ENTRIES | {entry: json.dumps(damaged)})}, X)
        except InputError:
            continue
        np.testing.assert_allclose(got, np.maximum(X @ W.T, 0), atol=1e-5)
