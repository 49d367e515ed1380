"""Functions, branches and loops, in TensorFlow 2's form and in TensorFlow 1's."""

import numpy as np
import onnx
import pytest

from opforge.errors import InputError
from tests.support.building import values
from tests.support.formats.tensorflow_files import (
    FLOAT,
    INT,
    Call,
    assert_outputs,
    const,
    frozen,
    function,
    node,
    nodes,
    placeholder,
)
from workers.graph.model import every_node, subgraphs
from workers.graph.specialization import specialized

X, WEIGHTS = values((3, 2)), values(2, seed=1) / 4
INPUTS = [placeholder("x", X.shape), placeholder("n", [], INT)]
NUMBERS = [const("zero", 0), const("one", 1), const("three", 3)]
FUNCTIONS = [
    function("negate", "x n", nodes("y Neg x"), "y:y:0"),
    function("square", "x n", nodes("y Square x"), "y:y:0"),
    function("same", "x n", [], "x"),
    function("twice", "x n", [const("axis", 0), node("y ConcatV2 x x axis:output:0")], "y:output:0"),
    function("row", "x n", [const("axis", 0), node("y GatherV2 x n axis:output:0")], "y:output:0"),
    function("last_row", "x n", [node("y Unpack x", num=3)], "y:output:2"),
    function("divide", "x n", [const("six", 6), node("y FloorDiv six:output:0 n")], "y:z:0"),
    function("number", "x n", [], "n"),
    function("unknown", "x n", nodes("y Mystery x"), "y:y:0"),
]


def build(forge, *members, **options):
    files = frozen(*INPUTS, *NUMBERS, *FUNCTIONS, *members)
    return forge.files(files, **{"to": "onnx", "inputs": [{"name": "x"}, {"name": "n"}], "outputs": ["y"]} | options)


def check(built, want_by_number, x=X):
    for number, want in want_by_number.items():
        assert_outputs(built(x, np.array(number, INT)), [want])


def branch(condition, then, otherwise):
    return node(f"y StatelessIf {condition} x n", then_branch=Call(then), else_branch=Call(otherwise), Tout=[FLOAT])


def test_a_function_names_outputs_by_their_label(forge):
    best = function("best", "x", [const("k", 1), node("top TopKV2 x k:output:0")], "top:indices:0 top:values:0")
    outer = function("outer", "x", [node("call best x"), node("y Neg call:result1:0")], "y:y:0")
    built = build(forge, best, outer, node("y PartitionedCall x", f=Call("outer"), Tout=[FLOAT]))
    check(built, {0: -X.max(1, keepdims=True)})


@pytest.mark.parametrize(
    ("then", "otherwise", "want"),
    [
        ("negate", "square", {0: X * X, 5: -X}),
        ("twice", "same", {0: X, 1: np.vstack([X, X])}),
        ("divide", "number", {0: 0, -4: -2}),
    ],
)
def test_a_branch_on_data(forge, then, otherwise, want):
    check(build(forge, branch("n", then, otherwise)), want)


@pytest.mark.parametrize("to", ["onnx", "native"])
def test_an_index_is_checked_only_where_its_branch_is_taken(forge, to):
    built = build(forge, node("fits Less n three"), branch("fits", "row", "last_row"), to=to)
    check(built, {1: X[1], 70: X[2]})
    with pytest.raises(Exception, match=r"(?i)index|indices"):
        built(X, np.array(-70, INT))


def test_a_constant_condition_keeps_one_side(forge):
    check(build(forge, branch("zero", "unknown", "negate")), {0: -X})
    with pytest.raises(InputError, match="Mystery"):
        build(forge, branch("n", "unknown", "negate"))


def test_a_case_out_of_range_takes_the_last_branch(forge):
    case = node("y Case n x n", branches=[Call("negate"), Call("same"), Call("square")], Tout=[FLOAT])
    check(build(forge, case), {0: -X, 1: X, 2: X * X, -1: X * X})


def test_switches_nest_and_a_constant_follows_its_pivot(forge):
    members = nodes("""outer Greater n zero; inner Greater n one; a Switch x outer; low Neg a;
        still Switch inner outer; b Switch a:1 still:1; middle Square b; pivot Identity b:1;
        merged Merge middle high; y Merge low merged""")
    check(build(forge, *members, const("high", np.ones_like(X), "^pivot")), {0: -X, 1: X * X, 2: np.ones_like(X)})


@pytest.mark.parametrize(("limit", "want"), [("n", {0: -X, 1: X}), ("one", {0: X})])
def test_a_merge_may_wait_for_both_sides(forge, limit, want):
    """As in a function with assertions that TensorFlow 2 has frozen."""
    members = nodes(f"""holds Greater {limit} zero; side Switch x holds; no Neg side; yes Identity side:1;
        result Merge no yes; done Merge yes no ^no ^yes; all NoOp ^done; y Identity result ^all""")
    check(build(forge, *members), want)


def test_a_training_switch_keeps_its_default_unless_it_is_an_input(forge):
    flag = node("training PlaceholderWithDefault no", dtype=np.dtype(bool), shape=())
    members = [const("no", False), flag, *nodes("side Switch x training; noisy Mystery side:1; y Merge side noisy")]
    check(build(forge, *members), {0: X})
    with pytest.raises(InputError, match="Mystery"):
        build(forge, *members, inputs=[{"name": "training"}])


def states(x):
    """Of the RNN that the loops below compute."""
    hidden = [np.zeros(2)]
    for row in x:
        hidden.append(np.tanh(hidden[-1] * WEIGHTS + row))
    return np.array(hidden[1:])


def rnn(condition, result="y TensorListStack loop:3 any"):
    arguments = "step hidden rows outputs length n"
    body = [
        const("one", 1),
        const("any", -1),
        const("w", WEIGHTS),
        *nodes("""row TensorListGetItem rows step any:output:0; kept Mul hidden w:output:0;
            total AddV2 kept:z:0 row:item:0; new Tanh total:z:0; written TensorListSetItem outputs step new:y:0;
            next AddV2 step one:output:0"""),
    ]
    return [
        function("body", arguments, body, "next:z:0 new:y:0 rows written:output_handle:0 length n"),
        function("test", arguments, nodes(condition), "go:z:0"),
        const("any", -1),
        const("start", np.zeros(2, FLOAT)),
        *nodes("shape Shape x; length GatherV2 shape zero zero; rows TensorListFromTensor x any"),
        node("outputs TensorListReserve any length", element_dtype=FLOAT),
        node("loop While zero start rows outputs length n", cond=Call("test"), body=Call("body"), T=[INT] * 6),
        node(result),
    ]


BOTH = "within Less step length; wanted Less step n; go LogicalAnd within:z:0 wanted:z:0"


@pytest.mark.parametrize("length", [1, 3])
def test_a_loop_follows_the_length_of_its_input(forge, length):
    built = build(forge, *rnn("go Less step length"), inputs=[{"name": "x", "shape": [length, 2]}, {"name": "n"}])
    check(built, {0: states(X[:length])}, X[:length])


def test_the_data_may_end_a_loop_early(forge):
    check(build(forge, *rnn(BOTH)), {2: states(X) * [[1], [1], [0]], 9: states(X)})
    check(build(forge, *rnn(BOTH, "y Identity loop:1")), {0: np.zeros(2), 2: states(X)[1]})


def test_a_loop_that_fills_a_list_needs_a_limit(forge):
    with pytest.raises(InputError, match=r"how often it loops.*the input .n., so give it a value"):
        build(forge, *rnn("go Less step n"))


def counting(condition, lines, start="zero"):
    """A loop whose body makes `next` and `new` of the counter `i` and of `x`."""
    numbers = [const("zero", 0), const("one", 1), const("three", 3)]
    return [
        function("test", "i x n", [*numbers, *nodes(condition)], "go:z:0"),
        function("body", "i x n", [*numbers, *nodes(lines)], "next:z:0 new:y:0 n"),
        node(f"loop While {start} x n", cond=Call("test"), body=Call("body"), T=[INT, FLOAT, INT]),
    ]


LAST, UP, THRICE = node("y Identity loop:1"), "next AddV2 i one:output:0", "go Less i three:output:0"
TANH = f"{UP}; new Tanh x"
TANHS = [X, np.tanh(X), np.tanh(np.tanh(X)), np.tanh(np.tanh(np.tanh(X)))]


@pytest.fixture
def written(monkeypatch):
    """The nodes with subgraphs that the reader writes, before they are unrolled."""
    found = []

    def noting(model, *others, **options):
        found.extend(each for each in every_node(model.nodes) if subgraphs(each))
        return specialized(model, *others, **options)

    monkeypatch.setattr("workers.converters.conversion.specialized", noting)
    return found


def test_a_branch_is_read_as_an_if(forge, written):
    check(build(forge, branch("n", "negate", "square")), {0: X * X, 1: -X})
    assert [each.op_type for each in written] == ["If"]


def test_an_rnn_is_read_as_a_counted_loop_with_a_scan_output(forge, written):
    built = build(forge, *rnn("go Less step length"))
    (loop,) = written
    assert (loop.op_type, bool(loop.input[0]), bool(loop.input[1])) == ("Loop", True, False)
    assert (len(loop.input[2:]), len(loop.output)) == (2, 3)
    assert "Loop" not in exported_types(built)
    check(built, {0: states(X)})


def exported_types(built):
    return [each.op_type for each in onnx.load(built.folder / "model.onnx").graph.node]


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
@pytest.mark.parametrize(
    ("loop", "passes"),
    [
        (counting("go Less i n", TANH), {-2: 0, 0: 0, 1: 1, 3: 3}),
        (counting(THRICE, TANH, start="n"), {0: 3, 2: 1, 7: 0}),
        (counting("go LessEqual i n", "next AddV2 i i; new Tanh x", start="one"), {0: 0, 1: 1, 5: 3}),
    ],
    ids=["up to an input", "from an input", "doubling"],
)
def test_a_loop_that_the_data_counts_stays_one(forge, to, loop, passes):
    check(build(forge, *loop, LAST, to=to, verify=False), {n: TANHS[count] for n, count in passes.items()})


def test_a_gpu_refuses_a_loop_that_the_data_counts(forge):
    with pytest.raises(InputError, match=r'the input "n", so give it a value.*or use "to": "onnx"'):
        build(forge, *counting("go Less i n", TANH), LAST, to="native", target="opencl")


def test_a_loop_does_not_run_on_the_side_that_is_not_taken(forge):
    *functions, loop = counting("go Less i n", TANH)
    looping = function("looping", "x n", [const("zero", 0), loop], "loop:output:1")
    built = build(forge, *functions, looping, node("few Less n three"), branch("few", "looping", "same"), verify=False)
    assert exported_types(built).count("If") == 1
    check(built, {2: TANHS[2], 2**31 - 1: X})


@pytest.mark.parametrize("to", ["onnx", "native"])
def test_a_mapping_may_need_the_counter_as_a_constant(forge, written, to):
    lines = f"{UP}; wide ExpandDims x i; both ConcatV2 wide:output:0 wide:output:0 i; sum Sum both:output:0 i"
    check(build(forge, *counting(THRICE, f"{lines}; new Neg sum:output:0"), LAST, to=to), {0: -8 * X})
    assert not written


def test_a_mapping_may_need_the_last_counter_as_a_constant(forge):
    behind = nodes("axis Sub loop three; y ConcatV2 loop:1 x axis")
    check(build(forge, *counting(THRICE, TANH), *behind), {0: np.vstack([TANHS[3], X])})


def test_a_variable_may_grow(forge):
    lines = f"{UP}; both ConcatV2 x x zero:output:0; new Neg both:output:0"
    check(build(forge, *counting(THRICE, lines), LAST, to="native"), {0: -np.tile(X, (8, 1))})


def test_a_switch_on_the_counter_keeps_one_side_in_each_pass(forge):
    lines = f"""{UP}; first Less i one:output:0; side Switch x first:z:0; later Tanh side:output_false:0;
        early Square side:output_true:0; either Merge later:y:0 early:y:0; new Neg either:output:0"""
    built = build(forge, *counting(THRICE, lines), LAST)
    assert [each for each in exported_types(built) if each in ("Mul", "Tanh", "Where")] == ["Mul", "Tanh", "Tanh"]
    check(built, {0: -np.tanh(np.tanh(X * X))})


def test_a_pass_reads_what_the_one_before_wrote(forge):
    body = nodes(f"""{UP}; before TensorListGetItem items i one:output:0; new Tanh before:item:0;
        written TensorListSetItem items next:z:0 new:y:0""")
    members = [
        function("test", "i items", [const("two", 2), node("go Less i two:output:0")], "go:z:0"),
        function("body", "i items", [const("one", 1), *body], "next:z:0 written:output_handle:0"),
        node("rows TensorListFromTensor x one"),
        node("loop While zero rows", cond=Call("test"), body=Call("body"), T=[INT] * 2),
    ]
    check(build(forge, *members, node("y TensorListStack loop:1 one")), {0: np.array([x[0] for x in TANHS[:3]])})


def test_an_endless_loop_is_refused(forge, monkeypatch):
    monkeypatch.setattr("workers.graph.unrolling.MAX_PASSES", 20)
    loop = node("y While x one", cond=Call("number"), body=Call("both"), T=[FLOAT, INT])
    with pytest.raises(InputError, match="over 20 passes"):
        build(forge, function("both", "x n", [], "x n"), loop)


def variable(name, start, update):
    """Inside the frame it is `name`, and after it `name_exit`."""
    plumbing = f"""{name}_merge Merge {name}_enter {name}_next; {name}_switch Switch {name}_merge go;
        {name} Identity {name}_switch:1; {name}_exit Exit {name}_switch; {name}_next NextIteration {update}"""
    return [node(f"{name}_enter Enter {start}", frame_name="rnn"), *nodes(plumbing)]


@pytest.mark.parametrize("to", ["onnx", "native"])
def test_a_frame_over_tensor_arrays(forge, to):
    invariants = {"limit": "three", "w": "weights", "source": "rows", "source_flow": "filled", "sink": "outputs"}
    invariants["for_gradient"] = "stack"
    members = [
        node("stack StackV2 three", elem_type=FLOAT),
        node("push StackPushV2 for_gradient hidden"),
        const("weights", WEIGHTS),
        const("start", np.zeros(2, FLOAT)),
        const("stride", 1, "^step"),
        *(node(f"{name} TensorArrayV3 three", dtype=FLOAT) for name in ("rows", "outputs")),
        *(node(f"{inner} Enter {outer}", frame_name="rnn", is_constant=True) for inner, outer in invariants.items()),
        *variable("step", "zero", "later"),
        *variable("hidden", "start", "new"),
        *variable("flow", "outputs:1", "written"),
        *nodes("""steps Range zero three one; filled TensorArrayScatterV3 rows steps x rows:1;
            within Less step_merge limit; go LoopCond within; later Add step stride ^push;
            row TensorArrayReadV3 source step source_flow; kept Mul hidden w; total Add kept row; new Tanh total;
            written TensorArrayWriteV3 sink step new flow; y TensorArrayGatherV3 outputs steps flow_exit"""),
    ]
    check(build(forge, *members, to=to), {0: states(X)})
