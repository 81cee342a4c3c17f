"""Finds the hooks that a user has put on a model. torch has no public way to list them."""

from torch import nn

_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def hooked_modules(model: nn.Module) -> list[str]:
    """transformers' own hooks don't count, since it installs them again where it needs them."""
    return [
        name or type(module).__name__
        for name, module in model.named_modules()
        if any(
            not str(getattr(hook, "__module__", "")).startswith("transformers.")
            for table in _TABLES
            for hook in getattr(module, table).values()
        )
    ]
