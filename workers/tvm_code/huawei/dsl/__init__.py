"""`te.lang.cce`, Huawei's TE DSL. Parameters have Huawei's names, since files pass them as keywords."""

from workers.tvm_code.huawei.dsl import arithmetic, casts, comparisons, reductions, segments, shapes
from workers.tvm_code.huawei.dsl.calls import CALLS

__all__ = ["CALLS", "arithmetic", "casts", "comparisons", "reductions", "segments", "shapes"]
