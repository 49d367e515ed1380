"""TensorFlow Lite (LiteRT) models.

A mapping's keywords are the fields of its op's options, and `output_dtype`, which is its last output's.
"""

from functools import partial

from workers.registry import registry

maps = partial(registry.maps, "tflite")
