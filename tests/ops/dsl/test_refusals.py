"""Each refusal names the line, the column and the fix. In these sources, `¦` stands before the place at fault."""

# ruff: noqa: E501

import pytest

from opforge import InputError
from tests.ops.dsl.python import traced

INPUTS = [{"shape": [4, 6]}, {"shape": [6]}, {"shape": [4], "dtype": "int32"}]
BODIES = {
    "¦import os": "imports are not allowed",
    "¦from math import exp": "imports are not allowed",
    "if False:\n        ¦while True: pass": "use for with a range",
    "¦try: pass\n    finally: pass": "test with if",
    "¦global g": "return the value",
    "¦class A: pass": "use functions",
    "return ¦{1: 2}": "use tuples",
    "return ¦x.__class__": '"__class__" is not allowed',
    "return ¦x.shap": "did you mean shape",
    "return ¦x.shape.count(1)": 'no attribute "count"',
    "return ¦(lambda: 1).name": 'no attribute "name"',
    "return ¦'{0.shape}'.format(x)": 'no attribute "format"',
    "return ¦__import__('os')": "is not defined",
    "return ¦eval('x')": "is not defined",
    "return ¦open('f')": "is not defined",
    "return ¦np.exp(x)": 'leave out "np."',
    "é = 'ü'; return é + ¦tanhh(x)": "did you mean tanh",
    "return ¦caffe.exq(x)": "did you mean exp",
    "return ¦onnx.softmax(x)": "did you mean Softmax",
    "return x if True else ¦nowhere(x)": "is not defined",
    "¦break": "outside any loop",
    "return ¦sum(x, axis=0, axis=1)": "give it once",
    "return (¦y := x)": "assign on a line of its own",
    "return x +¦": "not valid Python",
    "return ¦f(x, v, k)": "recursion is not allowed",
    "g = lambda n: ¦g(n)\n    return g(1)": "recursion is not allowed",
    "g = lambda h: ¦h(h)\n    return g(g)": "recursion is not allowed",
    # Limits.
    "return x * ¦9 ** 9 ** 9": "more than 128 bits",
    "return x * (¦1 << 10 ** 12)": "more than 128 bits",
    "n = 3\n    for _ in range(99):\n        n = ¦n * n": "more than 128 bits",
    "return x * ¦" + "9" * 30: "write it as a float",
    "return x * ¦2.0 ** 9999": "too large for a float",
    "return compute((99,), lambda i: ¦3 ** i)": "compute it as a float",
    "return ¦[0] * 10 ** 12": "more than 50000 steps",
    "return ¦list(range(10 ** 12))": "more than 50000 steps",
    "return ¦'a' * 10 ** 12": "give numbers or tensors",
    "return ¦sum(v[0] for r in range(10 ** 12))": "use a shorter one",
    "return compute((10 ** 4, 10 ** 4), lambda i, j: ¦sum(v[(i + j + r) % 6] for r in range(10 ** 6)))": "use smaller shapes",
    "return ¦compute((10 ** 6, 10 ** 6), lambda i, j: 0.0)": "OPFORGE_MAX_TENSOR_BYTES",
    "return ¦zeros((2 ** 14, 1)) + zeros(2 ** 15)": "OPFORGE_MAX_TENSOR_BYTES",
    "return ¦tile(x, (10 ** 6, 10 ** 6))": "OPFORGE_MAX_TENSOR_BYTES",
    "return ¦zeros([1] * 17)": "up to 16 sizes",
    "return ¦zeros((-1, 2))": "none negative",
    # Indices.
    "return compute((6,), lambda i: ¦v[i + 1])": "reaches 6 at i = 5",
    "return compute((6,), lambda i: ¦v[i - 1])": "add % 6",
    "return compute((6,), lambda i: ¦v[i + 1] if i < 6 else 0)": "guard it",
    "return compute((6,), lambda i: 0 if i > 0 else ¦v[i - 7])": "reaches -7",
    "return compute((6,), lambda i: ¦v[i + 1] if v[i] > 0 else 0)": "reaches 6",
    "return compute((6,), lambda i: ¦v[i + 1] if i < 5 or v[i] > 0 else 0)": "reaches 6",
    "return compute((6,), lambda i: where(i < 5, ¦v[i + 1], 0))": "guard it",
    "return compute((4, 6), lambda i, j: ¦x[j, i])": "axis 0, of size 4",
    "return compute((6,), lambda i: sum(¦v[r] for r in range(i + 2)))": "reaches 6",
    "return compute((5,), lambda i: sum(¦v[i : i + 3]))": "reaches 6",
    "return compute((4000, 4000), lambda i, j: ¦v[i * j])": "is not proved in bounds",
    "return ¦x[4]": "use -4 to 3",
    "return ¦x[[0, 9]]": "reaches 9",
    "return ¦x[0, 0, 0]": "give at most 2",
    "return ¦x.shape[2]": "check the rank",
    "return compute((6,), lambda i: ¦v[i / 2])": "divide with //",
    "return ¦x[x > 0]": "use where",
    "return compute((6,), lambda i: sum(¦v[:i]))": "use a generator",
    # Shapes, dtypes and calls.
    "return ¦x + x.T": "do not broadcast",
    "return ¦x @ x": "transpose one with .T",
    "return ¦x.reshape(5, -1)": "keep its 24 elements",
    "return ¦x.sum(axis=2)": "use -2 to 1",
    "return ¦x.sum(dim=1)": "call it as sum(x, axis=None",
    "return ¦exp()": "call it as exp(x)",
    "return ¦max(x, 0)": "write maximum(x, n), or max(x, axis=n)",
    "return ¦x[:0].max()": "test the size first",
    "¦a, b, c = x.shape": "has 2 values, for 3 names",
    "return compute(x.shape, ¦lambda i: 0)": "one index for each axis",
    "return ¦compute((4,), lambda i: x[i])": "must give one element",
    "return ¦compute((4 / 2,), lambda i: 0)": "divide with //",
    "return ¦zeros(k[0])": "depends on the data",
    "return ¦x & 1": "cast to an integer",
    "return ¦k + 2 ** 40": "cast to a wider dtype",
    "return ¦k ** -1": "cast the base to a float",
    "return ¦x.astype('complex64')": "is no dtype",
    "return x * (¦1 // 0)": "divides by zero",
    "return ¦x(0)": "index it with [ ]",
    "return ¦caffe.exp(x, scael=2)": "use scale",
    "return ¦caffe.exp(k)": "cast to one of",
    "return ¦caffe.upsample(x, scale=2)": "give four sizes",
    "return compute((4,), lambda i: ¦l2_loss(x[i]))": "call it outside compute",
    "return ¦onnx.Softmax(x, axis=7)": "check its inputs",
    "return ¦onnx.Softmax(x, axes=1)": "did you mean axis",
    "return ¦onnx.NonZero(x)": "not known when compiling",
    "return ¦onnx.RandomNormalLike(x)": "pass the random numbers as an input",
    # Statements.
    "if ¦x > 0:\n        return x": "use where",
    "¦x[0] = 1": "build a new one with compute",
    "y = x\n    y += 1\n    return ¦x": "write y = y + ...",
    "y = x.T[0]\n    y += 1\n    return ¦x": "write y = y + ...",
    "¦k += 0.5": "cannot hold",
    "items = []\n    if v[0] > 0:\n        ¦items.append(1)": "make a new one",
    "if v[0] > 0:\n        y = x\n    return ¦y": "give it a value before the if",
    "return ¦x if v[0] > 0 else v": "one shape on both sides",
    "¦assert x.ndim == 3, f'{x.shape} is no batch'": "(4, 6) is no batch",
    "¦assert x.ndim == 3": "x.ndim == 3 does not hold",
    "if len(v) != 2:\n        ¦raise ValueError('give a pair')": "give a pair",
    "¦assert v[0] > 0": "a library cannot raise",
    "¦x + 1": "return a tensor",
    "¦return 'x'": "return a tensor",
}
SOURCES = {f"def f(x, v, k):\n    {body}\n": words for body, words in BODIES.items()} | {
    "¦": "there is no function",
    "¦import numpy as np\ndef f(x, v, k): return x": "imports are not allowed",
    "def f(x, v, k): return x\n¦print(f)": "move or remove this",
    "@¦cache\ndef f(x, v, k): return x": "the only decorator is maps",
    "def f(x, v, k, **¦rest): return x": "name each attr",
    "def f(x, v, k, *, ¦n: int = 'a'): return x": "must be int",
    "def g(x): return f(x, x, x)\ndef f(x, v, k): return ¦g(x)": "recursion is not allowed",
    "def g(x):\n  return ¦x[9]\ndef f(x, v, k):\n  return g(x)": "called from line 4",
    "\n    def f(x, v, k):\n        return ¦y\n": "is not defined",
    "def f(x, v, k):\r\n\t'''Doc.'''\r\n\r\n\treturn ¦y\r\n": "is not defined",
    "def f(x, v, k):\n    return x¦\0": "save the source as UTF-8",
    "def f(x, v, k):\n    return x ¦\N{MULTIPLICATION SIGN} 2": "U+00D7",
    "¦def f(x, v, k): return x  # " + "-" * 2**16: "pass tables as inputs",
}
# Where these run out of room is not worth fixing in a test.
EXCESSES = {
    "brackets": "return " + "(" * 5000 + "x" + ")" * 5000,
    "signs": "return " + "-" * 20_000 + "x",
    "terms": "return x" + " + x" * 10_000,
    "attributes": "return x" + ".T" * 20_000,
    "lambdas": "return " + "lambda: " * 5000 + "x",
    "conditions": "return x if " + " and ".join(["v[0] > 0"] * 4000) + " else x",
    "digits": "return " + "9" * 60_000,
    "turns": "for i in range(10 ** 9):\n        pass",
    "tensors": "for i in range(3000):\n        x = x + 1\n    return x",
    "pairs": "t = (1, 1)\n    for _ in range(99):\n        t = (t, t)\n    return x * (t == t)",
    "lists": "t = [1]\n    for _ in range(15):\n        t = [t, t, t]\n    return array(t)",
    "a list in itself": "t = []\n    t.append(t)\n    return x * (t == t)",
    "calls": "".join(f"g{n + 1} = lambda z: g{n}(z) + g{n}(z) + g{n}(z)\n    " for n in range(20))
    + "g0 = abs\n    return g20(1)",
    "zips": "z = range(9)\n    for _ in range(99):\n        z = zip(z, z)\n    return len(list(z))",
    "proofs": "for n in range(9999):\n        compute((1000, 1000), lambda i, j: v[(i * j + n) - (i * j + n) // 6 * 6])",
}


def refusal(source):
    with pytest.raises(InputError) as caught:
        traced(source, INPUTS)
    error, details = caught.value, caught.value.details
    assert error.message.startswith(f"source, line {details['line']}, column {details['column']}: ")
    return error


@pytest.mark.parametrize("marked", SOURCES, ids=lambda source: ascii(source.removeprefix("def f(x, v, k):")[:70]))
def test_a_refusal_gives_the_place_and_the_fix(marked):
    error, before = refusal(marked.replace("¦", "")), marked.partition("¦")[0].split("\n")
    assert SOURCES[marked] in error.message
    assert (error.details["line"], error.details["column"]) == (len(before), len(before[-1]) + 1)


@pytest.mark.parametrize("name", EXCESSES)
def test_an_excess_is_refused(name, monkeypatch):
    monkeypatch.setattr("ops.dsl.builder.MAX_STEPS", 5000)
    assert len(refusal(f"def f(x, v, k):\n    {EXCESSES[name]}\n").message) < 500


@pytest.mark.parametrize(
    "index",
    [
        "big[i - j] if j <= i else 0",
        "big[i + j - 3000] if 3000 <= i + j < 7000 else 0",
        "big[i - 1] if i != 0 else 0",
        "big[2 * i + j] if not (i >= 1000 or j > 1999) else 0",
        "big[(i + j) // 2] + big[min(i * j, 3999)] + big[(i * j) % 4000] + big[abs(i - j)] + big[i & j]",
        "big[i - j if i > j else j - i]",
    ],
)
def test_a_proof_needs_no_search(index):
    program = traced(f"def f(big): return compute((4000, 4000), lambda i, j: {index})", [{"shape": [4000]}])
    assert program.outputs[0].shape == (4000, 4000)
