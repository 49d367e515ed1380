"""Each case that `make test-pytorch` has exported gives PyTorch's results, or the refusal that is listed here."""

import os
import re
import shutil
from pathlib import Path

import pytest

from opforge.errors import InputError
from opforge.plugin import OUTPUT_KINDS
from tests.e2e.pytorch.comparing import check

CASES = Path(os.environ.get("PYTORCH_CASES", "build/pytorch-cases"))
ONLY = os.environ.get("ONLY") or "*/*"
# By the start of "to/group/case".
REFUSED = {
    r".*/(linalg\.norm|norm\.nuc)-": "singular values|_linalg_svd",
    r".*/_?native_batch_norm": "in training mode",
    r".*/native_(group|layer)_norm-": "its output",
    r".*/tensor_split-int32": "must be a constant",
    r".*/nn.functional.bilinear-float32-decomposed": "_trilinear",
    r"openvino/programs/(float64|promotion|views_or_copies)": "float64",
    r"openvino/transformer_models/(bloom|deberta-v2)-dynamic": "32 signed bits",
}


def rows():
    """Operators go to a library in one form, which keeps the run short. The exports' bfloat16 has tests of its own."""
    for folder in sorted(each.parent for each in CASES.glob(f"{ONLY}/runs.npz")):
        kinds = OUTPUT_KINDS
        if folder.parent.name == "operators":
            kinds = ["onnx"] if folder.name.endswith("-decomposed") else ["onnx", "native"]
        elif folder.name.startswith(("autocast", "bfloat16")):
            kinds = ["native"]
        yield from (f"{to}/{folder.parent.name}/{folder.name}" for to in kinds)


@pytest.fixture(autouse=True)
def _without_leftovers(forge):
    yield
    for scratch in forge.root.glob("tmp*"):
        shutil.rmtree(scratch)


@pytest.mark.parametrize("row", list(rows()))
def test_a_case_agrees_with_pytorch(forge, row):
    to, case = row.split("/", 1)
    if cause := next((cause for pattern, cause in REFUSED.items() if re.match(pattern, row)), None):
        with pytest.raises(InputError, match=cause):
            check(forge, CASES / case, to)
    else:
        check(forge, CASES / case, to)
