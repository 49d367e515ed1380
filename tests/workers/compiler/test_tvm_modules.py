"""`"to": "tvm"`, called through `tvm_ffi`."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
import tvm_ffi

from opforge import OpSpec
from opforge.errors import InputError, OpforgeError
from ops.requests import canonical_op_spec
from tests.support.building import HOST, assert_identical, parse_model, run_onnxruntime, values
from tests.support.dlpack import BFLOAT, CUDA, OldTensor, at_an_offset
from workers.compiler import tvm_entry

ROWS = {"rows": {"min": 2, "max": 4096, "step": 2}}
X, Y = values((4, 64)), values((4, 64), seed=1)
RECURRENT = """g (float[2] x, float[2] h, int64[1] at) => (float[2] next, float[1] y) {
    next = Add(x, h) y = Gather(next, at) }"""


def load(built, **options):
    return tvm_ffi.load_module(built.folder / built.manifest.library, **{"keep_module_alive": False} | options)


def thread_count():
    return len(os.listdir("/proc/self/task"))  # noqa: PTH208


@pytest.fixture(scope="module")
def difference(forge):
    return forge.spec(op="subtract", inputs=[{"shape": ["rows", 64]}] * 2, dims=ROWS, to="tvm", name="same")


@pytest.fixture
def module(difference):
    return load(difference)


def test_main_takes_numpy_arrays_and_tvm_tensors_of_any_size_in_range(difference, module):
    assert (difference.manifest.to, difference.manifest.verification.status) == ("tvm", "passed")
    for rows in (2, 4096, 6):
        x, y, out = values((rows, 64)), values((rows, 64), seed=1), np.empty((rows, 64), "float32")
        assert module.main(x, y, out) is None
        assert_identical(out, x - y)
        assert list(map(tuple, module.output_shapes(x, y))) == list(map(tuple, module.output_shapes(rows))) == [x.shape]
    tensors = [tvm.runtime.tensor(each) for each in (X, Y, 0 * X)]
    tvm.runtime.load_module(str(difference.folder / "libsame.so"))["main"](*tensors)
    assert_identical(tensors[2].numpy(), X - Y)
    assert_identical(difference(X, Y), X - Y)


def test_byte_offsets_are_honoured(module):
    out = np.empty_like(X)
    module.main(at_an_offset(X), Y, at_an_offset(out))
    assert_identical(out, X - Y)


def test_what_the_library_would_misread_is_refused(module):
    out, block = np.full_like(X, 7), np.zeros(2 * X.nbytes, "uint8")
    skewed = block[1 : X.nbytes + 1].view("float32").reshape(X.shape)
    first, second = (block.view("float32")[at : at + X.size].reshape(X.shape) for at in (0, X.size - 1))
    for arguments, kind, complaint in (
        ([X, Y], TypeError, r"takes 3 tensors, not 2: the inputs and then the outputs \(x, y, output\)"),
        ([X, 1.5, out], TypeError, "y must be a DLPack tensor"),
        ([X, Y, None], TypeError, "output must be a DLPack tensor"),
        ([X.astype("float64"), Y, out], TypeError, "x must be float32, not float64"),
        ([X, Y, out.view("int32")], TypeError, "output must be float32, not int32"),
        ([X.ravel(), Y, out], ValueError, r"x must have the shape \[rows, 64\], not \[256\]"),
        ([X, Y[:2], out], ValueError, "rows is 4 in x, and 2 in y"),
        ([X[:3], Y[:3], out[:3]], ValueError, "rows is 3; it must be from 2 to 4096, in multiples of 2"),
        ([X[:2], Y[:2], out], ValueError, r"output must have the shape \[2, 64\], not \[4, 64\]"),
        ([X[::-1], Y, out], ValueError, r"x must be contiguous and row-major, and has the strides \[-64, 1\]"),
        ([X, Y, np.asfortranarray(out)], ValueError, "output must be contiguous"),
        ([skewed, Y, out], ValueError, "x must be aligned to 4 bytes"),
        ([X, OldTensor(Y, device=CUDA), out], ValueError, "y must be in the CPU's memory"),
        ([X, first, second], ValueError, "output overlaps y"),
    ):
        with pytest.raises(kind, match=complaint):
            module.main(*arguments)
    assert (out == 7).all()
    module.main(first, first, out)
    assert not out.any()


def test_calls_from_many_threads_get_their_own_sizes_and_results(module):
    def is_right(seed):
        x = values((2 + 500 * (seed % 8), 64), seed=seed)
        module.main(x, 3 * x, out := np.empty_like(x))
        return np.array_equal(out, x - 3 * x)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(100)))


def test_two_modules_of_one_name_keep_their_code_and_stop_their_threads_as_they_go(forge, module, monkeypatch):
    x = values((4096, 64))
    built, out = forge.op("maximum", x, x, to="tvm", name="same"), np.empty_like(x)
    monkeypatch.setenv("TVM_NUM_THREADS", "3")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    module.main(x, x, out)
    before, other = thread_count(), load(built)
    other.main(x, -x, out)
    assert_identical(out, abs(x))
    assert thread_count() == before + 2
    other.set_threads(2)
    assert thread_count() == before + 1
    del other
    assert thread_count() == before
    module.main(x, -x, out)
    assert_identical(out, 2 * x)


def test_the_state_lasts_through_errors_and_threads_until_a_reset(forge):
    module = load(forge.model(parse_model(RECURRENT), state=[{"input": "h", "output": "next"}], to="tvm"))

    def step(at=1):
        module.main(np.array([1, 2], "float32"), np.array([at]), out := np.empty(1, "float32"))
        return out.item()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(step, [0] * 200)) == list(range(1, 201))
    with pytest.raises(RuntimeError, match="code 1: the data gives an index or a size that is out of range"):
        step(5)
    assert step() == 402
    module.reset()
    assert step() == 2


def test_main_returns_the_shapes_that_the_data_decides_and_names_stay_text(forge):
    model = parse_model("g (bool[n] x) => (y) { y = NonZero(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = name = '*/ "ü" \\ ??/ %s\n{{ x }}'
    module = load(forge.model(model, dims={"n": {"min": 0, "max": 9}}, to="tvm"))
    for x in (np.array([False, True, True, False, True]), np.zeros(0, "bool")):
        (want,) = run_onnxruntime(model, x)
        for room in (module.output_shapes(x)[0], (1, 9)):
            (shape,) = module.main(x, out := np.empty(room, "int64"))
            assert_identical(out.ravel()[: want.size].reshape(shape), want)
    with pytest.raises(TypeError) as refusal:
        module.main(X, out)
    assert f"{name} must be bool, not float32" in str(refusal.value)


def test_bfloat16_comes_as_itself_or_as_its_bits(forge):
    module = load(forge.spec(op="negative", inputs=[{"shape": [], "dtype": "bfloat16"}], to="tvm"))
    one, out = np.array(0x3F80, "uint16"), np.zeros((), "uint16")
    module.main(OldTensor(one, code=BFLOAT), out)
    assert out == 0xBF80
    with pytest.raises(TypeError, match="must be bfloat16, not float16"):
        module.main(one.view("float16"), out)


def test_a_seed_repeats_the_numbers_and_a_missing_weights_file_is_named(forge):
    model = parse_model("g (float[99] x) => (y) { r = RandomUniformLike(x) y = Add(r, w) }", w=(99,))
    built = forge.model(model, weights="file", to="tvm")
    module, (x, a, b, c) = load(built), np.zeros((4, 99), "float32")
    module.set_seed(5), module.main(x, a), module.main(x, b), module.set_seed(5), module.main(x, c)
    assert np.array_equal(a, c) and not np.array_equal(a, b)
    (built.folder / "net.weights").unlink()
    with pytest.raises(RuntimeError, match=r"the weights file net\.weights beside the library cannot be read"):
        module.set_threads(1)


def test_verification_goes_through_main(forge, monkeypatch):
    monkeypatch.setitem(tvm_entry.TYPE_CODES, "float", "kDLInt")
    with pytest.raises((OpforgeError, TypeError), match="x must be int32, not float32"):
        forge.op("abs", X, to="tvm")


def test_native_is_the_default_and_wasm_has_no_modules(forge):
    def canonical(**keys):
        spec = OpSpec.model_validate({"op": "abs", "inputs": [{"shape": [2]}]} | keys)
        return canonical_op_spec(spec, forge.builder.registry, HOST).model_dump_json()

    assert canonical(to="native") == canonical() != canonical(to="tvm")
    with pytest.raises(InputError, match="tvm_ffi loads shared libraries, and wasm32 has none"):
        canonical(to="tvm", target="wasm32")
