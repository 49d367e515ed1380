"""The named shapes and the `dims` of a request, as torch.export takes them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from opforge.errors import invalid
from opforge.pytorch.calls import Tensors
from opforge.specs import ConvertOptions, DimRange

# PyTorch traces as if no dynamic size were below this, and adds no guard where the code treats 0 or 1 apart.
LEAST_TRACED = 2


@dataclass(frozen=True)
class Dimension:
    """One with no `max` may stay open in an export."""

    name: str
    example: int
    min: int = 1
    max: int | None = None
    step: int = 1

    def as_dim(self, number: int) -> Any:
        # SymPy parses the name, and has its own meanings for such as N and S.
        name = f"{re.sub('[^A-Za-z0-9_]|^(?=[0-9])', '_', self.name)}_dim{number}"
        steps = torch.export.Dim(name, min=self.min // self.step, max=self.max and self.max // self.step)
        return steps if self.step == 1 else self.step * steps

    @property
    def traced(self) -> int:
        return max(self.example, LEAST_TRACED * self.step)

    @property
    def untraced(self) -> range:
        return range(self.min, LEAST_TRACED * self.step, self.step)


class Dimensions:
    def __init__(self, examples: Tensors, options: ConvertOptions) -> None:
        self._examples, self._ranges = examples, options.dims or {}
        self._by_name: dict[str, Dimension] = {}
        self._axes: dict[str, dict[int, str]] = {name: {} for name in examples}
        for entry in (entry for entry in options.inputs if entry.shape is not None):
            self._add(entry.name, entry.shape or [])
        named = {size for entry in options.inputs for size in entry.shape or ()}
        for name in (name for name in self._ranges if name not in named):
            problem = f'no input has the dimension "{name[:100]}"; put the name in an input\'s "shape"'
            raise invalid("unknown_dimension", "options.dims", problem)

    def _add(self, port: str, shape: list[int | str | None]) -> None:
        sizes = list(self._examples[port].shape)

        def require(holds: bool, asked: str) -> None:
            if not holds:
                problem = f'"{port}" has the shape {sizes}, and the request {asked}; make them agree'
                raise invalid("bad_shape", "example_inputs", problem)

        require(len(shape) == len(sizes), f"gives it {shape}")
        for axis, (asked, size) in enumerate(zip(shape, sizes, strict=True)):
            name = f"{port}[{axis}]" if asked is None else asked
            given = name if isinstance(name, int) else self._ranges.get(name)
            if isinstance(given, int):
                require(given == size, f"fixes its axis {axis} at {given}")
                continue
            found = Dimension(str(name), size)
            if isinstance(given, DimRange):
                found = Dimension(str(name), size, **given.normalized().model_dump(exclude={"typical"}))
                steps = f" in steps of {found.step}" * (found.step > 1)
                fits = size in range(found.min, given.max + 1, found.step)
                require(fits, f'gives "{name}" the sizes from {found.min} to {found.max}{steps}')
            if found.min != found.max:
                first = self._by_name.setdefault(found.name, found)
                require(first.example == size, f'names its axis {axis} "{name}", which is {first.example} elsewhere')
                self._axes[port][axis] = found.name

    def dynamic_shapes(self) -> tuple[dict[int, Any], ...]:
        dims = {name: each.as_dim(number) for number, (name, each) in enumerate(self._by_name.items())}
        return tuple({axis: dims[name] for axis, name in axes.items()} for axes in self._axes.values())

    def of_axis(self, position: int, axis: int) -> Dimension | int:
        port, example = list(self._examples.items())[position]
        return self._by_name[self._axes[port][axis]] if axis in self._axes[port] else int(example.shape[axis])

    def traced_sizes(self) -> dict[str, int]:
        return {name: each.traced for name, each in self._by_name.items()}

    def untraced_sizes(self) -> Iterator[dict[str, int]]:
        """Those that the trace says nothing of: each dimension's alone, and then those of all together."""
        small = {name: each.untraced for name, each in self._by_name.items() if each.untraced}
        yield from ({name: size} for name, sizes in small.items() for size in sizes)
        if len(small) > 1:
            yield {name: sizes[-1] for name, sizes in small.items()}

    def inputs_at(self, sizes: Mapping[str, int]) -> dict[str, torch.Tensor]:
        """Copies of the examples, cut or repeated to these sizes."""
        inputs = {}
        for port, tensor in self._examples.items():
            for axis, size in ((axis, sizes[name]) for axis, name in self._axes[port].items() if name in sizes):
                if not tensor.shape[axis]:
                    raise invalid("bad_shape", "example_inputs", f'"{port}" is empty; give one with values')
                tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
            inputs[port] = tensor.clone(memory_format=torch.contiguous_format)
        return inputs
