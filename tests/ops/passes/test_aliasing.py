"""Which stages are written in place, inside a padding or a concatenation."""

from tests.support.passes import module_after

WEIGHTS = {"v": (8, 8), "w": (8, 8)}


def places(module):
    return {piece.node: (alias.base.node, alias.corner) for piece, alias in module.aliases.items()}


def test_the_pieces_of_a_concatenation_lie_inside_it(forge):
    text = "g (float[4,8] x) => (y) { a = MatMul(x, v) b = MatMul(x, w) y = Concat<axis=1>(a, b) }"
    assert places(module_after(forge, "alias-buffers", text, **WEIGHTS)) == {"a": ("y", (0, 0)), "b": ("y", (0, 8))}


def test_a_piece_that_is_an_output_keeps_its_own_buffer(forge):
    text = "g (float[4,8] x) => (y, a) { a = MatMul(x, v) b = MatMul(x, w) y = Concat<axis=0>(a, b) }"
    assert places(module_after(forge, "alias-buffers", text, **WEIGHTS)) == {"b": ("y", (4, 0))}


def test_a_layer_writes_into_the_next_ones_padding(forge):
    text = "g (float[1,4,6,6] x) => (y) { c = Conv(x, v) r = Relu(c) y = Conv<pads=[1,2,1,2]>(r, w) }"
    module = module_after(forge, "alias-buffers", text, v=(8, 4, 1, 1), w=(4, 8, 3, 5))
    assert places(module) == {"r": ("y", (0, 0, 1, 2))}
