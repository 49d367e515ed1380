"""`manifest.json`, at the root of every bundle."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from opforge.specs import MAX_DIM_SIZE

OUTLINE_FILE = "graph.json"


class DynamicDim(BaseModel):
    """Its sizes are the multiples of `step` from `min` to `max`."""

    name: str
    min: int = Field(ge=0, le=MAX_DIM_SIZE)
    max: int = Field(ge=0, le=MAX_DIM_SIZE)
    step: int = Field(ge=1, le=MAX_DIM_SIZE)


class Port(BaseModel):
    name: str
    # In an exported model, null is a dynamic dimension, and an unknown rank has no shape.
    shape: list[int | None] | None = None
    # The name of each axis that is a dynamic dimension. A library's `shape` is then its largest.
    axes: list[str | None] | None = None
    dtype: str
    # True where an output has a size that changes and that `axes` does not name. `shape` is then the largest.
    bounded: bool | None = None
    scale: float | None = None
    zero_point: int | None = None


class State(Port):
    """A tensor that lasts from run to run. It is the model's input `name`, which takes what its `output` gave."""

    output: str
    # The axis that grows from 0. Its size in `shape` is the most that it holds.
    grows: int | None = None
    # True where a run only adds its new rows.
    in_place: bool | None = None


class RefusedNode(BaseModel):
    """A node of the source model, with the model's `outputs` that need it. A report adds the kinds that it `blocks`."""

    name: str
    type: str
    code: str
    reason: str
    blocks: list[str] | None = None
    outputs: list[str] | None = None


class Report(BaseModel):
    """What `to: check` finds between the requested inputs and outputs."""

    format: str
    # By kind of output.
    converts: dict[str, bool]
    nodes: list[RefusedNode]
    # Faults that are no one node's, such as a dynamic shape, by kind of output.
    problems: dict[str, str]
    node_types: dict[str, int]
    # A `@maps` function to fill in, for each type that nothing maps.
    stub: str | None = None


class OutlineNode(BaseModel):
    name: str
    type: str
    inputs: list[str]
    outputs: list[str]
    # The names of the nodes in its branches and bodies.
    inner: list[str] | None = None


class OutlineTensor(BaseModel):
    dtype: str | None = None
    shape: list[int | str | None] | None = None


class Outline(BaseModel):
    """`graph.json`: the whole source model without its weights. It is apart from the manifest, which stays small."""

    inputs: list[str]
    outputs: list[str]
    nodes: list[OutlineNode]
    tensors: dict[str, OutlineTensor]
    # The tensors that other names mean, and those that they mean as outputs where that differs.
    aliases: dict[str, str]
    output_aliases: dict[str, str]


class Verification(BaseModel):
    status: Literal["passed", "not_run"]
    reason: str | None = None
    oracle: str | None = None
    covers: Literal["source", "compilation"] | None = None
    samples: list[str] | None = None
    emulator: str | None = None
    # The worst error seen, as a share of the tolerance.
    tolerance_used: float | None = None


class OutputAccuracy(BaseModel):
    """Over all the samples. `top1_agreement` is the share of rows whose largest value is in the source's place."""

    name: str
    cosine: float
    max_error: float
    top1_agreement: float


class LayerAccuracy(BaseModel):
    """`error` is that of its result, relative to the float model's. `reason` says why it stays in float."""

    name: str
    type: str
    precision: str
    error: float | None = None
    reason: str | None = None


class Accuracy(BaseModel):
    """Against the source model."""

    samples: int
    # The file that had the samples, or "random inputs".
    data: str
    # What was run on them: the "artifact", or the "graph" that it was built from and verified against.
    subject: str
    outputs: list[OutputAccuracy]
    # Where the data set has labels.
    top1: float | None = None
    source_top1: float | None = None
    # Of a build with `precision`.
    float_nodes: list[str] = []
    calibration: str | None = None
    layers: list[LayerAccuracy] | None = None


class Candidate(BaseModel):
    """A kernel that did not win: it has a lower `score`, or it `declined` for this reason."""

    kernel: str
    score: int | None = None
    declined: str | None = None


class KernelChoice(BaseModel):
    node: str
    op: str
    kernel: str
    score: int
    others: list[Candidate]
    # Where a target has a device beside its CPU: the one that runs the node, and why.
    device: str | None = None
    reason: str | None = None
    # The schedule that tuning preferred to the kernel's own.
    variant: str | None = None

    def switch_to(self, kernel: str, variant: str) -> None:
        self.variant = variant or None
        for other in self.others:
            if other.kernel == kernel and other.score is not None:
                self.kernel, self.score, other.kernel, other.score = kernel, other.score, self.kernel, self.score
                return


class KernelTime(BaseModel):
    kernel: str
    nodes: list[str]
    microseconds: float
    share: float
    gflops: float


class Profile(BaseModel):
    """The kernels are in running order."""

    cpu: str
    threads: int
    runs: int
    microseconds: float
    kernels: list[KernelTime]
    # Of TVM code that has a schedule of its own: the same computation, built without that.
    with_our_schedules: "Profile | None" = None


class Winner(BaseModel):
    """The fastest schedule for one kind of layer. It is `final` once every candidate has been timed."""

    op: str
    shapes: str
    kernel: str
    variant: str
    final: bool


class Tuning(BaseModel):
    """Layers of one op and shape count once: as `measured` now, or as `reused` from an earlier build."""

    seconds: float
    rounds: int
    measured: int
    reused: int


class FusedStep(BaseModel):
    symbol: str
    nodes: list[str]


class Manifest(BaseModel):
    format_version: int = 1
    name: str
    to: str = "native"
    # In the order of `set_dims`.
    dims: list[DynamicDim] | None = None
    inputs: list[Port]
    outputs: list[Port]
    state: list[State] | None = None
    verification: Verification
    accuracy: Accuracy | None = None
    # Of a native bundle.
    abi_version: int | None = None
    library: str | None = None
    static_library: str | None = None
    import_library: str | None = None
    header: str | None = None
    # The file that has the weights and its size, unless they are inside the library or the ONNX model.
    weights: str | None = None
    weights_bytes: int | None = None
    target: str | None = None
    # Of a library for a mixed fleet: the targets that it has code for, in the order that `create` tries them.
    variants: list[str] | None = None
    # True where float32 arithmetic may take a denormal for zero.
    flushes_denormals: bool | None = None
    # The arithmetic of one run, roughly, at the typical sizes.
    flops: int | None = None
    arena_bytes: int | None = None
    state_bytes: int | None = None
    scratch_bytes_per_thread: int | None = None
    kernels: list[KernelChoice] | None = None
    steps: list[FusedStep] | None = None
    profile: Profile | None = None
    tuning: Tuning | None = None
    # Of an exported model.
    model: str | None = None
    opset: int | None = None
    report: Report | None = None
    request: dict[str, Any]
    toolchain: dict[str, str]
