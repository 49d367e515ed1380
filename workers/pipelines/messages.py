"""What a worker and a pipeline's warm child tell each other. Nothing that the child says is trusted."""

from pydantic import BaseModel, TypeAdapter

from opforge.specs import ConvertOptions
from opforge.steps import Kind

MAX_MESSAGE_BYTES = 2**16


class StepUse(BaseModel):
    name: str
    type: str
    kind: Kind
    inputs: list[str]
    writes: list[str]


class ModelRecipe(BaseModel):
    """A conversion that lacks only its target."""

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


# The worker's line names the folder of a request. The child's asks for a bundle, or is null once it is done.
MESSAGE: TypeAdapter[BundleRequest | None] = TypeAdapter(BundleRequest | None)
