"""A large ONNX file's weights are mapped where they lie, and are those that ONNX's own parser reads."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from opforge.errors import InputError
from opforge.specs import ConvertOptions
from ops import paging
from tests.support.building import parse_model, values
from workers.converters.common.uploads import Uploads
from workers.converters.onnx.raw_data import parse_model as parse_file
from workers.converters.onnx.reader import read

TEXT = "g (float[2] x) => (y) { y = Neg(x) }"
DTYPES = ["int8", "float64", "int4", "float32", "bool", "bfloat16", "int64", "float8_e4m3fn", "float16"]


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(paging, "MIN_PAGED_BYTES", 1)
    monkeypatch.setattr(paging, "MIN_SPILLED_BYTES", 8)


def weights_in(content, folder, name="top/net.onnx"):
    (folder / "upload").write_bytes(content)
    return read(Uploads({name: folder / "upload"}), ConvertOptions()).weights


def test_every_dtype_keeps_its_values_at_any_alignment(tmp_path):
    model = parse_model(TEXT, scalar=np.float32(2), **{each: (values((7, 5)) // 1).astype(each) for each in DTYPES})
    model.graph.initializer.append(onnx.helper.make_tensor("typed", onnx.TensorProto.FLOAT, [9], range(9)))
    model.graph.initializer[2].data_location = onnx.TensorProto.DEFAULT
    found = weights_in(model.SerializeToString(), tmp_path)
    for tensor in model.graph.initializer:
        got, want = found[tensor.name], numpy_helper.to_array(tensor)
        assert (got.dtype, got.shape, got.tobytes(), got.flags.aligned) == (
            want.dtype,
            want.shape,
            want.tobytes(),
            True,
        )
    parsed = parse_file(tmp_path / "upload", "net.onnx").graph.initializer
    assert [each.name for each in parsed if each.raw_data] == ["scalar"]


def test_of_two_values_for_the_data_the_later_holds(tmp_path):
    first, second = (numpy_helper.from_array(values(9, seed=seed), "w") for seed in (1, 2))
    tensor = first.SerializeToString() + onnx.TensorProto(raw_data=second.raw_data).SerializeToString()
    graph = bytes([5 << 3 | 2, len(tensor)]) + tensor
    content = parse_model(TEXT).SerializeToString() + bytes([7 << 3 | 2, len(graph)]) + graph
    assert onnx.load_model_from_string(content).graph.initializer[0].raw_data == second.raw_data
    assert weights_in(content, tmp_path)["w"].tobytes() == second.raw_data


def test_a_damaged_file_is_refused(tmp_path):
    model = parse_model(TEXT, w=(50,))
    with pytest.raises(InputError, match="cut short"):
        weights_in(model.SerializeToString()[:150], tmp_path)
    model.graph.initializer[0].dims[0] = 51
    with pytest.raises(InputError, match='"w" whose data do not match'):
        weights_in(model.SerializeToString(), tmp_path)
