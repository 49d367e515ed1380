"""Ops that draw random numbers. They follow the seed that the artifact is given, and not TensorFlow's."""

from workers.converters.tensorflow import maps
from workers.converters.tensorflow.shapes import fill
from workers.graph.builder import GraphBuilder, Value

SEEDS = ("seed", "seed2")


@maps("RandomUniform", ignores=SEEDS)
def random_uniform(g: GraphBuilder, shape: Value, *, dtype: str = "float32") -> Value:
    return g.RandomUniformLike(fill(g, shape, g.constant(0, dtype)))


@maps("RandomStandardNormal", ignores=SEEDS)
def random_normal(g: GraphBuilder, shape: Value, *, dtype: str = "float32") -> Value:
    return g.RandomNormalLike(fill(g, shape, g.constant(0, dtype)))
