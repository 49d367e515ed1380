"""Stand-in models and dictionaries for the document steps, under the names that PaddleCV's configs have."""

import numpy as np
from tokenizers import Padding, Tokenizer, Truncation, models, pre_tokenizers

from tests.workers.pipelines.loading import model_bytes

TOKENS = ["<thead>", "</thead>", "<tr>", "</tr>", "<td>", "</td>", "<td", ">", ' colspan="2"', ' rowspan="2"']
MERGED = [*(each for each in TOKENS if each != "<td>"), "<td></td>"]
TABLE_DICTIONARY = "\r\n".join(TOKENS).encode()
# One wide cell over two.
STRUCTURE = ["<tr>", "<td", ' colspan="2"', ">", "</td>", "</tr>", "<tr>", "<td></td>", "<td></td>", "</tr>"]
CELLS = [[0, 0, 1, 0.5], [0, 0.5, 0.5, 1], [0.5, 0.5, 1, 1]]

CLASSES = b"OTHER\nQUESTION\nANSWER\nHEADER\n"
WORDS = ["<unk>", "<pad>", "name", "age", "ada", "36", "form"]
# The tag that the stand-in gives each word: O, and then B and I of each class.
TAGS = [0, 0, 1, 2, 3, 4, 5]


def table_outputs(structure=STRUCTURE, cells=CELLS, length=16):
    """Boxes and scores, as SLANet gives them."""
    classes = [1 + MERGED.index(token) for token in structure] + [len(MERGED) + 1] * (length - len(structure))
    boxes = np.zeros((1, length, len(cells[0])), "float32")
    boxes[0, [n for n, token in enumerate(structure) if token.startswith("<td")]] = cells
    return [boxes, np.eye(len(MERGED) + 2, dtype="float32")[None, classes] * 0.75]


def constant_model(shape, *arrays):
    """It gives these arrays for any image of that shape."""
    outputs = ", ".join(f"float{list(array.shape)} y{n}" for n, array in enumerate(arrays))
    sums = "\n".join(f"y{n} = Add(c{n}, nothing)" for n in range(len(arrays)))
    graph = f"""constant (float[{shape}] x) => ({outputs}) {{
        mean = ReduceMean<keepdims = 0>(x)
        nothing = Mul(mean, zero)
        {sums} }}"""
    return model_bytes(graph, zero=np.float32(0), **{f"c{n}": each.astype("float32") for n, each in enumerate(arrays)})


def tokenizer_bytes(words=WORDS):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    # Some published files have both, and neither may apply to a line.
    tokenizer.truncation, tokenizer.padding = Truncation(max_length=1), Padding(length=3)
    return tokenizer.to_str().encode()


def _token_inputs(length, names):
    shapes = dict.fromkeys(names, f"N, {length}") | dict.fromkeys(("x1", "bbox"), f"N, {length}, 4")
    return ", ".join(f"int64[{shapes[name]}] {name}" for name in names)


def class_model(length, names=("x0", "x1", "x2", "x3")):
    ids = "input_ids" if "input_ids" in names else names[0]
    graph = f"ser ({_token_inputs(length, names)}) => (float[N, {length}, 7] y) {{ y = Gather(tags, {ids}) }}"
    return model_bytes(graph, tags=np.eye(7, dtype="float32")[TAGS])


def link_model(length):
    """It keeps every pair that it is given."""
    inputs = _token_inputs(length, ("x0", "x1", "x2", "x3"))
    graph = f"""re ({inputs}, int64[N, {length + 1}, 3] x4, int64[N, R, 2] x5) => (int64[N, R, 7, 2] y) {{
        y = Gather<axis = 2>(x5, columns) }}"""
    return model_bytes(graph, columns=np.array([[0, 0]] * 3 + [[1, 1]] * 4))
