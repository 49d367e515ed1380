"""The schedule and build calls. They compile nothing: a build call only says which tensors are the ports."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from tvm import te

from workers.tvm_code.huawei.dsl.precision import cast_back

_calls: list[list[te.Tensor]] = []


class Schedule:
    """Refuses to be scheduled by hand. Ignoring the calls would be wrong: `emit_insn` can change what is computed."""

    def __getitem__(self, stage: Any) -> NoReturn:
        raise NotImplementedError(_by_hand("schedule[...]"))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_by_hand(f"schedule.{name}"))


def _by_hand(call: str) -> str:
    return f"{call} schedules for Ascend's hardware; remove the scheduling calls, and opforge schedules the compute"


@contextmanager
def recording() -> Iterator[list[list[te.Tensor]]]:
    """The tensors of each build call that is made inside."""
    _calls.clear()
    yield _calls


def create_schedule(ops: Any) -> Schedule:
    return Schedule()


def auto_schedule(outs: Any, option: Any = None) -> Schedule:
    return Schedule()


def lower(sch: Schedule, args: Sequence[te.Tensor], name: str = "main", *_: Any, **__: Any) -> str:
    """The unscheduled loops as TVMScript, which is for printing."""
    return te.create_prim_func(_ports(args)).with_attr("global_symbol", name).script()


def build(sch: Schedule, args: Sequence[te.Tensor], *_: Any, **__: Any) -> None:
    _calls.append(_ports(args))


def cce_build_code(sch: Schedule, config_map: Mapping[str, Any]) -> None:
    if config_map.get("tensor_list") is None:
        raise ValueError('the config of cce_build_code has no "tensor_list"; list the inputs and outputs there')
    # Huawei's auto_schedule makes these casts, and its cce_build_code puts them in the list.
    tensors = [cast_back(each) for each in _ports(config_map["tensor_list"])]
    if config_map.get("print_ir"):
        print(lower(sch, tensors))
    if config_map.get("need_build", True):
        build(sch, tensors)


def _ports(tensors: Sequence[te.Tensor]) -> list[te.Tensor]:
    for position, each in enumerate(tensors):
        if not isinstance(each, te.Tensor):
            raise TypeError(f"item {position} of the build call's list is a {type(each).__name__}; it must be a tensor")
    return list(tensors)
