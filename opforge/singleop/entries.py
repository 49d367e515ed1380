"""One entry of the file. As in ATC, unknown keys and the letter case of types and formats do not count."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator, model_validator

from opforge.errors import invalid
from opforge.plugin import DTYPES
from opforge.specs import MAX_INPUTS, MAX_RANK

TYPES = {name: name for name in DTYPES if name != "bfloat16"} | {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "fp16": "float16",
}
# By their numbers in Ascend's `DataType`.
TYPE_CODES = {0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16", 8: "uint32"}
TYPE_CODES |= {9: "int64", 10: "uint64", 11: "float64", 12: "bool"}
# Dense and row-major, with the axes that the letters name. The others are tiled for Ascend's cores.
PLAIN_FORMATS = ("ND", "NCHW", "NHWC", "HWCN", "CHWN", "NCDHW", "NDHWC", "DHWCN", "DHWNC", "NC", "CN")
# An optional input that is left out has this format and type.
ABSENT = ("RESERVED", "undefined")
OPEN = -1
_SCALARS: dict[str, Any] = {"bool": bool, "int": int, "float": float, "string": str}
ATTR_TYPES = _SCALARS | {f"list_{name}": list[kind] for name, kind in _SCALARS.items()}  # type: ignore[valid-type]
ATTR_TYPES |= {"list_list_int": list[list[int]], "data_type": str | int}
_ATTR_READERS = {name: TypeAdapter(kind) for name, kind in ATTR_TYPES.items()}


def is_entry(item: Any) -> bool:
    """As opposed to one of our own specs."""
    return isinstance(item, dict) and not item.keys().isdisjoint(("input_desc", "output_desc", "compile_flag"))


def dtype_named(name: str | int) -> str:
    dtype = TYPE_CODES.get(name) if isinstance(name, int) else TYPES.get(name.lower().removeprefix("dt_"))
    if dtype is None:
        raise ValueError(f'the type "{str(name)[:100]}" cannot be built here; use one of {", ".join(TYPES)}')
    return dtype


class _Part(BaseModel):
    model_config = ConfigDict(strict=True)


class TensorDesc(_Part):
    format: str = "ND"
    shape: list[int] = Field(max_length=MAX_RANK)
    type: str
    origin_format: str | None = None
    origin_shape: list[int] | None = None
    # The least and the largest size of each dimension that is -1.
    shape_range: list[list[int]] = []
    is_const: bool = False
    const_value: list[Any] | None = None
    _name: str = ""

    @field_validator("format", "origin_format")
    @classmethod
    def _is_plain(cls, name: str | None) -> str | None:
        if name is not None and name.upper() not in (*PLAIN_FORMATS, ABSENT[0]):
            advice = f"describe the tensor in its origin format and shape, one of {', '.join(PLAIN_FORMATS)}"
            raise ValueError(f'"{name[:100]}" is no plain layout, and only Ascend chips take tiled ones; {advice}')
        return name and name.upper()

    @field_validator("shape")
    @classmethod
    def _has_a_rank(cls, shape: list[int]) -> list[int]:
        if min(shape, default=0) < OPEN:
            raise ValueError('a library needs the rank; give every size, or -1 with its range in "shape_range"')
        return shape

    @field_validator("type")
    @classmethod
    def _as_dtype(cls, name: str) -> str:
        return ABSENT[1] if name.lower() == ABSENT[1] else dtype_named(name)

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> "TensorDesc":
        if (self.format == ABSENT[0]) != (self.type == ABSENT[1]):
            raise ValueError('an input that is left out has both the format "RESERVED" and the type "UNDEFINED"')
        if self.origin_shape not in (None, [], self.shape) or len({self.format, self.origin_format} - {"ND", None}) > 1:
            raise ValueError("its origin format or shape differs from the one that it is stored in; give only one")
        if self.is_const and OPEN in self.shape:
            raise ValueError("is constant, so its shape cannot have -1; give every size")
        if self.is_const and (self.const_value is None or len(self.const_value) != math.prod(self.shape)):
            raise ValueError(f'is constant, so "const_value" must be a flat list of {math.prod(self.shape)} numbers')
        return self

    @property
    def layout(self) -> str:
        return self.origin_format or "ND" if self.format == "ND" else self.format

    @property
    def named_shape(self) -> list[int | str]:
        return [f"{self._name}_{axis}" if size == OPEN else size for axis, size in enumerate(self.shape)]

    def dims(self, field: str) -> dict[str, dict[str, int]]:
        names, ranges = [size for size in self.named_shape if isinstance(size, str)], self.shape_range
        # Some files have a range for every axis.
        if len(ranges) == len(self.shape):
            ranges = [each for each, size in zip(ranges, self.shape, strict=True) if size == OPEN]
        if names and (len(ranges) != len(names) or any(len(each) != 2 for each in ranges)):
            problem = f"must have a pair such as [1, 32] for each -1 of the shape, which has {len(names)}"
            raise invalid("open_shape", f"{field}.shape_range", problem)
        for low, high in (each for each in ranges if names and not 0 <= each[0] <= each[1]):
            problem = f"[{low}, {high}] has no largest size, which a library needs" if high == OPEN else "is empty"
            raise invalid("open_shape", f"{field}.shape_range", f"{problem}; write it as [1, 512], for example")
        return {name: {"min": each[0], "max": each[1]} for name, each in zip(names, ranges, strict=False)}

    def as_input(self) -> dict[str, Any]:
        entry = {"shape": self.named_shape, "dtype": self.type}
        if self.is_const:
            items = np.fromiter(self.const_value or (), object)
            return entry | {"value": items.reshape(self.shape).tolist() if items.size else []}
        return entry


class Attr(_Part):
    name: str
    type: str
    value: Any

    @field_validator("type")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name.lower() not in ATTR_TYPES:
            raise ValueError(f'ATC has no attr type "{name[:100]}"; use one of {", ".join(ATTR_TYPES)}')
        return name.lower()

    @model_validator(mode="after")
    def _has_its_type(self) -> "Attr":
        try:
            self.value = _ATTR_READERS[self.type].validate_python(self.value, strict=True)
        except ValidationError:
            raise ValueError(f'the value of "{self.name[:100]}" is no {self.type}; make the two agree') from None
        self.value = dtype_named(self.value) if self.type == "data_type" else self.value
        return self


class Entry(_Part):
    op: str
    name: str = ""
    input_desc: list[TensorDesc] = Field(max_length=MAX_INPUTS)
    output_desc: list[TensorDesc] = Field(min_length=1, max_length=MAX_INPUTS)
    attr: list[Attr] = []

    @field_validator("attr")
    @classmethod
    def _each_once(cls, attrs: list[Attr]) -> list[Attr]:
        if len({each.name for each in attrs}) < len(attrs):
            raise ValueError("an attr is given twice; give each once")
        return attrs

    @model_validator(mode="after")
    def _names_its_inputs(self) -> "Entry":
        for position, each in enumerate(self.input_desc):
            each._name = f"input{position}"
        return self

    @property
    def dims(self) -> dict[str, dict[str, int]]:
        """As in ATC, each -1 is a dimension of its own."""
        found = (each.dims(f"input_desc[{position}]") for position, each in enumerate(self.inputs) if each)
        return {name: sizes for each in found for name, sizes in each.items()}

    @property
    def inputs(self) -> list[TensorDesc | None]:
        """Without those that are left out at the end."""
        inputs = [None if each.type == ABSENT[1] else each for each in self.input_desc]
        while inputs and inputs[-1] is None:
            inputs.pop()
        return inputs

    @property
    def attrs(self) -> dict[str, Any]:
        """Those with an underscore are hints to Ascend's compiler."""
        return {each.name: each.value for each in self.attr if not each.name.startswith("_")}

    def check_outputs(self, outputs: Sequence[tuple[str, Sequence[Any]]]) -> None:
        """Against the dtypes and shapes that the op gives."""
        if len(outputs) != len(self.output_desc):
            problem = f"has {len(self.output_desc)} entries, but {self.op} gives {len(outputs)}; give one for each"
            raise invalid("wrong_arity", "output_desc", problem)
        for position, (stated, (dtype, shape)) in enumerate(zip(self.output_desc, outputs, strict=True)):
            field = f"output_desc[{position}]"
            # Ascend's older kernels have no scalars.
            sizes = [OPEN if own == OPEN else size for own, size in zip_longest(stated.shape[: len(shape)], shape)]
            if stated.shape not in (sizes, sizes or [1]):
                problem = f"is {stated.shape}, but {self.op} gives {list(shape)} here; correct it, or the inputs"
                raise invalid("bad_shape", f"{field}.shape", problem)
            if stated.type != dtype:
                problem = f"is {stated.type}, but {self.op} gives {dtype} here; correct it, or the inputs"
                raise invalid("bad_dtype", f"{field}.type", problem)
