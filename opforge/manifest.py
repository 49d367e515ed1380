"""`manifest.json`, at the root of every bundle."""

from typing import Any, Literal

from pydantic import BaseModel


class Port(BaseModel):
    name: str
    shape: list[int]
    dtype: str


class Verification(BaseModel):
    status: Literal["passed", "not_run"]
    reason: str | None = None
    oracle: str | None = None
    covers: Literal["source", "compilation"] | None = None
    samples: list[str] | None = None
    # The worst error seen, as a share of the tolerance.
    tolerance_used: float | None = None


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


class FusedStep(BaseModel):
    symbol: str
    nodes: list[str]


class Manifest(BaseModel):
    format_version: int = 1
    abi_version: int = 1
    name: str
    library: str
    static_library: str
    header: str
    target: str
    arena_bytes: int
    scratch_bytes_per_thread: int
    inputs: list[Port]
    outputs: list[Port]
    verification: Verification
    kernels: list[KernelChoice]
    steps: list[FusedStep]
    request: dict[str, Any]
    toolchain: dict[str, str]
