"""Each call of `te.lang.cce`, and the old TVM's names, against NumPy. A table is one build."""

import re

import numpy as np
import pytest

from tests.support.building import values
from tests.workers.tvm_code.huawei.files import assert_agrees, evaluate
from workers.tvm_code.huawei.dsl import CALLS

f16, f32, i8, i32, u8 = np.float16, np.float32, np.int8, np.int32, np.uint8
SHAPE = (4, 8)
IDS = [2, 0, 2, -1]

x, y, z = (values(SHAPE, seed=seed) for seed in range(3))
y[0] = x[0]
p = np.abs(z) + f32(0.5)
h, g = x.astype(f16), z.astype(f16)
h[1, 1] = 0.1
m, n = values(SHAPE, "int32", 3), values(SHAPE, "int32", 4) | 1
b, c = values(SHAPE, "bool", 5), values(SHAPE, "bool", 6)
s, u = values(SHAPE, "int8", 7), values(SHAPE, "uint8", 8)
big = m + i32(2**30)
ties = f32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997, -1.2, 7.7])
wild = f32([np.nan, np.inf, -np.inf, 3e9, -3e9, 300, -300, -0.9])
ids = i32(IDS)
ARRAYS = {name: globals()[name] for name in "x y z p h g m n b c s u big ties wild ids".split()}  # noqa: SIM905


def segments(reduce, data, empty):
    rows = [data[ids == each] for each in range(3)]
    return np.array([reduce(each, axis=0) if len(each) else np.full(8, empty) for each in rows], data.dtype)


def added_at(rows):
    result = x.copy()
    np.add.at(result, [3, 0, 3, 1], rows)
    return result


ARITHMETIC = {
    "cce.vadd(x, y)": x + y,
    "cce.vsub(x, y)": x - y,
    "cce.vmul(x, y)": x * y,
    "cce.vdiv(x, y)": x / y,
    "cce.vmod(x, z)": np.mod(x, z),
    "cce.vmod(m, n)": np.mod(m, n),
    "cce.vmin(x, y)": np.minimum(x, y),
    "cce.vmax(lhs=m, rhs=n)": np.maximum(m, n),
    "cce.vand(m, n)": m & n,
    "cce.vor(m, n)": m | n,
    "cce.vnot(u)": ~u,
    "cce.vadds(x, 1.5)": x + 1.5,
    "cce.vmuls(raw_tensor=x, scalar=tvm.const(3, 'float32'))": x * 3,
    "cce.vmaxs(x, 1)": np.maximum(x, 1),
    "cce.vmins(x, 1)": np.minimum(x, 1),
    "cce.vlog(p, priority_flag=1)": np.log(p),
    "cce.vexp(x)": np.exp(x),
    "cce.vabs(x)": np.abs(x),
    "cce.vabs(m)": np.abs(m),
    "cce.vrec(x)": 1 / x,
    "cce.vsqrt(p)": np.sqrt(p),
    "cce.vrsqrt(p)": p**-0.5,
    "cce.vrelu(x)": np.maximum(x, 0),
    "cce.vlrelu(x, 0.25)": np.where(x < 0, x / 4, x),
    "cce.vaddrelu(x, z)": np.maximum(x + z, 0),
    "cce.vsubrelu(x, z)": np.maximum(x - z, 0),
    "cce.vaxpy(x, y, 2)": 2 * x + y,
    "cce.vmla(m, n, big)": m * n + big,
    "cce.vmadd(m, big, n)": m * n + big,
    "cce.vmaddrelu(m, m, n)": np.maximum(m * n + m, 0),
    "cce.round_to(x, 1, -2)": np.clip(x, -2, 1),
    "cce.clip(wild, 1, -2)": np.clip(wild, -2, 1),
}
CASTS = {
    "cce.ceil(ties)": np.ceil(ties).astype(i32),
    "cce.floor(ties)": np.floor(ties).astype(i32),
    "cce.trunc(ties)": np.trunc(ties).astype(i32),
    "cce.round(ties)": np.rint(ties).astype(i32),
    "cce.round(h)": np.rint(h).astype(i32),
    "cce.round(big)": big,
    "cce.round_half_up(ties)": i32([-3, -2, -1, 1, 2, 3, 0, -1, 8]),
    "cce.round_d(ties)": i32([-3, -2, -1, 1, 2, 3, 0, -1, 8]),
    "cce.cast_to(x, 'float16')": x.astype(f16),
    "cce.cast_to(x, 'int32')": x.astype(i32),
    "cce.cast_to(h, 'int8')": h.astype(i8),
    "cce.cast_to(h, 'int8', f1628IntegerFlag=False)": np.floor(h).astype(i8),
    "cce.cast_to(m, 'bool')": m != 0,
    "cce.cast_to(b, 'float32')": b.astype(f32),
    "cce.cast_to(wild, 'int32')": i32([0, 2**31 - 1, -(2**31), 2**31 - 1, -(2**31), 300, -300, 0]),
    "cce.cast_to(wild, 'uint8')": u8([0, 255, 0, 255, 0, 255, 0, 0]),
}
PRECISION = {
    "cce.vmuls(cce.vmuls(h, 32768), 2**-15)": h,
    "cce.vsub(cce.vadd(h, g), g)": (h.astype(f32) + g - g).astype(f16),
    "cce.vsub(cce.cast_to(cce.vadd(h, g), 'float16'), g)": h + g - g,
    "cce.vadd(h, x)": h + x,
    "cce.vadds(big, 1)": big + 1,
    "cce.vmul(big, big)": big * big,
    "cce.vdiv(big, n)": np.trunc(big / n).astype(i32),
    "cce.vmuls(cce.vmul(s, s), 1 / 64)": (s.astype(i32) ** 2 // 64).astype(i8),
    "cce.cast_to(cce.vmuls(s, 0.5), 'float32')": s * f32(0.5),
    "cce.vadd(u, u)": np.minimum(2 * u.astype(i32), 255).astype(u8),
    "cce.vmuls(s, 1e30)": (s * 1e30).clip(-128, 127).astype(i8),
    "cce.vmul(b, x)": b * x,
    "cce.sum(cce.broadcast(0.5, [3000, 2]), 0)": f16([1500, 1500]),
}
COMPARISONS = {
    **{
        f"cce.vcmp(x, y, '{name}')": want
        for name, want in {"eq": x == y, "ne": x != y, "lt": x < y, "le": x <= y, "gt": x > y, "ge": x >= y}.items()
    },
    "cce.vcmp(h, 0.1, 'eq')": h == f16(0.1),
    "cce.vcmp(u, 200.5)": u < 200.5,
    "cce.vcmp(b, c, 'gt')": b > c,
    "cce.vcmp(x, z, 'gt', 'bit')": np.packbits(x > z, axis=-1, bitorder="little"),
    "cce.vsel(b, x, z)": np.where(b, x, z),
    "cce.vsel(b, 7, m)": np.where(b, 7, m),
    "cce.vsel(b, 1, 0.5)": np.where(b, f16(1), f16(0.5)),
    "cce.vsel(cce.vcmp(x, z, mode='bit'), m, n)": np.where(x < z, m, n),
    "cce.vcmpsel(x)": np.where(x < 2, x, 0),
    "cce.vcmpsel(x, z, 'gt')": np.maximum(x, z),
    "cce.vcmpsel(x, 0, 'ge', y, z)": np.where(x >= 0, y, z),
    "cce.vcmpsel(x, z, 'le', 1, -1)": np.where(x <= z, f32(1), f32(-1)),
    "cce.vlogic(b, c)": b & c,
    "cce.vlogic(b, c, 'logic_or')": b | c,
    "cce.vlogic(b, operation='logic_not')": ~b,
}
REDUCTIONS = {
    "cce.sum(p, 1)": p.sum(1),
    "cce.sum(m, [0, -1])": m.sum(dtype=i32).reshape(1),
    "cce.sum(m, [])": m,
    "cce.reduce_sum(s, axis=0, keepdims=True)": s.sum(0, keepdims=True).clip(-128, 127).astype(i8),
    "cce.reduce_min(x, -1)": x.min(-1),
    "cce.reduce_max(h, (0, 1), True)": h.max(keepdims=True),
    "cce.reduce_max(u, 0)": u.max(0),
    "cce.reduce_prod(x, 0)": x.prod(0),
    "cce.tuple_sum([m, n], 1)[1]": n.sum(1, dtype=i32),
    "cce.unsorted_segment_sum(x, [2, 0, 2, -1], 3)": segments(np.sum, x, 0),
    "cce.unsorted_segment_mean(x, [2, 0, 2, -1], 3, 5)": segments(np.mean, x, 5),
    "cce.unsorted_segment_prod(m, [2, 0, 2, -1], 3)": segments(np.prod, m, 0),
    "cce.unsorted_segment_prod(m, ids, 3)": segments(np.prod, m, 1),
    "cce.unsorted_segment_min(h, ids, 3, 9)": segments(np.min, h, 9),
    "cce.unsorted_segment_max(m, [2, 0, 2, -1], 3)": segments(np.max, m, 0),
    "cce.inplace_add(x, [3, 0, 3, 1], z)": added_at(z),
    "cce.inplace_sub(x, [3, 0, 3, 1], z)": added_at(-z),
    "cce.inplace_update(x, [3, 0, 3, 1], z)": np.stack([z[1], z[3], x[2], z[2]]),
}
SHAPES = {
    "cce.broadcast(2.5, (2, 3))": np.full((2, 3), 2.5, f16),
    "cce.broadcast(2, [3])": np.full(3, 2, i32),
    "cce.broadcast(tvm.const(2, 'int8'), x.shape)": np.full(SHAPE, 2, i8),
    "cce.broadcast(1, [3], 'float32')": np.ones(3, f32),
    "cce.broadcast(cce.reduce_max(x, 1, True), [2, 4, 8])": np.broadcast_to(x.max(1, keepdims=True), (2, 4, 8)),
    "cce.concat([h, g, h], -1)": np.concatenate([h, g, h], -1),
    "cce.concat([s, cce.vadds(s, 1)], 0)": np.concatenate([s, s + 1]),
    "cce.split(x, 1, [3, 5])[1][1]": x[:, 3:],
    "cce.broadcast(0, cce.split(x, 0, [1, 3])[0][1])": np.zeros((3, 8), i32),
}
OLD_TVM = {
    "tvm.compute(m.shape, lambda *i: m(*i) / n[i])": np.trunc(m / n).astype(i32),
    "m / n": np.trunc(m / n).astype(i32),
    "tvm.compute((8,), lambda i: x[i / 2, i % 3])": x[np.arange(8) // 2, np.arange(8) % 3],
    "tvm.compute((5,), lambda i: -1 + i * 2.0 / 4)": np.linspace(-1, 1, 5, dtype=f32),
    "tvm.compute(b.shape, lambda *i: b[i] == c[i])": b == c,
    "tvm.compute(b.shape, lambda *i: b(*i) >= c(*i))": b >= c,
    "tvm.compute(b.shape, lambda *i: b(*i) > -tvm.const(0, 'bool'))": b,
    "tvm.compute(b.shape, lambda *i: tvm.select(b[i] == True, False, True))": ~b,
    "tvm.compute(b.shape, lambda *i: b[i] + m[i] * 0.5)": (b + m * 0.5).astype(f32),
    "tvm.compute(h.shape, lambda *i: tvm.select(m[i], h[i], 0.0))": np.where(m, h, 0),
    "tvm.compute(b.shape, lambda *i: tvm.any(tvm.all(b[i], c[i]), x[i] > 2))": b & c | (x > 2),
    "tvm.compute((6,), lambda i: tvm.select(tvm.all(i > 0, i < 5), ids[i - 1], 9))": np.pad(ids, 1, constant_values=9),
    "tvm.compute(x.shape, lambda *i: tvm.fmod(x[i], 1.5))": np.fmod(x, 1.5),
    "tvm.compute(ties.shape, lambda i: tvm.round(ties[i]))": np.rint(ties),
    "tvm.compute(x.shape, lambda *i: tvm.max(tvm.exp(x[i]), tvm.sqrt(p[i])))": np.maximum(np.exp(x), np.sqrt(p)),
    "(lambda k: tvm.compute((4,), lambda i: tvm.sum(m[i, k], axis=k)))(tvm.reduce_axis((0, 8)))": m.sum(1, dtype=i32),
    "(lambda k: tvm.compute((8,), lambda i: tvm.prod(m[k, i], axis=k)))(tvm.reduce_axis((0, 4)))": m.prod(0, dtype=i32),
    "cce.broadcast(tvm.const(1e9, 'float16'), [2])": f16([np.inf, np.inf]),
    "cce.vadds(h, {'float16': 1}[h.dtype] + ('float' in h.dtype.upper().lower()))": h + 2,
    "tvm.compute(h.shape, lambda *i: m[i].astype((h[i] * g[i]).dtype))": m.astype(f16),
    "topi.clip(topi.cast(topi.floor(x), 'int32'), 0, 2)": np.clip(np.floor(x), 0, 2).astype(i32),
    "topi.sum(topi.transpose(m), axis=0)": m.sum(1, dtype=i32),
}
TABLES = [ARITHMETIC | CASTS, PRECISION | COMPARISONS, REDUCTIONS, SHAPES | OLD_TVM]


@pytest.fixture(scope="module")
def results(forge):
    built = {}

    def result(expression):
        if expression not in built:
            built.update(evaluate(forge, next(table for table in TABLES if expression in table), ARRAYS))
        return built[expression]

    return result


@pytest.mark.parametrize(
    ("expression", "want"), [pytest.param(*row, id=row[0]) for table in TABLES for row in table.items()]
)
def test_an_expression_agrees_with_numpy(results, expression, want):
    assert_agrees(results(expression), want)


def test_every_call_has_a_row():
    assert {name for table in TABLES for row in table for name in re.findall(r"cce\.(\w+)", row)} == set(CALLS)
