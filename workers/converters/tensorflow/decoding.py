"""From a recogniser's scores to its labels."""

from workers.converters.tensorflow import maps
from workers.converters.tensorflow.operands import positions, size_of, sliced, vector
from workers.graph.builder import GraphBuilder, Value


@maps("CTCGreedyDecoder")
def greedy_ctc(
    g: GraphBuilder, scores: Value, lengths: Value, *, merge_repeated: bool = False, blank_index: int = -1
) -> list[Value]:
    """From [steps, batch, classes] to a sparse tensor's indices, values and shape, and each path's cost."""
    scores = g.Transpose(scores, perm=[1, 0, 2])
    labels = g.ArgMax(scores, axis=2, keepdims=0)
    is_within = g.Less(positions(g, size_of(g, scores, 1)), g.Unsqueeze(g.cast(lengths, "int64"), [1]))
    blank = size_of(g, scores, 2) + blank_index if blank_index < 0 else blank_index
    is_kept = g.And(is_within, g.Not(g.Equal(labels, blank)))
    if merge_repeated:
        earlier = sliced(g, g.Pad(labels, [0, 1, 0, 0], -1), [0], [-1], [1])
        is_kept = g.And(is_kept, g.Not(g.Equal(labels, earlier)))
    counts = g.CumSum(g.cast(is_kept, "int64"), 1)
    kept = g.Transpose(g.NonZero(is_kept), perm=[1, 0])
    indices = g.Concat(g.Gather(kept, [0], axis=1), g.Unsqueeze(g.GatherND(counts, kept) - 1, [1]), axis=1)
    # The minimum changes nothing, and shows a native build the largest size.
    shape = vector(g, [size_of(g, scores, 0), g.Min(g.ReduceMax(counts, keepdims=0), size_of(g, scores, 1))])
    cost = -g.ReduceSum(g.Where(is_within, g.ReduceMax(scores, [2], keepdims=0), 0), [1])
    return [indices, g.GatherND(labels, kept), shape, cost]
