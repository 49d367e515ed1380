import pytest

from ops.backends.cpu.gemm import microkernels
from tests.support.building import RUNNABLE_TARGETS
from tests.support.quantized import bfloat16_products

TARGETS = [
    each for each in RUNNABLE_TARGETS if each in ("x86-64-v3", "aarch64") or each.endswith(("bf16", "amx", "i8mm"))
]


def check_products(forge, **options):
    net = bfloat16_products()
    built = forge.model(net.model, verify=False, **options)
    assert {"bfloat16_matmul", "bfloat16_conv", "bfloat16_depthwise_conv"} <= set(built.kernels)
    net.check(built(*net.arrays))


@pytest.mark.parametrize("target", TARGETS)
def test_sums_are_right_with_each_instruction_that_this_cpu_has(forge, target):
    check_products(forge, target=target)


@pytest.mark.parametrize("name", ["amx_bf16", "neon_bf16", "bfloat16_halves"])
def test_sums_are_right_with_each_microkernel_emulated(forge, monkeypatch, name):
    (row,) = (row for row in microkernels.MICROKERNELS if row.name == name)
    monkeypatch.setattr(microkernels, "MICROKERNELS", [row.emulated() if row.machine else row])
    check_products(forge)
