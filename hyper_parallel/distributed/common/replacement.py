"""What a function that replaces modules is given, and how it is marked."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from torch import nn

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])
GIVEN = ("module", "module_fqn", "context")
MARK = "_hyper_parallel_only_rearranges"


@dataclass(frozen=True)
class ReplacementContext:
    """The whole model's `config`, and the size of each axis and option: `sizes["tp"]`, `sizes["ep"]`."""

    config: Any
    sizes: Mapping[str, int]

    def has(self, axis: str | None) -> bool:
        return axis is None or self.sizes.get(axis, 1) > 1


@overload
def module_replacement(factory: Factory, /) -> Factory: ...
@overload
def module_replacement(*, only_rearranges: bool = False) -> Callable[[Factory], Factory]: ...
def module_replacement(factory: Any = None, /, *, only_rearranges: bool = False) -> Any:
    """Marks a function that a recipe's `replace_module` may name.

    It gets the keywords `module`, `module_fqn` and `context`, and the recipe's arguments. It returns a new
    module, and leaves `module` as it is. `only_rearranges` promises that it runs on the meta device and
    changes no weight's value, so that `from_pretrained` can read just a rank's shards.
    """

    def mark(function: Any) -> Any:
        try:
            inspect.signature(function).bind_partial(**dict.fromkeys(GIVEN))
        except TypeError as error:
            raise ValueError(
                f"factory={function!r} must take the keywords {', '.join(GIVEN)}: {error}"
            ) from None
        setattr(function, MARK, only_rearranges)
        return function

    return mark if factory is None else mark(factory)
