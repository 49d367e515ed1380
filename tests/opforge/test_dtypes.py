"""Each dtype against NumPy's and ml_dtypes' own."""

import ml_dtypes
import numpy as np
import pytest

from opforge.dtypes import DType
from opforge.graph import Tensor
from opforge.plugin import DTYPES


@pytest.mark.parametrize("name", [*DTYPES, "int4", "uint4"])
def test_its_bits_and_kind(name):
    dtype, own = DType(name), np.dtype(name)
    if name != "bool":
        assert dtype.bits == (ml_dtypes.finfo if dtype.is_float else ml_dtypes.iinfo)(own).bits
    assert (dtype.is_float, dtype.kind == "uint") == ("float" in name, name.startswith("u"))
    assert (dtype, np.dtype(dtype), dtype.storage.itemsize) == (name, own, own.itemsize)


def test_narrow_floats_are_carried_in_float32_and_narrow_integers_are_summed_in_int32():
    assert [DType(name).arithmetic for name in ("bfloat16", "float16", "int8")] == ["float32", "float32", "int8"]
    assert [DType(name).accumulator for name in ("bfloat16", "uint4", "int8")] == ["float32", "int32", "int32"]


def test_two_values_of_4_bits_share_a_byte():
    assert Tensor("w", (3, 5), "int4").nbytes == 8
    with pytest.raises(ValueError, match="whole number of bytes"):
        assert DType("int4").itemsize
