"""Layers whose tensors would leave the cache are computed tile by tile."""

import numpy as np

from tests.support.passes import module_after, names


def bottleneck(forge, last, side, outputs="y"):
    text = f"g (float[1,16,{side},{side}] x) => ({outputs}) {{ c = Conv(x, v) r = Relu(c) y = Conv(r, w) }}"
    return module_after(forge, last, text, v=(128, 16, 1, 1), w=(16, 128, 1, 1))


def test_the_tiles_cover_the_last_stage_once(forge):
    (group,) = bottleneck(forge, "tile-and-fuse", 112).tile_groups
    counts = np.zeros(group.stages[-1].shape, int)
    for tile in group.tiles:
        counts[tuple(slice(*span) for span in tile)] += 1
    assert (names(group.stages)[:2], counts.min(), counts.max()) == (["r", "y"], 1, 1)


def test_a_tile_has_a_buffer_of_its_own_that_fits_the_cache(forge):
    module = bottleneck(forge, "lower-to-loops", 112)
    buffers = [task[0].nests[0].output.buffer for task in module.regions[0]]
    assert len(set(buffers)) == len(buffers) > 1
    assert max(buffer.nbytes for buffer in buffers) < module.target.l2_bytes


def test_small_tensors_and_outputs_are_computed_whole(forge):
    assert bottleneck(forge, "tile-and-fuse", 8).tile_groups == []
    groups = bottleneck(forge, "tile-and-fuse", 112, "y, r").tile_groups
    assert not any(stage.stored for group in groups for stage in group.stages[:-1])


def test_a_row_major_output_does_not_cut_a_convolution_into_single_filters(forge):
    text = "g (float[1,3,224,224] x) => (y) { y = Conv<strides = [2, 2]>(x, w) }"
    groups = module_after(forge, "tile-and-fuse", text, w=(64, 3, 7, 7)).tile_groups
    assert not [tile for group in groups for tile in group.tiles if tile[1].size < 16]


def test_tiles_of_half_a_row_are_charged_for_the_rows_that_they_repeat(forge):
    text = """g (float[1,3,224,224] x) => (y) {
        c = Conv<strides = [2, 2], pads = [3, 3, 3, 3]>(x, v)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(c)
        y = Conv<pads = [1, 1, 1, 1]>(p, w)
    }"""
    groups = module_after(forge, "tile-and-fuse", text, v=(64, 3, 7, 7), w=(64, 64, 3, 3)).tile_groups
    # One row of the pool would take three of the convolution, where two are its share.
    assert all(tile[2].size > 1 for group in groups for tile in group.tiles)
