from tests.support.building import values
from tests.support.passes import compiled_to
from tests.support.quantized import GRIDS, VNNI


def test_layers_of_one_shape_share_a_kernel_whatever_their_grids(forge):
    text = """g (uint8[8, 32] x) => (y) {
        a = QLinearMatMul(x, s, z, v, t, none, s, other)
        y = QLinearMatMul(a, s, other, w, fine, none, t, z)
    }"""
    v, w = (values((32, 32), "int8", seed) for seed in (1, 2))
    constants = GRIDS | {"v": v, "w": w, "none": v[0, 0] * 0, "other": GRIDS["z"] + 5, "fine": GRIDS["t"] / 7}
    (variant,) = compiled_to(forge, "generate-code", text, target=VNNI, **constants).variants
    first, second = variant.program.steps
    assert first.symbol == second.symbol
