"""PyTorch's tensors, given to our loader and to a TVM module."""

import pytest
import torch
import tvm_ffi

from opforge.loader import Bundle

DTYPES = ["float32", "float16", "bfloat16", "int64"]


@pytest.fixture(scope="module")
def builds(forge):
    spec = {"op": "subtract", "dims": {"rows": {"min": 0, "max": 8}}, "to": "tvm"}
    return {dtype: forge.spec(**spec, inputs=[{"shape": ["rows", 3], "dtype": dtype}] * 2) for dtype in DTYPES}


def main_of(built):
    return tvm_ffi.load_module(built.folder / built.manifest.library).main


def drawn(dtype="float32", rows=4):
    """Views, which do not start at their storage's start."""
    return (9 * torch.randn(3, rows, 3)).to(getattr(torch, dtype)).unbind()


@pytest.mark.parametrize("rows", [0, 1, 8])
@pytest.mark.parametrize("dtype", DTYPES)
def test_both_write_into_a_tensor(builds, dtype, rows):
    x, y, out = drawn(dtype, rows)
    main_of(builds[dtype])(x, y, out)
    assert torch.equal(out, x - y)
    Bundle(builds[dtype].folder)(y, x, out=[out])
    assert torch.equal(out, y - x)


def test_a_bfloat16_result_is_its_bits(builds):
    x, y, _ = drawn("bfloat16")
    (bits,) = Bundle(builds["bfloat16"].folder)(x, y)
    assert torch.equal(torch.from_dlpack(bits).view(torch.bfloat16), x - y)


@pytest.mark.parametrize(
    "changed",
    [torch.nn.Parameter, lambda x: x.T.contiguous().T, lambda x: x[:1].expand(4, 3), lambda x: (1j * x).conj().imag],
)
def test_the_loader_reads_any_dense_tensor_of_the_cpu(builds, changed):
    x, y, _ = drawn()
    assert torch.equal(torch.from_dlpack(Bundle(builds["float32"].folder)(changed(x), y)[0]), changed(x) - y)


def test_the_loader_says_what_it_cannot_use(builds):
    bundle, (x, y, out) = Bundle(builds["float32"].folder), drawn()
    for first, given, complaint in (
        (x.to("meta"), out, "x cannot be read: .*meta"),
        (x.to_sparse(), out, "x cannot be read: .*strided"),
        (x.bfloat16(), out, "x must be float32, not bfloat16"),
        (x, torch.nn.Parameter(out), r"output cannot be written: .*detach\(\)"),
        (x, out._neg_view(), "output cannot be written: it is a negated view"),
        (x, out.T.contiguous().T, "writable and contiguous"),
        (x, x, "overlap no other"),
    ):
        with pytest.raises(ValueError, match=complaint):
            bundle(first, y, out=[given])


def test_main_takes_a_parameter_and_no_transposed_tensor(builds):
    main, (x, y, out) = main_of(builds["float32"]), drawn()
    main(torch.nn.Parameter(x), y, out)
    assert torch.equal(out, x - y)
    with pytest.raises(ValueError, match=r"x must be contiguous and row-major, and has the strides \[1, 4\]"):
        main(x.T.contiguous().T, y, out)
