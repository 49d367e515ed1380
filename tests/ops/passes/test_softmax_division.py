"""A softmax's division moves behind the product that it weighs."""

import pytest

from tests.support.passes import module_after


def attention(forge, last, axis=-1, outputs="y"):
    text = f"""g (float[2,32,16] q, float[2,16,32] k, float[2,32,16] v) => ({outputs}) {{
        s = MatMul(q, k) r = Relu(s) p = Softmax<axis={axis}>(r) y = MatMul(p, v) }}"""
    return module_after(forge, last, text)


def test_the_product_takes_undivided_weights_and_the_inverses_of_their_sums(forge):
    product = attention(forge, "delay-divisions").graph.calls[-1]
    assert [each.shape for each in product.inputs] == [(2, 32, 32), (2, 32, 16), (2, 32, 1)]


def test_only_the_scores_and_their_exponentials_are_stored_at_full_size(forge):
    def full_size(module):
        return sum(root.shape == (2, 32, 32) for root in module.roots)

    assert (full_size(attention(forge, "fuse")), full_size(attention(forge, "fuse", axis=1))) == (2, 3)


@pytest.mark.parametrize("options", [{"axis": 1}, {"outputs": "y, p"}])
def test_a_softmax_of_columns_or_with_another_reader_stays(forge, options):
    assert [len(call.inputs) for call in attention(forge, "delay-divisions", **options).graph.calls] == [2, 1, 1, 2]
