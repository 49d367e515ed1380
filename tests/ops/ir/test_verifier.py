"""The verifier finds what a faulty pass could leave."""

from dataclasses import replace

import pytest

from opforge.graph import Program, Step, Tensor
from ops.ir.indices import Index
from ops.ir.storage import Alias, Arena
from ops.ir.verifier import InvalidIR, verify_graph, verify_loops, verify_program, verify_stages
from tests.support.passes import compiled_to, module_after
from workers.compiler.forms import STAGES
from workers.compiler.pass_manager import on_modules, run_passes

TEXT = "g (float[4,8] x) => (y) { a = MatMul(x, w) b = MatMul(a, w) c = MatMul(b, w) y = Concat<axis=1>(c, a) }"


def test_a_call_before_its_operand(forge):
    graph = compiled_to(forge, "lower", TEXT, w=(8, 8)).graph
    with pytest.raises(InvalidIR, match=r'"y" reads "c" before'):
        verify_graph(replace(graph, calls=graph.calls[::-1]))
    with pytest.raises(InvalidIR, match="nothing makes"):
        verify_graph(replace(graph, calls=graph.calls[:-1]))


FAULTS = {
    "reads a later stage": lambda module: module.stages.reverse(),
    "has the order": lambda module: setattr(module.stages[0], "order", (0, 0)),
    "uses an axis that it lacks": lambda module: setattr(module.stages[0], "reduce_shape", ()),
    "is an output that is not stored": lambda module: module.roots.popitem(),
    "lies outside its base": lambda module: module.aliases.update({module.stages[0]: Alias(module.outputs[0], (0, 9))}),
}


@pytest.mark.parametrize("problem", FAULTS)
def test_faults_in_stages(forge, problem):
    FAULTS[problem](module := module_after(forge, "alias-buffers", TEXT, w=(8, 8)))
    with pytest.raises(InvalidIR, match=problem):
        verify_stages(module)


def test_a_store_past_its_buffer(forge):
    module = module_after(forge, "lower-to-loops", TEXT, w=(8, 8))
    nests = next(module.functions()).nests
    nests[0] = replace(nests[0], output=replace(nests[0].output, address=nests[0].output.address + Index.of(1)))
    with pytest.raises(InvalidIR, match='to 64 in "y", of 64 elements'):
        verify_loops(module)


def test_live_buffers_that_overlap():
    a, b = (Tensor(name, (100,), "uint8") for name in "ab")
    with pytest.raises(InvalidIR, match='"b" overlaps "a"'):
        verify_program(Program((), (Step("f", (a, b), 1),), (), (), 0), Arena({a: 0, b: 64}, {}))


def test_the_faulty_pass_is_named(forge):
    def scramble(module):
        module.stages.reverse()

    with pytest.raises(InvalidIR, match="after scramble"):
        run_passes([on_modules(STAGES, scramble)], compiled_to(forge, "lower-to-stages", TEXT, w=(8, 8)))
