"""TensorFlow's frozen graphs and SavedModels.

A mapping's keywords have TensorFlow's names and defaults, since a SavedModel leaves out attributes at their default.
"""

from functools import partial

from workers.registry import registry

maps = partial(registry.maps, "tensorflow")
