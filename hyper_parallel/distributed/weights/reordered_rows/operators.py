"""What torch's operators do with the rows of their operands."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# Without torch's `pointwise` tag, although no element's result depends on its place.
_ELEMENTWISE = frozenset(
    ["_to_copy", "alias", "copy", "detach", "equal", "fill", "lerp", "masked_fill", "zero"]
    + [f"{name}_like" for name in ("empty", "full", "ones", "rand", "randint", "randn", "zeros")]
    + ["bernoulli", "normal", "uniform"]
)
_REDUCTIONS = frozenset(["all", "amax", "amin", "any", "linalg_vector_norm", "max", "mean", "min", "sum"])


def ignores_row_order(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether reordering the rows of all operands alike only reorders those of the results."""
    name = _name(operator)
    if name in ("view", "new_empty", "new_full", "new_ones", "new_zeros"):
        return tuple(args[1]) == args[0].shape
    if torch.Tag.pointwise in operator.tags or name in _ELEMENTWISE or works_on_lists(operator, args):
        return True
    return name in _REDUCTIONS and _arguments(operator, args, kwargs).get("dim") in (None, [])


def works_on_lists(operator: Any, args: Sequence[Any]) -> bool:
    """The optimizers' operators, which take their lists index by index."""
    name = _name(operator)
    is_optimizers = name.startswith(("_foreach_", "_fused_", "_amp_foreach_")) and name != "_foreach_mm"
    return is_optimizers and isinstance(args[0], list | tuple)


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    given = _arguments(operator, args, kwargs)
    values: list[Any] = [given.get(name) for name, is_written in _parameters(operator).items() if is_written]
    return [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]


def _name(operator: Any) -> str:
    return operator.overloadpacket.__name__.removesuffix("_")


def _arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(_parameters(operator), args, strict=False), **kwargs)


@functools.cache
def _parameters(operator: Any) -> dict[str, bool]:
    """Whether each is written to."""
    return {each.name: each.is_write for each in operator._schema.arguments}
