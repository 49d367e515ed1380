"""A case is a folder with `model.pt2`, and `runs.npz`, which has the inputs and PyTorch's own outputs of each run."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only


class Function(torch.nn.Module):
    """The function is given the module first, for its layers and buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            (self.register_buffer if isinstance(member, torch.Tensor) else self.add_module)(name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@dataclass
class Case:
    module: torch.nn.Module
    inputs: tuple
    dynamic_shapes: Any = None
    # The inputs of later runs, which may have other sizes, and see the buffers as the earlier ones left them.
    later: list[tuple] = field(default_factory=list)

    def write(self, folders):
        """The second folder, if there is one, gets the program with decompositions."""
        shapes = self.dynamic_shapes and (self.dynamic_shapes,)
        # Tracing may change the module's Python attributes.
        module, arrays = copy.deepcopy(self.module.eval()), {}
        program = torch.export.export(self.module, _cloned(self.inputs), dynamic_shapes=shapes)
        for run, inputs in enumerate([self.inputs, *self.later]):
            with torch.no_grad():
                outputs = module(*_cloned(inputs))
            for side, values in (("input", inputs), ("output", outputs)):
                present = filter(torch.is_tensor, tree_leaves(values))
                arrays |= {f"{run}/{side}/{at}": _as_array(each) for at, each in enumerate(present)}
        for is_decomposed, folder in enumerate(folders):
            saved = program.run_decompositions() if is_decomposed else program
            folder.mkdir(parents=True, exist_ok=True)
            torch.export.save(saved, folder / "model.pt2")
            np.savez(folder / "runs.npz", **arrays)


def _cloned(inputs):
    return tree_map_only(torch.Tensor, torch.clone, inputs)


def _as_array(value):
    tensor = torch.as_tensor(value).detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()


def stirred(module):
    """Fresh layers have scales of 0 or 1 and biases of 0, which would hide a wrong mapping."""
    with torch.no_grad():
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            is_learnt = isinstance(tensor, torch.nn.Parameter) or "running_" in name
            if is_learnt and tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
                tensor += torch.rand_like(tensor) * 0.2 - 0.05
    return module.eval()
