"""transformers recomputes a checkpointed layer by its class's `forward`, without the layer's hooks.

It has no public way into that second run, so this wraps the private function that it checkpoints with.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

# Gets the keywords of the layer's call.
Context = Callable[[Mapping[str, Any]], AbstractContextManager[Any]]
_FUNCTION, _CONTEXTS = "_gradient_checkpointing_func", "_hyper_parallel_recomputed_in"


def recompute_in(layer: nn.Module, key: Hashable, context: Context) -> None:
    """Both runs of a checkpointed `layer` are inside `context`. It replaces an earlier one of this `key`."""
    if not hasattr(layer, "gradient_checkpointing"):
        return
    if _CONTEXTS not in vars(layer):
        layer.register_forward_pre_hook(_wrap_the_function)
    vars(layer).setdefault(_CONTEXTS, {})[key] = context


def _wrap_the_function(layer: nn.Module, _: Any) -> None:
    """Before each call, since turning checkpointing on sets it anew."""
    if (function := vars(layer).get(_FUNCTION)) and not isinstance(function, _Checkpoint):
        vars(layer)[_FUNCTION] = _Checkpoint(function, vars(layer)[_CONTEXTS])


@dataclass
class _Checkpoint:
    checkpoint: Callable[..., Any]
    contexts: dict[Hashable, Context]

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.checkpoint(partial(self._run, forward), *args, **kwargs)

    def _run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for context in self.contexts.values():
                stack.enter_context(context(getattr(forward, "keywords", kwargs)))
            return forward(*args, **kwargs)
