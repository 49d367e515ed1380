"""What the tests of OpenCL and CUDA share. Outside CI, a test is skipped without its driver or compiler."""

import os

import numpy as np
import pytest

from ops.plugins import load_registry


def _unless(reason):
    return pytest.mark.skipif(bool(reason) and not os.environ.get("CI"), reason=str(reason))


needs_opencl = _unless(load_registry().target("opencl").why_no_device())
needs_nvrtc = _unless(load_registry().target("cuda-sm80").why_no_compiler())


def assert_close(got, want):
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5 * np.abs(theirs).max(), strict=True)
