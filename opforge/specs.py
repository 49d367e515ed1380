"""What users send: the op spec of `/compile` and the options of `/convert`."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from opforge.errors import nearest

MAX_RANK = 16
MAX_INPUTS = 1024
MIN_OPSET = 7
# The first that has a scale for each channel.
MIN_PRECISION_OPSET = 13
# Those that can be built.
PRECISIONS = ("bfloat16", "int8", "int4")
DEFAULT_DYNAMIC_SIZE, MAX_PASSES_OF_A_LOOP = 2048, 2**20
MAX_TUNE_SECONDS = 3600
MAX_DIMS, MAX_DIM_SIZE = 32, 2**30 - 1
MAX_DIM_NAME = 100
MAX_STARS = 3
MAX_FRAME_SIDE = 2**14
FRAME_KEYS = ("pixel_format", "size", "crop", "color_matrix", "resize", "padding")
COLOR_STANDARDS = ("bt601", "bt601_full", "bt709", "bt709_full")
IMPORTS_TVM = re.compile(r"(?m)^[ \t\ufeff]*(from +(tvm|te|topi)\b|import +([\w. ]+, *)*(tvm|te|topi)\b)")


def _size_or_name(least: int) -> BeforeValidator:
    def checked(size: Any) -> Any:
        if isinstance(size, str):
            if not 0 < len(size) <= MAX_DIM_NAME or not size.isprintable() or size != size.strip():
                raise ValueError(
                    f"a dimension's name has 1 to {MAX_DIM_NAME} printable characters, and no blank at an end"
                )
            if re.fullmatch(r"[-+.\d]+", size):
                raise ValueError(f"a string names a dimension; write the size {size} without quotes")
        elif type(size) is not int or size < least:
            raise ValueError(f"must be a whole number that is greater than or equal to {least}, or a dimension's name")
        return size

    return BeforeValidator(checked)


Shape = Annotated[list[Annotated[StrictInt | str, _size_or_name(0)]], Field(max_length=MAX_RANK)]
OpenShape = Annotated[list[Annotated[StrictInt | str, _size_or_name(-1)] | None], Field(max_length=MAX_RANK)]
DimSize = Annotated[StrictInt, Field(ge=0, le=MAX_DIM_SIZE)]
PerChannel = Annotated[list[Annotated[float, Field(allow_inf_nan=False, strict=True)]], Field(min_length=1)]
Margin = Annotated[StrictInt, Field(ge=0, le=MAX_FRAME_SIDE)]
Side = Annotated[StrictInt, Field(ge=1, le=MAX_FRAME_SIDE)]
Opset = Annotated[StrictInt, Field(ge=MIN_OPSET)]
Share = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False, strict=True)]
Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _name_the_known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict | cls):
            raise ValueError(f"must be an object, with keys from {', '.join(cls.model_fields)}")
        for key in data if isinstance(data, dict) else ():
            if key not in cls.__pydantic_fields__:
                known = ", ".join(nearest(key, cls.model_fields)[:1] or cls.model_fields)
                raise ValueError(f"there is no key {json.dumps(key[:100])}; use {known}")
        return data


class Verify(Spec):
    """How a build is checked. A tolerance that is left out keeps its default."""

    rtol: Tolerance | None = None
    atol: Tolerance | None = None
    required: StrictBool = Field(False, description="Fail the job if the build cannot be run on the worker.")


class DimRange(Spec):
    """The sizes that a dynamic dimension may have: the multiples of `step` from `min` to `max`."""

    min: DimSize = 1
    max: DimSize
    step: Annotated[DimSize, Field(ge=1)] = 1
    typical: DimSize | None = Field(None, description="The size to choose schedules for. By default it is halfway.")

    @model_validator(mode="after")
    def _holds_a_size(self) -> "DimRange":
        if self.min > self.max // self.step * self.step:
            raise ValueError(f"no multiple of {self.step} lies from {self.min} to {self.max}; raise max")
        if self.typical is not None and not self.min <= self.typical <= self.max:
            raise ValueError(f"typical is {self.typical}; it must be from {self.min} to {self.max}")
        return self

    def normalized(self) -> "DimRange":
        """With every size a multiple of the step."""
        first, last = -(-self.min // self.step), self.max // self.step
        usual = (first + last + 1) // 2 if self.typical is None else max(self.typical // self.step, first)
        return DimRange(min=first * self.step, max=last * self.step, step=self.step, typical=usual * self.step)


def _range_or_size(name: str, value: Any) -> DimRange | int:
    subject = json.dumps(str(name)[:MAX_DIM_NAME])
    if type(value) is int and 0 <= value <= MAX_DIM_SIZE:
        return value
    if not isinstance(value, DimRange) and not (isinstance(value, dict) and "max" in value):
        raise ValueError(f'{subject} needs a max, or one size; send "dims": {{{subject}: {{"max": 512}}}}, for example')
    try:
        return DimRange.model_validate(value)
    except ValidationError as failure:
        error = failure.errors()[0]
        key = "".join(f" has a bad {each}:" for each in error["loc"]) or ":"
        raise ValueError(f"{subject}{key} {error['msg'].removeprefix('Value error, ')}") from None


# They mean something only to a native build.
NATIVE_KEYS = ("dump", "profile", "tune")


def has_mappings(data: bytes) -> bool:
    """Other Python files, such as the script that trained the model, may lie beside it."""
    # Without its NULs, so that a file in UTF-16 is refused and not overlooked.
    return bool(re.search(rb"(?m)^\W*@\s*(\w+\.)?maps\b", data.replace(b"\0", b"").replace(b"\r", b"\n")))


def imports_tvm(text: str) -> bool:
    """Such a source can only be TVM code, so a file needs no key for its language."""
    return bool(IMPORTS_TVM.search(text.replace("\r", "\n")))


def is_library(to: str | None) -> bool:
    """Whether a request's or a manifest's `to` means a native build. A TVM module is one, with another entry point."""
    return to in (None, "native", "tvm")


def output_kind(to: str) -> str:
    """What a model must be fit for, as reports and mappings name it."""
    return "native" if is_library(to) else to


class BuildOptions(Spec):
    """The keys that both routes take."""

    to: str = "native"
    target: str = "host"
    kernels: Literal["tuned", "reference"] = "tuned"
    fallback: StrictBool = Field(True, description="Let the CPU take the nodes that the target's device declines.")
    name: str | None = Field(None, description="A C identifier: the prefix of the library's symbols.")
    verify: Verify | StrictBool = True
    weights: Literal["auto", "embedded", "file"] = Field(
        "auto", description="Whether the weights are inside the library, or in a file beside it. `auto` is by size."
    )
    dump: StrictBool = Field(False, description="Add the folder `ir/`, with the program's text after each pass.")
    profile: StrictBool = Field(False, description="Time each kernel on the worker, into the manifest's `profile`.")
    tune: Annotated[float, Field(ge=0, le=MAX_TUNE_SECONDS, strict=True)] = Field(
        0.0, description="Seconds to spend timing other schedules on the worker."
    )
    dims: dict[str, DimRange | DimSize] | None = Field(
        None, description="The range of each dimension that a shape names. A whole number fixes it."
    )
    max_dynamic_size: Annotated[StrictInt, Field(ge=1, le=MAX_PASSES_OF_A_LOOP)] | None = Field(
        None,
        description="Bounds each size or trip count that the data decides and nothing else bounds. "
        f"{DEFAULT_DYNAMIC_SIZE} by default.",
    )

    @field_validator("dims", mode="before")
    @classmethod
    def _one_complaint_of_a_dim(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if len(value) > MAX_DIMS:
            raise ValueError(f"there are {len(value)} dimensions, and the limit is {MAX_DIMS}")
        return {name: _range_or_size(name, each) for name, each in value.items()}

    @field_validator("verify", mode="before")
    @classmethod
    def _one_complaint(cls, value: Any) -> Any:
        """Left to the union, a fault in the object would also be reported as "not a bool"."""
        return value if isinstance(value, bool) else Verify.model_validate(value)


class OpInput(Spec):
    shape: Shape | None = Field(None, description="A string names a dimension. May be left out when `value` is given.")
    dtype: str = "float32"
    value: Any = Field(None, description="Nested lists. Makes this a constant, and not an input of the artifact.")


class OpSpec(BuildOptions):
    # Left out of the canonical request where it is the default, so that workers of any version can read that.
    to: Literal["native", "tvm"] = Field(
        "native", description="`tvm` adds a function for `tvm_ffi`.", exclude_if=lambda to: to == "native"
    )
    op: str = Field("", description="The name of a registered or saved op.")
    source: str | None = Field(None, description="In place of `op`: a function in a subset of Python.")
    language: Literal["tvm"] | None = Field(None, description="`tvm`: the source is real Python, which may import TVM.")
    entry: str | None = Field(
        None, max_length=200, description="What to build of TVM code. By default, its last definition."
    )
    inputs: list[OpInput | None] = Field(
        [], max_length=MAX_INPUTS, description="null leaves out an input of an ONNX op. TVM code may have its own."
    )
    attrs: dict[str, Any] = {}
    opset: Opset | None = Field(None, description="For `onnx.*` ops.")
    outputs: Annotated[StrictInt, Field(ge=1, le=MAX_INPUTS)] | None = Field(
        None, description="How many outputs to build, for `onnx.*` ops that have optional ones."
    )

    @model_validator(mode="after")
    def _op_or_source(self) -> "OpSpec":
        if not self.op and self.source is None:
            raise ValueError('give "op", the name of an op, or "source", a function')
        if self.source is None and (self.language or self.entry):
            raise ValueError('"language" and "entry" describe a "source"; give one, or leave them out')
        if self.entry and not self.language:
            raise ValueError('only TVM code has an "entry"; add "language": "tvm", or leave it out')
        return self


class ColorMatrix(Spec):
    """A pixel becomes `rows @ (pixel - input_offsets) + output_offsets`, rounded and held within 0 to 255."""

    rows: Annotated[list[Annotated[PerChannel, Field(max_length=4)]], Field(min_length=1, max_length=4)]
    input_offsets: PerChannel | None = None
    output_offsets: PerChannel | None = None

    @model_validator(mode="after")
    def _is_a_matrix(self) -> "ColorMatrix":
        columns = {len(each) for each in (*self.rows, self.input_offsets or self.rows[0])}
        if len(columns) > 1 or len(self.output_offsets or self.rows) != len(self.rows):
            raise ValueError(
                "give rows of one length, an input offset for each column, and an output offset for each row"
            )
        return self


class Crop(Spec):
    top: Margin = 0
    left: Margin = 0
    height: Side
    width: Side


class Padding(Spec):
    top: Margin = 0
    bottom: Margin = 0
    left: Margin = 0
    right: Margin = 0
    value: PerChannel = Field([0.0], description="A pixel in the model's channels, before `mean` and `std`.")

    @field_validator("value", mode="before")
    @classmethod
    def _one_for_all_channels(cls, value: Any) -> Any:
        return _as_list(value)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, int | float) else value


class Preprocess(Spec):
    """The artifact takes a frame of this dtype and layout, or pixel format. It crops that, converts its colours,
    resizes it, reverses its channels, pads it, and then applies `(x - mean) / std`."""

    dtype: str | None = None
    layout: Literal["NCHW", "NHWC"] | None = None
    pixel_format: Literal["NV12", "NV21"] | None = Field(None, description="The input is then uint8 [N, H * 3 / 2, W].")
    size: tuple[Side, Side] | None = Field(
        None, description="The frame's height and width, where that is not the model's."
    )
    crop: Crop | None = None
    color_matrix: ColorMatrix | Literal["bt601", "bt601_full", "bt709", "bt709_full"] | None = Field(
        None, description="A name converts YUV to RGB. With a pixel format, the default is `bt601`."
    )
    resize: Literal["linear", "nearest"] | None = Field(None, description="To the model's size, less the padding.")
    reverse_channels: StrictBool = False
    padding: Padding | None = None
    mean: PerChannel | None = None
    std: PerChannel | None = None

    @property
    def is_of_frames(self) -> bool:
        return any(getattr(self, key) for key in FRAME_KEYS)

    @field_validator("pixel_format", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value

    @field_validator("color_matrix", mode="before")
    @classmethod
    def _one_complaint(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() not in COLOR_STANDARDS:
            raise ValueError(f"must be a matrix, or one of {', '.join(COLOR_STANDARDS)}")
        return value.lower() if isinstance(value, str) else value and ColorMatrix.model_validate(value)

    @model_validator(mode="after")
    def _is_one_frame(self) -> "Preprocess":
        if self.pixel_format and (self.layout or self.dtype not in (None, "uint8")):
            raise ValueError(f'an {self.pixel_format} frame is planes of uint8; leave out "layout" and "dtype"')
        if (self.crop or self.resize) and not self.size:
            raise ValueError('to crop or resize a frame, give its "size" as [height, width]')
        return self

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _one_for_all_channels(cls, value: Any) -> Any:
        return _as_list(value)

    @field_validator("std")
    @classmethod
    def _can_divide(cls, value: list[float] | None) -> list[float] | None:
        if 0 in (value or ()):
            raise ValueError("must not be 0, since the input is divided by it")
        return value


class ModelInput(Spec):
    name: str
    shape: OpenShape | None = Field(
        None, description="In the model's own layout. A string names a dimension, and null or -1 leaves one open."
    )
    dtype: str | None = None
    preprocess: Preprocess | None = None
    value: Any = Field(None, description="Nested lists. Makes this a constant, and not an input of the artifact.")

    @field_validator("shape")
    @classmethod
    def _one_spelling_of_open(cls, value: list[int | str | None] | None) -> list[int | str | None] | None:
        return value and [None if size == -1 else size for size in value]


class AccuracyGoal(Spec):
    """On the data set, against the source model. The most harmful layers stay in float until it holds."""

    min_cosine: Share | None = Field(None, description="For every output.")
    max_top1_drop: Share | None = Field(None, description="For the first output. 0.01 is one point of accuracy.")

    @model_validator(mode="after")
    def _has_a_goal(self) -> "AccuracyGoal":
        if self.min_cosine is None and self.max_top1_drop is None:
            raise ValueError("give min_cosine, max_top1_drop or both")
        return self


class StateNames(Spec):
    """An input that takes what an output gave in the run before. `*` stands for the same text in both names."""

    input: str
    output: str

    @model_validator(mode="after")
    def _stars_match(self) -> "StateNames":
        if self.input.count("*") != self.output.count("*") or self.input.count("*") > MAX_STARS:
            raise ValueError(f"input and output must have the same number of stars, and at most {MAX_STARS}")
        return self


class ConvertOptions(BuildOptions):
    format: str | None = Field(None, description="One of `/formats`. By default it is told from the files.")
    to: Literal["native", "tvm", "onnx", "openvino", "check"] = "native"
    inputs: list[ModelInput] = []
    outputs: list[str] = []
    output_dtype: str | dict[str, str] | None = Field(None, description="One dtype, or a map from outputs' names.")
    opset: Opset | None = Field(None, description="Of an exported ONNX model.")
    precision: str | None = Field(None, description="`bfloat16`, `int8` or `int4` lowers a float model's.")
    accuracy: AccuracyGoal | None = None
    state: Annotated[list[StateNames], Field(max_length=MAX_INPUTS)] | Literal["variables"] | None = Field(
        None, description="Pairs of ports to keep inside the context. `variables` keeps those of TFLite's fused LSTMs."
    )

    @field_validator("state", mode="before")
    @classmethod
    def _one_complaint_of_state(cls, value: Any) -> Any:
        if isinstance(value, list):
            return [StateNames.model_validate(each) for each in value] or None
        if value not in (None, "variables"):
            raise ValueError('must be a list of {"input": ..., "output": ...}, or "variables"')
        return value


class Limits(Spec):
    """Sizes past which a request is refused."""

    max_tensor_bytes: int = 2**30
    max_unpacked_bytes: int = 2**33
    max_files: int = 10_000
    max_nodes: int = 200_000
    max_image_pixels: int = 2**26
    max_frames: int = 10_000
    max_build_memory_bytes: int = 2**34
    build_timeout_seconds: float = 1800
