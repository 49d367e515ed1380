"""The loader on DLPack tensors. tests/e2e/pytorch/client has PyTorch's."""

import sys

import numpy as np
import pytest
import tvm

from opforge.loader import Bundle
from tests.support.building import assert_identical, values
from tests.support.dlpack import BFLOAT, CUDA, OldTensor, Tensor, at_an_offset

X = values((3, 4))


@pytest.fixture(scope="module")
def negative(forge):
    with Bundle(forge.op("negative", X).folder) as bundle:
        yield bundle


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("wrap", [Tensor, OldTensor, at_an_offset])
def test_an_output_is_written_in_place(negative, wrap):
    out = np.empty_like(X)
    (result,) = negative(wrap(X), out=[wrap(out)])
    assert_identical(out, -X)
    assert np.shares_memory(result, out)


def test_tvms_tensors_are_read_and_written(negative):
    out = tvm.runtime.empty(X.shape, "float32")
    negative(x=tvm.runtime.tensor(X), out=[out])
    assert_identical(out.numpy(), -X)


@pytest.mark.parametrize("x", [np.asfortranarray(X), X[::-1], np.broadcast_to(X[0], X.shape), read_only(X)])
def test_an_input_may_have_any_strides_or_be_read_only(negative, x):
    assert_identical(negative(Tensor(x))[0], -x)


def test_the_memory_is_held_for_as_long_as_the_result(negative):
    out = np.empty_like(X)
    alone = sys.getrefcount(out)
    results = negative(X, out=[Tensor(out)])
    assert sys.getrefcount(out) > alone
    del results
    assert sys.getrefcount(out) == alone


def test_what_would_need_a_copy_or_be_misread_is_refused(negative):
    out = np.zeros_like(X)
    for x, given, complaint in (
        (X, Tensor(np.asfortranarray(out)), "writable and contiguous"),
        (X, Tensor(read_only(out)), "writable and contiguous"),
        (X, OldTensor(read_only(out)), "output cannot be written: .*readonly"),
        (Tensor(out), Tensor(out), "overlap no other"),
        (X, OldTensor(out, device=CUDA), "output cannot be written: it is not in the CPU's memory"),
        (OldTensor(X, device=CUDA), out, "x cannot be read: it is not in the CPU's memory"),
        (OldTensor(X, data=0), out, "x cannot be read: it has no memory"),
        (Tensor(X.astype("int32")), out, r"x must be float32\[3, 4\], not int32"),
        (OldTensor(X.astype("uint16"), code=BFLOAT), out, "x must be float32, not bfloat16"),
        (X, out.tolist(), "output must be a NumPy array or a DLPack tensor, not a list"),
    ):
        with pytest.raises((TypeError, ValueError), match=complaint):
            negative(x, out=[given])
    assert not out.any()


def test_an_input_on_a_device_may_copy_itself(negative):
    class Copying(OldTensor):
        def __array__(self, dtype=None, copy=None):
            return X

    assert_identical(negative(Copying(X, device=CUDA))[0], -X)
