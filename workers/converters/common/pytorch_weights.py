"""Say how to export what PyTorch and transformers save. It is told by its name, and no pickle is loaded."""

import re

from opforge.plugin import Registry
from workers.converters.common.uploads import NOT_WEIGHTS, Uploads
from workers.graph.refusals import bad_file

WEIGHTS = re.compile(r"(\.(pt|pth|safetensors)|(^|/)pytorch_model[^/]*\.bin)$", re.I)
# The length of its JSON header, which may look like the start of a protobuf.
SAFETENSORS = re.compile(rb'.{4}\0{4}\{\s*"', re.S)
FROM_A_FOLDER = """has the weights of a Hugging Face model, and no graph. Export its folder on your machine:
    pip install torch transformers
    opforge convert FOLDER"""
FROM_PYTHON = """is a PyTorch checkpoint, and no exported graph. Make the model in Python, and run:
    model.load_state_dict({})
    opforge.Client().convert(model, example_inputs)
or save a .pt2, and send that:
    torch.export.save(torch.export.export(model.eval(), example_inputs), "model.pt2")"""


def refuse_pytorch_weights(uploads: Uploads, registry: Registry) -> None:
    """Unless they only lie beside a model, or are a model under such a name."""
    formats = registry.formats.values()
    if any(uploads.ending(*each.endings) for each in formats):
        return
    for name in filter(WEIGHTS.search, uploads.paths):
        uploads.check(name, NOT_WEIGHTS)
        head, file = uploads.head(name), name.rpartition("/")[2]
        is_safetensors = bool(SAFETENSORS.match(head))
        if not is_safetensors and any(each.signature and re.match(each.signature, head, re.S) for each in formats):
            continue
        if name.removesuffix(file) + "config.json" in uploads.paths:
            raise bad_file(name, FROM_A_FOLDER, "unsupported_format")
        load = f"safetensors.torch.load_file({file!r})" if is_safetensors else f"torch.load({file!r})"
        hint = "\nIf it is from a Hugging Face folder, run `opforge convert FOLDER`" * is_safetensors
        raise bad_file(name, FROM_PYTHON.format(load) + hint, "unsupported_format")
