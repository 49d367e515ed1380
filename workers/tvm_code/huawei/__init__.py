"""Huawei's TE operator files, on today's TVM. This changes the process, so only a source's child calls it."""

from workers.tvm_code.huawei.modules import install
from workers.tvm_code.huawei.operators import run_operator

__all__ = ["install", "run_operator"]
