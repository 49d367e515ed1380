"""Register one mapping under both of an op's spellings.

Paddle 3 lists an op's operands by position, and passes shapes and axes as operands too. A .pdmodel has named slots,
and often three ways to give one such operand: a list of tensors, one tensor, or an attribute.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from opforge.plugin import Function
from workers.converters.paddle.bfloat16 import in_float32
from workers.registry import registry

PIR_PREFIX = "pd_op."
COMMON_RENAMES = {"data_layout": "data_format", "keep_dim": "keepdim", "keepdims": "keepdim"}

# Of Paddle: major and minor.
Version = tuple[int, int]


@dataclass(frozen=True)
class Spelling:
    # The mapping's positional parameters. Each has the slots and attributes of a .pdmodel that give it, best first.
    operands: Mapping[str, list[str]]
    outputs: list[str]
    renames: Mapping[str, str]
    # Where Paddle's kernel has changed, the mapping names `saved_by`, and is given the file's `Version`.
    is_versioned: bool = False


SPELLINGS: dict[str, Spelling] = {}


def maps(
    new: str,
    old: str | None = None,
    *,
    inputs: str = "X",
    outputs: str = "Out",
    renames: Mapping[str, str] | None = None,
    ignores: Iterable[str] = (),
    takes_dead: bool = False,
    moves: bool = False,
    promotes: bool = False,
) -> Callable[[Function], Function]:
    """`new` lists the op's names in Paddle 3, and `old` those in a .pdmodel if they differ.

    `inputs` and `outputs` list the slots of a .pdmodel, as in "X ShapeTensor*|Shape", where a star marks a list.
    An op that only `moves` elements takes bfloat16 as it is, and so does control flow. One that `promotes` gives the
    widest of its operands' dtypes.
    """
    types = [*(PIR_PREFIX + name for name in new.split()), *(new if old is None else old).split()]

    def register(function: Function) -> Function:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        slots = dict(zip(names, (word.split("|") for word in inputs.split()), strict=False))
        operands = {name: [*slots.get(name, ()), name] for name in names}
        is_versioned = any(each.name == "saved_by" for each in parameters)
        spelling = Spelling(operands, outputs.split(), COMMON_RENAMES | dict(renames or {}), is_versioned)
        SPELLINGS.update(dict.fromkeys(types, spelling))
        mapping = function if moves or takes_dead else in_float32(function, names, promotes)
        registry.maps("paddle", *types, ignores=ignores, takes_dead=takes_dead)(mapping)
        return function

    return register
