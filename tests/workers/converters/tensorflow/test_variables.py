"""SavedModels that write their variables, over several runs."""

import numpy as np
import pytest

from opforge.errors import InputError
from tests.support.building import values
from tests.support.formats.stepping import read, run_steps
from tests.support.formats.tensorflow_files import (
    FLOAT,
    INT,
    RESOURCE,
    Call,
    checkpoint,
    const,
    function,
    node,
    nodes,
    placeholder,
    saved_model,
    zipped,
)

XS, A, B = values((5, 3)), values(3, seed=1), values(3, seed=2)
TOTALS, TAKEN = A + np.cumsum([0 * A, *XS], 0), XS[:, :1] < 0
IS_NEGATIVE = [const("at", 0), const("zero", 0.0), *nodes("first Gather x at; flag Less first zero")]


def graph_of(*members, kind="VarHandleOp", **signatures):
    """It has the input `x`, the output `y`, and the variables `a` and `b`. They are restored by writes too."""
    assign = "AssignVariableOp" if kind == "VarHandleOp" else "Assign"
    common = [placeholder("x", [3]), *(node(f"{name} {kind}", dtype=FLOAT, shape=(3,)) for name in "ab")]
    common += [const("keys", [b"a", b"b"]), const("parts", [b""] * 2), const("file", b"")]
    common += nodes(f"saved RestoreV2 file keys parts; set_a {assign} a saved; set_b {assign} b saved:1")
    # In reverse, since the file's order means nothing.
    members = [*common, node("restore NoOp ^set_a ^set_b"), *members][::-1]
    model = saved_model(members, serving_default=({"x": "x:0"}, {"out": "y:0"}), **signatures)
    return {"saved_model.pb": model} | checkpoint({"a": A, "b": B})


def serving(body, result, effects, *functions):
    call = node("y StatefulPartitionedCall x a b", f=Call("serve"), Tout=[FLOAT])
    return graph_of(call, function("serve", "x a b", body[::-1], result, effects), *functions)


ADDS = nodes("old ReadVariableOp a; add AssignAddVariableOp a x ^old")
DELAYS = nodes("""old ReadVariableOp a; next ReadVariableOp b; shift AssignVariableOp a next:value:0 ^old;
    push AssignVariableOp b x ^next""")
BUMP = function("bump", "v x", nodes("sub AssignSubVariableOp v x"), "", "sub")
CALLS = [
    node("one StatefulPartitionedCall a x", f=Call("bump"), Tout=[]),
    node("seen ReadVariableOp a ^one"),
    node("two StatefulPartitionedCall b seen:value:0", f=Call("bump"), Tout=[]),
    node("new ReadVariableOp b ^two"),
]
THEN = function("then", "v x", nodes("add AssignAddVariableOp v x"), "", "add")
OTHERWISE = function("otherwise", "v x", [], "")
BRANCH = [node("if If flag a x", then_branch=Call("then"), else_branch=Call("otherwise"), Tout=[])]
PASS = [const("one", 1), *nodes("next AddV2 i one:output:0; add AssignAddVariableOp v x")]
LOOP = [
    function("test", "i v x", [const("limit", 3), node("less Less i limit:output:0")], "less:z:0"),
    function("pass", "i v x", PASS, "next:z:0 v x", "add"),
    const("start", 0),
    node("loop While start a x", cond=Call("test"), body=Call("pass"), T=[INT, RESOURCE, FLOAT]),
]
# TensorFlow 1's conditional, which adds on one side and subtracts on the other.
SWITCHED = nodes("""v Switch a flag; step Switch x flag; add AssignAddVariableOp v:1 step:1;
    sub AssignSubVariableOp v step; then Identity step:1 ^add; else Identity step ^sub; end Merge else then;
    y ReadVariableOp a ^end""")
SCATTERS = [const("at", [2, 0, 1]), const("paths", [[1]]), const("ten", [10.0])]
SCATTERS += nodes(
    "add ResourceScatterAdd a at x; put ResourceScatterNdUpdate a paths ten ^add; y ReadVariableOp a ^put"
)

# The files, each step's output, and the variables that are state.
CASES = {
    "a read before the write": (serving(ADDS, "old:value:0", "add"), TOTALS[:-1], "a"),
    "a read after it": (serving([*ADDS, node("new ReadVariableOp a ^add")], "new:value:0", ""), TOTALS[1:], "a"),
    "one feeds another": (serving(DELAYS, "old:value:0", "shift push"), [A, B, *XS[:3]], "ab"),
    "a write that nothing reads": (serving([*ADDS, node("z ReadVariableOp b")], "z:value:0", "add"), [B] * 5, ""),
    "one function on two variables": (
        serving(CALLS, "new:value:0", "", BUMP),
        B - np.cumsum(A - np.cumsum(XS, 0), 0),
        "ab",
    ),
    "a branch": (
        graph_of(*IS_NEGATIVE, THEN, OTHERWISE, *BRANCH, node("y ReadVariableOp a ^if")),
        A + np.cumsum(XS * TAKEN, 0),
        "a",
    ),
    "a loop": (graph_of(*LOOP, node("y ReadVariableOp loop:1")), A + 3 * np.cumsum(XS, 0), "a"),
    "a control edge": (graph_of(*ADDS, node("y Identity old ^add")), TOTALS[:-1], "a"),
    "a write that is never run": (graph_of(*ADDS, node("y AddV2 old x")), A + XS, ""),
    "switches": (graph_of(*IS_NEGATIVE, *SWITCHED), A + np.cumsum(np.where(TAKEN, XS, -XS), 0), "a"),
    "switches on a constant": (graph_of(const("flag", True), *SWITCHED), TOTALS[1:], "a"),
    "scatters": (graph_of(*SCATTERS), np.where([0, 1, 0], 10, A + np.cumsum(XS[:, [1, 2, 0]], 0)), "a"),
}


@pytest.mark.parametrize("name", CASES)
def test_steps(forge, name):
    files, want, variables = CASES[name]
    model = read(forge, files)
    assert sorted(pair.input for pair in model.state) == list(variables)
    np.testing.assert_allclose(run_steps(model, XS), want, 1e-5, 1e-5)


def test_a_cut_inside_a_function_keeps_its_writes(forge):
    model = read(forge, serving(ADDS, "old:value:0", "add"), outputs=["y/old"])
    np.testing.assert_allclose(run_steps(model, XS), TOTALS[:-1], 1e-5, 1e-5)


def after(write, *members, **options):
    return graph_of(*members, *nodes(f"old ReadVariableOp a; write {write} ^old; y Identity old ^write"), **options)


REFUSED = {
    "use in no fixed order": graph_of(*nodes("old ReadVariableOp a; w AssignVariableOp a x; y Identity old ^w")),
    '"add" writes without its function waiting': serving(ADDS, "old:value:0", ""),
    "that ResourceApplyAdam may write": after("ResourceApplyAdam a x"),
    r"float32\[3\] into float32\[6\]": after("AssignVariableOp a twice", const("two", [2]), node("twice Tile x two")),
    "handle is chosen at run time": after("AssignVariableOp one x", *IS_NEGATIVE, node("one SelectV2 flag a b")),
    r"\(ScatterUpdate\)": after("ScatterUpdate a at x", const("at", [0, 1, 2]), kind="VariableV2"),
    "init op writes": after(
        "AssignVariableOp a x",
        const("c", B),
        node("init AssignVariableOp a c"),
        __saved_model_init_op=({}, {"op": "init"}),
    ),
    'no value for the variable "c"': graph_of(
        node("c VarHandleOp", dtype=FLOAT), *nodes("add AssignAddVariableOp c x; y ReadVariableOp c ^add")
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusal(forge, reason):
    with pytest.raises(InputError, match=reason):
        forge.files(zipped(REFUSED[reason]), to="onnx")
