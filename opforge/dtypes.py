"""The types of a tensor's elements."""

from __future__ import annotations

from typing import ClassVar, Literal

Kind = Literal["bool", "int", "uint", "float", "other"]


class DType(str):
    """It is its NumPy name too, so `dtype == "float32"` holds. A name that is not in the table has the kind `other`."""

    _table: ClassVar[dict[str | None, DType]] = {}
    kind: Kind = "other"
    bits: int = 0
    # What memory holds it as. Several values of under 8 bits share a byte.
    storage: DType
    # What its arithmetic is carried in, and what its sums of products are.
    arithmetic: DType
    accumulator: DType

    def __new__(cls, name: str | None) -> DType:
        if (known := cls._table.get(name)) is None:
            known = super().__new__(cls, name or "")
            known.storage = known.arithmetic = known.accumulator = known
        return known

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def itemsize(self) -> int:
        if self.bits % 8:
            raise ValueError(f"one {self} is not a whole number of bytes")
        return self.bits // 8

    def nbytes(self, count: int) -> int:
        return -(-count * self.bits // 8)


def _define(name: str, kind: Kind, bits: int, storage: str = "", arithmetic: str = "", accumulator: str = "") -> None:
    DType._table[name] = dtype = DType(name)
    dtype.kind, dtype.bits, dtype.storage = kind, bits, DType(storage or name)
    dtype.arithmetic, dtype.accumulator = DType(arithmetic or name), DType(accumulator or arithmetic or name)


_define("int64", "int", 64)
_define("uint64", "uint", 64)
_define("int32", "int", 32)
_define("uint32", "uint", 32)
_define("int16", "int", 16, accumulator="int32")
_define("uint16", "uint", 16, accumulator="int32")
_define("int8", "int", 8, accumulator="int32")
_define("uint8", "uint", 8, accumulator="int32")
_define("int4", "int", 4, "uint8", "int8", "int32")
_define("uint4", "uint", 4, "uint8", "uint8", "int32")
_define("bool", "bool", 8, "uint8")
_define("float64", "float", 64)
_define("float32", "float", 32)
_define("float16", "float", 16, "uint16", "float32")
_define("bfloat16", "float", 16, "uint16", "float32")
