"""A module and its example inputs, as a function from named tensors to named tensors."""

import dataclasses
import inspect
import keyword
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from opforge.errors import InputError, invalid, nearest

Tensors = Mapping[str, torch.Tensor]
# As inputs, these are built into the graph.
CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
MAX_CAUSE_LENGTH = 1500


def cause_of(error: Exception) -> str:
    # PyTorch adds advice for those who call it themselves.
    text = str(error).partition("The error above occurred when calling")[0]
    return f"{type(error).__name__}: {text.strip()[:MAX_CAUSE_LENGTH]}"


class Call:
    """`examples` are its tensor inputs. It gives the `outputs` that are named, or all if none are."""

    def __init__(self, module: torch.nn.Module, example_inputs: Any, outputs: Sequence[str]) -> None:
        self.module, self._outputs = module, outputs
        self._bound = _bound(module, example_inputs)
        paths, self._structure = pytree.tree_flatten_with_path(dict(self._bound.arguments))
        spread = [name for name, each in self._bound.signature.parameters.items() if each.kind is each.VAR_KEYWORD]
        keys = ([_key(part) for part in path] for path, _ in paths)
        names = _port_names(each[each[0] in spread :] for each in keys)
        self._leaves = {name: _checked_input(name, leaf) for name, (_, leaf) in zip(names, paths, strict=True)}
        self.examples = {name: leaf for name, leaf in self._leaves.items() if isinstance(leaf, torch.Tensor)}
        if not self.examples:
            raise invalid("bad_request", "example_inputs", "there is no tensor among them; give one for each input")
        for name, tensor in (*module.named_parameters(), *module.named_buffers(), *self.examples.items()):
            if tensor.device.type != "cpu":
                problem = f'"{name}" is on the device {tensor.device}; move the module and its inputs with .cpu()'
                raise InputError("bad_request", problem)

    def __call__(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        arguments = pytree.tree_unflatten((self._leaves | dict(inputs)).values(), self._structure)
        bound = inspect.BoundArguments(self._bound.signature, arguments)
        leaves = list(_output_leaves(self.module(*bound.args, **bound.kwargs), []))
        # An output with no name of its own is `output`, or `output_0` and so on.
        keys = (path if path and isinstance(path[0], str) else ["output", *path] for path, _ in leaves)
        results = dict(zip(_port_names(keys, self._leaves), (leaf for _, leaf in leaves), strict=True))
        require_known(self._outputs, results, "outputs")
        chosen = {name: results[name] for name in self._outputs or results}
        for name in (name for name, leaf in chosen.items() if not isinstance(leaf, torch.Tensor)):
            tensors = [other for other, leaf in results.items() if isinstance(leaf, torch.Tensor)]
            advice = f'name the "outputs" that you want, of {", ".join(tensors)}' if tensors else "return tensors"
            raise InputError("export_failed", f'the output "{name}" is a {type(chosen[name]).__name__}; {advice}')
        if not chosen:
            raise InputError("export_failed", f"{type(self.module).__name__} gives no outputs; return tensors")
        return chosen


def require_known(names: Iterable[str], known: Iterable[str], side: str) -> None:
    ports = list(known)
    for name in (name for name in names if name not in ports):
        guesses = nearest(name, ports) or ports[:8]
        problem = f'the module has no {side[:-1]} "{name[:100]}"; use {", ".join(guesses)}'
        raise invalid("unknown_tensor", f"options.{side}", problem, nearest=guesses)


@contextmanager
def in_inference_mode(module: torch.nn.Module) -> Iterator[None]:
    modes = [(each, each.training) for each in module.modules()]
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        for each, is_training in modes:
            each.training = is_training


@contextmanager
def keeping_buffers(module: torch.nn.Module) -> Iterator[None]:
    """A run may change them, and the artifact's state starts from those that the user gave."""
    buffers = [(owner, *pair) for owner in module.modules() for pair in owner.named_buffers(recurse=False)]
    values = [buffer.clone() for *_, buffer in buffers]
    try:
        yield
    finally:
        for (owner, name, buffer), value in zip(buffers, values, strict=True):
            setattr(owner, name, buffer)
            # One that was expanded cannot be written.
            if 0 not in buffer.stride():
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    buffer.copy_(value)


def _bound(module: torch.nn.Module, examples: Any) -> inspect.BoundArguments:
    signature = inspect.signature(module.forward)
    positional = () if isinstance(examples, Mapping) else examples if isinstance(examples, tuple | list) else [examples]
    keywords = dict(examples) if isinstance(examples, Mapping) else {}
    try:
        # A model of transformers would give its KV cache too, as an object that is no tensor.
        if getattr(getattr(module, "config", None), "use_cache", False) and "use_cache" in signature.parameters:
            is_given = "use_cache" in signature.bind_partial(*positional, **keywords).arguments
            keywords |= {} if is_given else {"use_cache": False}
        return signature.bind(*positional, **keywords)
    except TypeError as error:
        advice = "give a tensor, a tuple of the arguments, or a dict of them by name"
        problem = f"they do not fit {type(module).__name__}.forward ({error}); {advice}"
        raise invalid("bad_request", "example_inputs", problem) from None


def _checked_input(name: str, leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(leaf.copy())
    if not isinstance(leaf, (torch.Tensor, *CONSTANTS)):
        problem = f'"{name}" is a {type(leaf).__name__}; give tensors and constants, in tuples, lists or dicts'
        raise invalid("bad_request", "example_inputs", problem)
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf


def _key(part: Any) -> Any:
    return next(getattr(part, field) for field in ("key", "idx", "name") if hasattr(part, field))


def _output_leaves(value: Any, path: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    """Not pytree's, which takes only the classes that were registered with it."""
    parts: Iterable[tuple[Any, Any]]
    if isinstance(value, Mapping):
        parts = value.items()
    elif dataclasses.is_dataclass(value):
        parts = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, tuple | list):
        parts = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        yield from [] if value is None else [(path, value)]
        return
    for key, part in parts:
        yield from _output_leaves(part, [*path, key])


def _port_names(paths: Iterable[Sequence[Any]], taken: Iterable[str] = ()) -> list[str]:
    """Distinct identifiers, since they become the names of the graph's nodes."""
    names, used = [], {*taken, *keyword.kwlist, "self"}
    for path in paths:
        name = re.sub(r"\W|^(?=\d)|^$", "_", "_".join(map(str, path)))
        while name in used:
            name += "_"
        used.add(name)
        names.append(name)
    return names
