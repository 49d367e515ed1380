"""Call an operator file's function, and find the tensors that it builds."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import te

from workers.tvm_code.huawei import builds
from workers.tvm_code.huawei.old_expressions import old_expressions
from workers.tvm_code.huawei.util import shape_to_list


def run_operator(
    function: Callable[..., Any], attrs: Mapping[str, Any], inputs: Sequence[te.Tensor]
) -> list[te.Tensor]:
    """The tensors that `function` passes to its build call, in that order."""
    parameters = inspect.signature(function).parameters
    arguments = _from_inputs(list(parameters), inputs) | {name: _with_tuples(value) for name, value in attrs.items()}
    if "need_build" in parameters:
        arguments["need_build"] = True
    _check_names(function.__name__, parameters, arguments)
    with old_expressions(), builds.recording() as calls:
        function(**arguments)
    if len(calls) != 1:
        made = f"{len(calls)} build calls" if calls else "no build call"
        raise ValueError(f"{function.__name__} made {made}; it must call tvm.build or te.lang.cce.cce_build_code once")
    return calls[0]


def _with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value


def _from_inputs(names: Sequence[str], inputs: Sequence[te.Tensor]) -> dict[str, Any]:
    """The nth parameter named for an input's shape gets the nth input's, and `shapes` gets them all."""
    if not inputs:
        return {}
    shapes = tuple(tuple(shape_to_list(each.shape)) for each in inputs)
    shape_names = [name for name in names if "shape" in name and name != "shapes" and "out" not in name]
    known = {**dict(zip(shape_names, shapes, strict=False)), "shapes": shapes, "dtype": str(inputs[0].dtype.dtype)}
    return {name: value for name, value in known.items() if name in names}


def _check_names(function: str, parameters: Mapping[str, inspect.Parameter], arguments: Mapping[str, Any]) -> None:
    named = {
        name: each for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if not takes_any and (unknown := [name for name in arguments if name not in named]):
        raise TypeError(f"{function} has no parameter {unknown[0]}; attrs may give {', '.join(named)}")
    if missing := [name for name, each in named.items() if each.default is each.empty and name not in arguments]:
        raise TypeError(f"{function} needs {', '.join(missing)}; give each in attrs")
