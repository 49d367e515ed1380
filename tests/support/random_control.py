"""Random nests of branches and loops around a few ops, on matrices of one shape."""

import random
from itertools import count

import numpy as np

from tests.support.building import parse_model

SHAPE = "float[6,24]"
# Each takes two matrices, and keeps its values near 1.
OPS = (
    "{t} = MatMul({a}, w) {y} = Tanh({t})",
    "{t} = Add({a}, {b}) {y} = Sin({t})",
    "{t} = Mul({a}, {b}) {y} = Softmax({t})",
    "{t} = Concat<axis=1>({a}, {b}) {y} = MatMul({t}, narrow)",
    "{t} = Transpose({a}) {y} = Reshape({t}, shape)",
    "{t} = Pad({a}, pads) {y} = Slice({t}, starts, ends)",
    "{y} = Identity({a})",
    "{y} = Identity(fixed)",
)


class _Writer:
    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), count()

    def names(self, number):
        return [f"t{next(self._numbers)}" for _ in range(number)]

    def block(self, known, depth, result_count):
        """Its nodes, and the names of its results."""
        known, nodes = list(known), []
        for _ in range(self.random.randint(1, 4)):
            write = self.random.choice([self.op, self.op, self.branch, self.loop] if depth else [self.op])
            text, made = write(known, depth - 1)
            nodes.append(text)
            known += made
        results = self.names(result_count)
        copies = (f"{name} = Identity({self.random.choice(known[-4:])})" for name in results)
        return " ".join([*nodes, *copies]), results

    def op(self, known, _):
        (t, y), (a, b) = self.names(2), self.random.choices(known, k=2)
        return self.random.choice(OPS).format(t=t, y=y, a=a, b=b), [y]

    def flag(self):
        """Of the inputs alone, so that no rounding tips it."""
        return f"flag{self.random.randrange(3)}"

    def branch(self, known, depth):
        made, sides = self.names(self.random.randint(1, 2)), []
        for side in ("then", "else"):
            text, results = self.block(known, depth, len(made))
            sides.append(f"{side}_branch = b () => ({', '.join(f'{SHAPE} {x}' for x in results)}) {{ {text} }}")
        return f"{', '.join(made)} = If<{', '.join(sides)}>({self.flag()})", made

    def loop(self, known, depth):
        size = self.random.randint(1, 3)
        states, lasts, (number, going, more, rows, total, scaled) = self.names(size), self.names(size), self.names(6)
        text, results = self.block([*known, *states], depth, size + 1)
        trip_count, starts, test = self.random.choice(
            [
                ("many", '""', f"Identity({going})"),
                ("few", "yes", f"Identity({going})"),
                ("passes", '""', f"Identity({going})"),
                ('""', "yes", f"Less({number}, passes)"),
                ("many", "yes", f"Less({number}, passes)"),
            ]
        )
        takes, gives = (", ".join(f"{SHAPE} {x}" for x in side) for side in (states, results))
        body = f"b (int64 {number}, bool {going}, {takes}) => (bool {more}, {gives}) {{ {more} = {test} {text} }}"
        operands = ", ".join([trip_count, starts, *self.random.choices(known, k=size)])
        summed = f"{total} = ReduceMax<keepdims=0>({rows}, zero) {scaled} = Sin({total})"
        return f"{', '.join([*lasts, rows])} = Loop<body = {body}>({operands}) {summed}", [*lasts, scaled]


def random_control(seed):
    """A model, and the inputs of several runs."""
    text, results = _Writer(seed).block(["x"], 2, 2)
    draw = np.random.default_rng(seed)
    weights = {
        name: draw.normal(0, 0.1, shape).astype("float32")
        for name, shape in {"w": (24, 24), "narrow": (48, 24), "fixed": (6, 24)}.items()
    }
    settings = {"shape": [6, 24], "pads": [1, 2, 0, 0], "starts": [0, 0], "ends": [6, 24], "zero": [0]}
    ports = f"({SHAPE} x, int64 passes, bool flag0, bool flag1, bool flag2) => ({', '.join(results)})"
    model = parse_model(f"g {ports} {{ {text} }}", many=17, few=2, yes=np.True_, **weights, **settings)
    runs = [
        (draw.normal(size=(6, 24)).astype("float32"), np.array(passes), *map(np.array, draw.random(3) < 0.5))
        for passes in (5, 1, 3, 2)
    ]
    return model, runs
