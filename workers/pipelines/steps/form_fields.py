"""Key information: `PPStructureKieSerOp` classes a form's lines, and `PPStructureKieReOp` links them."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from pydantic import NonNegativeInt

from opforge.errors import InputError
from opforge.steps import Model, Sample
from workers.pipelines.registry import registry
from workers.pipelines.steps.form_tokens import NO_CLASS, STEP, Chunk, Classes, chunks_of, infer_on
from workers.pipelines.steps.pixels import single_output
from workers.pipelines.steps.text_lines import check_parallel

LINK_STEP = "PPStructureKieReOp"
LINE_KEYS, LINK_KEYS = ("pred_id", "pred", "dt_polys", "rec_text", "inputs"), ("head", "tail")
HEADER, QUESTION, ANSWER = range(3)
# A relation is 7 pairs of numbers. These pairs start with the numbers of its two entities.
RELATION_SHAPE, HEAD_ROW, TAIL_ROW = (7, 2), 0, 3


@registry.step(STEP, kind="model", writes=LINE_KEYS, crops="gathers")
def class_lines(
    model: Model,
    image: np.ndarray,
    dt_polys: Sequence[Any],
    rec_text: Sequence[str],
    *,
    use_visual_backbone: bool = False,
) -> dict[str, Any]:
    """The class of each line of a form, such as QUESTION or ANSWER. The lines come in the order that the model read."""
    sample, parts = model.preprocess(image, dt_polys=dt_polys, rec_text=rec_text), []
    for lines, chunk in chunks_of(sample, use_visual_backbone):
        own = Sample(sample.image, image, sample.facts | {"lines": lines, "chunk": chunk})
        parts.append(model.postprocess(infer_on(model, chunk.tensors), own))
    return {key: [each for part in parts for each in part[key]] for key in LINE_KEYS}


@registry.postprocess("VQASerTokenLayoutLMPostProcess", writes=LINE_KEYS, step=STEP)
def vote_classes(outputs: list[np.ndarray], sample: Sample, *, class_path: Classes) -> dict[str, Any]:
    """The class that most of a line's tokens have. Its `pred_id` is that of its B tag, and 0 is no class."""
    lines, chunk = sample.facts["lines"], sample.facts["chunk"]
    scores = single_output(outputs, 0, (3,), "a score for each token and tag")
    if len(scores) < sample.facts["max_seq_len"]:
        problem = f"the model scores {len(scores)} tokens, and was given {sample.facts['max_seq_len']}"
        raise InputError("wrong_model", f"{problem}; check this step's model_path")
    if scores.shape[1] != 2 * len(class_path) + 1:
        problem = f"the model has {scores.shape[1]} tags, and class_path gives {2 * len(class_path) + 1}"
        raise InputError("wrong_labels", f"{problem}; upload this model's own list of classes")
    # The tags are O, and then B and I of each class.
    classes, names = (scores.argmax(axis=1) + 1) // 2, [NO_CLASS, *class_path]
    votes = [int(np.bincount(classes[start:end], minlength=1).argmax()) for start, end in chunk.spans]
    return {
        "pred_id": [max(2 * vote - 1, 0) for vote in votes],
        "pred": [names[vote] for vote in votes],
        "dt_polys": [line.outline for line in lines],
        "rec_text": [line.text for line in lines],
        "inputs": [chunk],
    }


@registry.step(LINK_STEP, kind="model", writes=LINK_KEYS)
def link_lines(
    model: Model,
    image: np.ndarray,
    pred_id: Sequence[int],
    pred: Sequence[str],
    dt_polys: Sequence[Any],
    rec_text: Sequence[str],
    inputs: Sequence[Chunk],
    *,
    use_visual_backbone: bool = False,
) -> dict[str, Any]:
    """Pairs of a question, in `head`, and its answer, in `tail`."""
    if not isinstance(inputs, list) or not all(isinstance(chunk, Chunk) for chunk in inputs):
        raise InputError("bad_config", f"inputs is not that of a {STEP}; check the order of this step's Inputs")
    spans = [span for chunk in inputs for span in chunk.spans]
    check_parallel(pred=pred, dt_polys=dt_polys, rec_text=rec_text, inputs=spans)
    lines = ({"dt_polys": dt_polys[n], "rec_text": rec_text[n], "pred": pred[n]} for n in range(len(pred)))
    parts = []
    for chunk in inputs:
        if use_visual_backbone and "image" not in chunk.tensors:
            raise InputError("bad_config", f"inputs has no image; set use_visual_backbone in the {STEP} too")
        sample = model.preprocess(image, chunk=chunk, lines=[next(lines) for _ in chunk.spans])
        if "pairs" not in sample.facts:
            raise InputError("bad_config", "PreProcess makes no entities; add ReInput")
        # Given no pair to judge, the model makes one up.
        if sample.facts["pairs"]:
            tensors = {name: each for name, each in chunk.tensors.items() if use_visual_backbone or name != "image"}
            parts.append(model.postprocess(infer_on(model, tensors | sample.facts["tensors"]), sample))
    return {key: [each for part in parts for each in part[key]] for key in LINK_KEYS}


@registry.preprocess("ReInput", step=LINK_STEP)
def list_entities(sample: Sample, *, entities_labels: dict[str, NonNegativeInt] | None = None) -> np.ndarray:
    """The lines that have a class, and each pair of a question (label 1) and an answer (label 2) among them."""
    labels = entities_labels or {"HEADER": HEADER, "QUESTION": QUESTION, "ANSWER": ANSWER}
    chunk, entities, rows = sample.facts["chunk"], [], []
    for line, span in zip(sample.facts["lines"], chunk.spans, strict=True):
        if line["pred"] in labels:
            entities.append(line)
            rows.append((*span, labels[line["pred"]]))
        elif line["pred"] != NO_CLASS:
            raise InputError("wrong_labels", f'entities_labels has no class "{line["pred"]}"; add it')
    questions, answers = ([n for n, row in enumerate(rows) if row[2] == label] for label in (QUESTION, ANSWER))
    pairs, length = list(product(questions, answers)), len(chunk.tensors["input_ids"])
    tensors = {"entities": _counted(rows, length, 3), "relations": _counted(pairs, len(pairs), 2)}
    sample.facts |= {"entities": entities, "pairs": set(pairs), "tensors": tensors}
    return sample.image


def _counted(rows: Sequence[Sequence[int]], room: int, columns: int) -> np.ndarray:
    """Their count comes first, and -1 fills the rest."""
    return np.array([[len(rows)] * columns, *rows, *[[-1] * columns] * (room - len(rows))], "int64")


@registry.postprocess("VQAReTokenLayoutLMPostProcess", writes=LINK_KEYS, step=LINK_STEP)
def read_links(outputs: list[np.ndarray], sample: Sample) -> dict[str, Any]:
    """The pairs that the model kept. An answer has only the first of its questions."""
    found = [each[0].astype(int) for each in outputs if each.shape[2:] == RELATION_SHAPE and each.size]
    if not found:
        problem = f"the model gives the shapes {[list(each.shape) for each in outputs]}, and none is [1, n, 7, 2]"
        raise InputError("wrong_model", f"{problem}; check this step's model_path")
    relations, entities, heads = found[-1], sample.facts["entities"], dict[int, int]()
    for head, tail in relations[1 : max(relations[0, 0, 0], 0) + 1, [HEAD_ROW, TAIL_ROW], 0].tolist():
        if (head, tail) in sample.facts["pairs"]:
            heads.setdefault(tail, head)
    return {"head": [entities[n] for n in heads.values()], "tail": [entities[n] for n in heads]}
