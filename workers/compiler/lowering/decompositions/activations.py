"""The activations that recurrent and fused nodes name in their attributes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.library.onnx import unsupported
from workers.compiler.lowering.decompositions.blocks import like, scaled
from workers.compiler.lowering.nodes import Lowering

Activation = Callable[[Tensor], Tensor]

# Each with the defaults of its parameters. None is where runtimes disagree, so the model must say.
PARAMETERS: dict[str, dict[str, float | None]] = {
    "Affine": {"alpha": None, "beta": None},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ScaledTanh": {"alpha": None, "beta": None},
    "ThresholdedRelu": {"alpha": None},
    **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
}
SPELLINGS = {name.lower(): name for name in PARAMETERS}


def named_activations(
    g: Lowering, names: Sequence[str], alphas: Sequence[float] = (), betas: Sequence[float] = ()
) -> list[Activation]:
    """Each takes the next alpha and beta only if it has such a parameter."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    return [_activation(g, name, given) for name in names]


def _activation(g: Lowering, spelling: str, given: dict[str, Iterator[float]]) -> Activation:
    name = SPELLINGS.get(spelling.lower())
    if name is None:
        raise unsupported(f'the activation "{spelling}"')
    parameters = {key: next(given[key], default) for key, default in PARAMETERS[name].items()}
    for key, value in parameters.items():
        if value is None:
            raise InputError("bad_attr", f'the activation "{name}" has no default {key}; add "activation_{key}"')
    if name in COMPOSED:
        return partial(COMPOSED[name], g, **parameters)
    return partial(g.op, name, **parameters)


COMPOSED: dict[str, Callable[..., Tensor]] = {
    "Affine": lambda g, x, alpha, beta: g.Add(scaled(g, x, alpha), like(x, beta)),
    "ScaledTanh": lambda g, x, alpha, beta: scaled(g, g.Tanh(scaled(g, x, beta)), alpha),
}
