"""Models whose sample.npz is wrong. This needs `../shared`, so pytest runs it only when it is named."""

import pytest

from benchmarks.model_cases import CORPUS
from opforge import InputError

CASES = sorted((CORPUS.parent / "cases" / "must_fail").iterdir())


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_a_wrong_sample_fails_verification(forge, folder, to):
    with pytest.raises(InputError, match=r'differs from "sample\.npz"'):
        forge.files({file.name: file.read_bytes() for file in folder.iterdir()}, to=to)
