"""A model's inputs and outputs, as the request wants them."""

import json

from opforge.errors import invalid
from workers.converters.model import Model


def require_static_inputs(model: Model) -> None:
    for name, tensor in model.inputs.items():
        if tensor.shape is None or None in tensor.shape:
            sizes = tensor.shape or ()
            guess = [size or (1 if axis == 0 else 224) for axis, size in enumerate(sizes)] or [1, 3, 224, 224]
            fault = f"the open dimension {sizes.index(None)}" if sizes else "no shape"
            example = json.dumps([{"name": name, "shape": guess}])
            problem = f'input "{name}" has {fault}; give its shape, for example "inputs": {example}'
            raise invalid("open_shape", "options.inputs", problem)
