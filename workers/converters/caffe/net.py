"""What a prototxt says of the net as a whole: its inputs, and the layers that run at inference."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, ValidationError

from workers.converters.caffe.parameters import BlobShape, Fields, Repeated, first_fault, numbered
from workers.converters.caffe.prototxt import Message
from workers.graph.refusals import bad_file
from workers.graph.types import Dims

Phase = Annotated[Literal["TRAIN", "TEST"], numbered("TRAIN", "TEST")]


class State(Fields):
    """Caffe overrides the phase and the level when it loads a net for inference, and keeps the stages."""

    phase: Phase = "TEST"
    level: int = 0
    stage: Repeated[str] = ()


class Rule(Fields):
    phase: Phase = "TEST"
    min_level: int = 0
    max_level: int = 0
    stage: Repeated[str] = ()
    not_stage: Repeated[str] = ()

    def is_met(self, stages: set[str]) -> bool:
        has_stages = stages.issuperset(self.stage) and stages.isdisjoint(self.not_stage)
        return self.phase == "TEST" and self.min_level <= 0 <= self.max_level and has_stages


class Param(Fields):
    """Blobs with one name are shared. The other fields steer training."""

    model_config = ConfigDict(extra="ignore")

    name: str = ""


class InputParam(Fields):
    shape: Repeated[BlobShape] = ()


class Layer(Fields):
    """The fields that are not named here are for its mapping to honour or refuse."""

    model_config = ConfigDict(extra="allow")

    name: str = ""
    type: str
    bottom: Repeated[str] = ()
    top: Repeated[str] = ()
    include: Repeated[Rule] = ()
    exclude: Repeated[Rule] = ()
    # Old files give only the name.
    param: Repeated[Param | str] = ()
    input_param: InputParam = InputParam()

    def runs(self, stages: set[str]) -> bool:
        is_included = not self.include or any(rule.is_met(stages) for rule in self.include)
        return is_included and not any(rule.is_met(stages) for rule in self.exclude)

    def shared_names(self) -> list[str]:
        return [each if isinstance(each, str) else each.name for each in self.param]


class Net(Fields):
    name: str = ""
    input: Repeated[str] = ()
    input_shape: Repeated[BlobShape] = ()
    input_dim: Repeated[int] = ()
    state: State = State()
    layer: Repeated[Layer] = ()
    # The form before 2015, whose types are enums.
    layers: Repeated[Layer] = ()
    force_backward: bool = False
    debug_info: bool = False

    def running_layers(self) -> list[Layer]:
        stages = set(self.state.stage)
        return [layer for layer in (*self.layers, *self.layer) if layer.runs(stages)]


def is_solver(message: Message) -> bool:
    return not message.keys().isdisjoint({"net", "train_net", "net_param", "train_net_param", "base_lr", "max_iter"})


def parse_net(message: Message, file: str) -> Net:
    if is_solver(message):
        raise bad_file(file, "is a solver, which only sets up training; send the net's deploy prototxt")
    try:
        net = Net.model_validate(message)
    except ValidationError as error:
        raise bad_file(file, _problem(error)) from None
    if bool(net.layer) == bool(net.layers):
        problem = 'mixes "layer" and "layers"; use one form' if net.layer else "has no layers; send the deploy prototxt"
        raise bad_file(file, problem)
    return net


def _problem(error: ValidationError) -> str:
    fault = error.errors()[0]
    location: tuple[Any, ...] = fault["loc"]
    if location[0] == "layers" and fault["type"] == "missing" and "layer" in fault["input"]:
        return "has the layers of 2013, with a layer {} in each; run Caffe's upgrade_net_proto tools on both files"
    is_in_layer = location[0] in ("layer", "layers")
    where = f"has a fault in layer number {location[1] + 1}" if is_in_layer else "is no Caffe net as it stands"
    return f"{where}: {first_fault(error)}; correct that, and send it again"


def input_shapes(net: Net, file: str) -> dict[str, Dims | None]:
    old_shapes = [net.input_dim[start : start + 4] for start in range(0, len(net.input_dim), 4)]
    if len(net.input_dim) not in (0, 4 * len(net.input)):
        raise bad_file(file, 'does not have four "input_dim" for each "input"; give them, or use "input_shape"')
    shapes = _shapes_of(net.input, [shape.dim for shape in net.input_shape] + old_shapes, file)
    for layer in net.running_layers():
        if layer.type == "Input":
            shapes |= _shapes_of(layer.top, [shape.dim for shape in layer.input_param.shape], file)
    return shapes


def _shapes_of(names: Sequence[str], shapes: list[Sequence[int]], file: str) -> dict[str, Dims | None]:
    """One shape may serve every input, and there may be none. Some tools write 0 or -1 for a dynamic dimension."""
    known: list[Dims | None] = [tuple(size if size > 0 else None for size in shape) for shape in shapes]
    if len(known) <= 1:
        known = (known or [None]) * len(names)
    if len(known) != len(names):
        raise bad_file(file, f"has {len(known)} shapes for the inputs {list(names)[:5]}; give one for each")
    return dict(zip(names, known, strict=True))
