"""From a module to a `.pt2` file, and to a sample of what the module itself computes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind

from opforge.errors import InputError, invalid
from opforge.pytorch.calls import Call, Tensors, cause_of, in_inference_mode, keeping_buffers, require_known
from opforge.pytorch.dimensions import Dimension, Dimensions
from opforge.pytorch.guards import check_guards
from opforge.specs import ConvertOptions

# The first whose programs have their guards.
OLDEST_TORCH = "2.9"
# Of an output's largest value, between a module and its trace. They may choose other kernels for one op.
TOLERANCES = {torch.float16: 2**-7, torch.bfloat16: 2**-4}
TOLERANCE = 1e-4


class _Flat(torch.nn.Module):
    """Tensors in and out, so that no class of the user's has to be registered with torch.export."""

    def __init__(self, call: Call, inputs: Sequence[str]) -> None:
        super().__init__()
        self.module, self._call, self._inputs = call.module, call, inputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._call(dict(zip(self._inputs, tensors, strict=True))).values())


def export(module: Any, example_inputs: Any, options: ConvertOptions, model_file: Path, sample_file: Path) -> None:
    """The module is left as it was."""
    if torch.__version__ < OLDEST_TORCH:
        problem = f"torch {torch.__version__} does not say what a trace assumes"
        raise InputError("missing_package", f"{problem}; run `pip install 'torch>={OLDEST_TORCH}'`")
    call = Call(module, example_inputs, options.outputs)
    listed = [entry.name for entry in options.inputs]
    require_known(listed, call.examples, "inputs")
    # In the artifact's order.
    examples = {name: call.examples[name] for name in (*listed, *call.examples)}
    dimensions = Dimensions(examples, options)
    with in_inference_mode(module):
        outputs = _example_outputs(call, dimensions.inputs_at({}))
        program = _traced(call, dimensions)
        check_guards(program._guards_code, dimensions, type(module).__name__)
        _check_untraced_sizes(call, program, dimensions)
    _state_checked_ranges(program, dimensions)
    _name_ports(program, list(examples), list(outputs))
    _strip(program)
    try:
        # Given a path, it would name the folder in the zip after it.
        with model_file.open("wb") as file:
            torch.export.save(program, file)
    except OSError:
        raise
    except Exception as error:
        raise InputError("export_failed", f"torch.export.save fails on the module: {cause_of(error)}") from error
    sides = {"input": examples, "output": outputs}
    arrays = {f"{side}_{n}": _array(each) for side, ports in sides.items() for n, each in enumerate(ports.values())}
    np.savez(sample_file, allow_pickle=False, **arrays)


def _run(call: Call, inputs: Tensors) -> dict[str, torch.Tensor]:
    with keeping_buffers(call.module):
        # An output may be a buffer itself.
        return {name: tensor.clone() for name, tensor in call(inputs).items()}


def _example_outputs(call: Call, inputs: Tensors) -> dict[str, torch.Tensor]:
    try:
        return _run(call, inputs)
    except InputError:
        raise
    except Exception as error:
        given = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
        problem = f"{type(call.module).__name__} fails on its example inputs ({given}): {cause_of(error)}"
        raise InputError("export_failed", problem) from error


def _traced(call: Call, dimensions: Dimensions) -> Any:
    """Its dimensions are named and not automatic, so it fails if the code branches within the range of one."""
    inputs = dimensions.inputs_at(sizes := dimensions.traced_sizes())
    try:
        with keeping_buffers(call.module):
            shapes = (dimensions.dynamic_shapes(),) if sizes else None
            flat = _Flat(call, list(inputs))
            return torch.export.export(flat, tuple(inputs.values()), dynamic_shapes=shapes, strict=False)
    except Exception as error:
        name, cause = type(call.module).__name__, cause_of(error)
        if sizes and "Constraints violated" in cause:
            advice = "narrow a range, give it a step, or fix its size"
            problem = f"{name} is not one graph for all of these sizes; {advice}. PyTorch says: {cause}"
            raise invalid("export_failed", "options.dims", problem) from error
        raise InputError("export_failed", f"torch.export cannot trace {name}: {cause}") from error


def _check_untraced_sizes(call: Call, program: Any, dimensions: Dimensions) -> None:
    """The service sees only the trace, so it could not tell that the module does something else at a size of 1."""
    ranks = [node.meta["val"].ndim for node in program.graph.output_node().args[0]]
    for sizes in dimensions.untraced_sizes():
        try:
            wanted = list(_run(call, dimensions.inputs_at(sizes)).values())
        except InputError:
            raise
        except Exception:  # The module has no answer there to differ from.
            continue
        with keeping_buffers(call.module):
            is_same = _gives(program, dimensions.inputs_at(sizes), wanted)
        # A trace's `squeeze()` follows the sizes in PyTorch, and an artifact's ranks are fixed.
        if not is_same or [each.ndim for each in wanted] != ranks:
            where = " and ".join(f'"{name}" is {size}' for name, size in sizes.items())
            problem = f"{type(call.module).__name__} computes something other than its trace when {where}"
            raise invalid("export_failed", "options.dims", f"{problem}; raise that min, and build this size apart")


def _gives(program: Any, inputs: Tensors, wanted: Sequence[torch.Tensor]) -> bool:
    try:
        results = program.module(check_guards=False)(*inputs.values())
    except Exception:
        return False
    return len(results) == len(wanted) and all(map(_agree, results, wanted))


def _agree(got: torch.Tensor, want: torch.Tensor) -> bool:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not want.is_floating_point() or not want.numel():
        return bool(torch.equal(got, want))
    scale = float(want.nan_to_num(0, 0, 0).abs().max())
    return bool(torch.allclose(got, want, 0, TOLERANCES.get(want.dtype, TOLERANCE) * scale, equal_nan=True))


def _state_checked_ranges(program: Any, dimensions: Dimensions) -> None:
    """The service keeps to the file's guards and ranges, and those leave out the least sizes, which are now checked."""
    program._guards_code = []
    nodes, ranges = {node.name: node for node in program.graph.nodes}, program.range_constraints
    for position, name in enumerate(program.graph_signature.user_inputs):
        for axis, size in enumerate(nodes[name].meta["val"].shape):
            if isinstance(dimension := dimensions.of_axis(position, axis), Dimension) and dimension.step > 1:
                (steps,) = size.node.expr.free_symbols
                ranges[steps] = type(ranges[steps])(dimension.min // dimension.step, ranges[steps].upper)


def _name_ports(program: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """A `.pt2` file's ports have the names of their nodes, such as `add_3`."""
    graph, signature = program.graph, program.graph_signature
    nodes, end = {node.name: node for node in graph.nodes}, graph.output_node()
    given = [nodes[spec.arg.name] for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    ports, results = dict(zip(given, inputs, strict=True)), list(end.args[0])
    positions = [n for n, spec in enumerate(signature.output_specs) if spec.kind == OutputKind.USER_OUTPUT]
    for position, name in zip(positions, outputs, strict=True):
        if (node := results[position]) in ports or node.op == "placeholder":
            with graph.inserting_before(end):
                results[position] = graph.call_function(torch.ops.aten.clone.default, (node,))
            results[position].meta["val"] = node.meta["val"]
        ports[results[position]] = name
    end.args = (tuple(results),)
    _rename(graph, ports)
    for spec in signature.input_specs:
        spec.arg.name = nodes[spec.arg.name].name
    for spec, node in zip(signature.output_specs, results, strict=True):
        spec.arg = type(spec.arg)(node.name)
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            spec.target = nodes[spec.target].name


def _rename(graph: Any, names: Mapping[Any, str]) -> None:
    wanted = set(names.values())
    taken = wanted | {node.name for node in graph.nodes}
    for node in (node for node in graph.nodes if node in names or node.name in wanted):
        name = names.get(node, node.name)
        while node not in names and name in taken:
            name += "_"
        taken.add(name)
        node.name, node.target = name, name if node.op == "placeholder" else node.target


def _strip(program: Any) -> None:
    """Its example inputs would be a pickle, and its stack traces have the user's paths and source."""
    program.example_inputs = None
    for part in (part for part in program.graph_module.modules() if hasattr(part, "graph")):
        for node in part.graph.nodes:
            node.meta.pop("stack_trace", None)


def _array(tensor: torch.Tensor) -> np.ndarray:
    """float32 holds every value of the floats that NumPy lacks."""
    lacks = tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64)
    return (tensor.float() if lacks else tensor).contiguous().numpy(force=True)
