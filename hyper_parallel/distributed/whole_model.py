"""transformers' methods that would go wrong on a split model, made to work on all ranks together."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from hyper_parallel.distributed.checkpoint.pretrained_saving import save_pretrained
from hyper_parallel.distributed.shared_rng import shared_random_state


def make_methods_collective(model: nn.Module) -> None:
    for name, method in (("generate", _generate), ("save_pretrained", _save_pretrained)):
        if hasattr(model, name):
            vars(model)[name] = functools.partial(method, model)


def share_dropout_masks(model: nn.Module, modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, nn.Dropout):
            vars(module)["forward"] = functools.partial(_drop_alike, model, module)


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Left alone, ranks would sample different tokens and sum unrelated parts."""
    with shared_random_state(model):
        return type(model).generate(model, *args, **kwargs)


def _drop_alike(model: nn.Module, dropout: nn.Dropout, inputs: Tensor) -> Tensor:
    """With a mask of its own on each rank, the replicated weights would drift apart."""
    is_on = dropout.training and dropout.p
    with shared_random_state(model, ("cp", "tp")) if is_on else contextlib.nullcontext():
        return type(dropout).forward(dropout, inputs)


def _save_pretrained(model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
    """Under transformers' name for the folder."""
    save_pretrained(model, save_directory, *args, **kwargs)
