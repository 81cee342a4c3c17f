"""Makes `save_pretrained` collective on a split model, on the models inside it and on those around it."""

import functools
import gc
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from hyper_parallel.distributed.checkpoint.pretrained_saving import save_pretrained
from hyper_parallel.distributed.common.state import state_of

_METHOD = "save_pretrained"


def make_exports_collective(model: nn.Module) -> None:
    for part in (*model.modules(), *_earlier_wrappers(model)):
        _override(part)
    _watch_for_wrappers()


def _override(module: nn.Module) -> None:
    if hasattr(type(module), _METHOD):
        vars(module)[_METHOD] = functools.partial(_save_pretrained, module)


def _save_pretrained(model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
    """Under transformers' name for the folder."""
    save_pretrained(model, save_directory, *args, **kwargs)


@functools.cache
def _watch_for_wrappers() -> None:
    """A wrapper such as peft's has a `save_pretrained` of its own, which never calls the model's."""
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if hasattr(type(parent), _METHOD) and child is not None and state_of(child):
        _override(parent)


def _earlier_wrappers(model: nn.Module) -> list[nn.Module]:
    """peft marks the model that it wraps, but a module has no link to its parents."""
    if not hasattr(model, "peft_config"):
        return []
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    return [each for each in modules if hasattr(type(each), _METHOD) and model in each.modules()]
