"""What a worker and a pipeline's warm child tell each other. Nothing that the child says is trusted."""

from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter

from opforge.specs import MAX_INPUTS, MAX_RANK, ConvertOptions
from opforge.steps import Kind

MAX_MESSAGE_BYTES = 2**16

Sizes = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=MAX_RANK)]


class StepUse(BaseModel):
    name: str
    type: str
    kind: Kind
    inputs: list[str]
    writes: list[str]


class ModelRecipe(BaseModel):
    """A conversion that lacks only its target and shapes."""

    # The names of its uploads. A conversion gets them without their folders.
    files: list[str]
    options: ConvertOptions


class Description(BaseModel):
    steps: list[StepUse]
    # Of a record.
    keys: list[str]
    notices: list[str]
    # Those that a worker needs, to run it.
    plugins: list[str]
    models: dict[str, ModelRecipe]


class BundleRequest(BaseModel):
    """The worker answers with the path of the bundle's zip, or with null."""

    step: str
    shapes: list[Sizes] = Field(max_length=MAX_INPUTS)


# The worker's line names the folder of a request. The child's asks for a bundle, or is null once it is done.
MESSAGE: TypeAdapter[BundleRequest | None] = TypeAdapter(BundleRequest | None)
