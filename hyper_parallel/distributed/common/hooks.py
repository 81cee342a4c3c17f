"""The hooks on a module or a weight. torch has no public way to list them."""

from torch import Tensor, nn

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


def has_gradient_hooks(weight: Tensor) -> bool:
    """From `register_hook`. Our own don't count."""
    return any(
        not str(getattr(hook, "__module__", "")).startswith("hyper_parallel.")
        for hook in (weight._backward_hooks or {}).values()
    )


def has_any_hooks(weight: Tensor) -> bool:
    return has_gradient_hooks(weight) or bool(weight._post_accumulate_grad_hooks)


def keep_recorded_outputs(model: nn.Module, name: str, replacement: nn.Module) -> None:
    """transformers collects attention weights and router logits by hooks on the classes that it knows."""
    from transformers import PreTrainedModel  # here, since it imports all of the modeling code
    from transformers.utils.output_capturing import maybe_install_capturing_hooks

    path = name.split(".")
    owners = (model.get_submodule(".".join(path[:length])) for length in reversed(range(len(path))))
    if owner := next((each for each in owners if isinstance(each, PreTrainedModel)), None):
        maybe_install_capturing_hooks(owner)
    for hook in model.get_submodule(name)._forward_hooks.values():
        replacement.register_forward_hook(hook)


def keep_recording_outputs(model: nn.Module) -> None:
    """transformers looks up by a model's class which outputs to collect, and `fully_shard` changes that."""
    from transformers import PreTrainedModel
    from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

    if isinstance(model, PreTrainedModel):
        _CAN_RECORD_REGISTRY[model] = model._can_record_outputs
