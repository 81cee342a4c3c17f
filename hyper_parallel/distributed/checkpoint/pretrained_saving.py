"""Writes a split model as a plain transformers folder."""

import contextlib
import functools
import inspect
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hyper_parallel.distributed.checkpoint import adapters
from hyper_parallel.distributed.checkpoint.barrier import require_all_ranks
from hyper_parallel.distributed.checkpoint.export_folder import drafting, publish, require_no_adapter
from hyper_parallel.distributed.checkpoint.folders import as_folder
from hyper_parallel.distributed.checkpoint.gathering import collect
from hyper_parallel.distributed.checkpoint.rank_errors import (
    from_all_ranks,
    on_each_rank,
    on_first_rank,
    world,
)
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.weights.parameters import shadowed
from hyper_parallel.distributed.weights.weight_maps import require_a_weight_map

_MODEL_CARD = "README.md"


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], *args: Any, **options: Any) -> None:
    """Writes a folder that plain transformers loads. Every rank calls this.

    The first rank collects the weights in its CPU memory and writes them; the others only send their shards.
    An export that is there stays whole until the new one is. Further arguments (`max_shard_size`) go to
    transformers' `save_pretrained`, and a `state_dict` may hold each rank's own shards and stage.
    """
    require_all_ranks("save_pretrained")
    inner, path, options = on_each_rank(lambda: _checked(model, folder, args, options))
    is_adapter = adapters.writes_an_adapter(inner)
    by_rank = from_all_ranks(on_each_rank(lambda: adapters.shares_of(inner, options)))
    with contextlib.ExitStack() as stack:

        def begin() -> Path:
            if not is_adapter:
                require_no_adapter(path)
            return stack.enter_context(drafting(path))

        draft = on_first_rank(begin)
        state_dict = options.pop("state_dict", None)
        if state_dict is None and is_adapter and state_of(inner):
            state_dict = adapters.without_base_matrices(inner)
        weights, parameters = collect(inner, state_dict)

        def write() -> None:
            if is_adapter and (path / _MODEL_CARD).is_file():  # which peft adds to
                shutil.copyfile(path / _MODEL_CARD, draft / _MODEL_CARD)
            # For the index, and for conversions that look at a weight's shape. A stage has only its own.
            whole = {
                "num_parameters": lambda *_, **__: parameters,
                "get_parameter": functools.partial(_own_or_collected, inner, weights),
            }
            with shadowed(inner, whole):
                type(inner).save_pretrained(inner, str(draft), state_dict=dict(weights), **options)
            adapters.add_other_stages(draft, [share for shares in by_rank for share in shares], weights)
            publish(draft, options.get("variant"))

        on_first_rank(write)
    from_all_ranks(None)  # so that the folder is at rest when any rank returns


def _own_or_collected(model: nn.Module, collected: Mapping[str, Tensor], name: str) -> Tensor:
    try:
        return type(model).get_parameter(model, name)
    except AttributeError:
        if name not in collected:
            raise
        return collected[name]


def _checked(
    model: nn.Module, folder: Any, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, Path, dict[str, Any]]:
    """The model that writes, the folder, and all further arguments by name."""
    inner, path = _transformers_model(model), as_folder(folder)
    require_a_weight_map(inner)
    names = list(inspect.signature(type(inner).save_pretrained).parameters)[2:]
    options = dict(zip(names[: len(args)], args, strict=True), **options)
    if adapters.writes_an_adapter(inner):
        adapters.require_a_plain_models_adapter(inner, options)
    if options.get("distributed_checkpoint") and world()[1] > 1:
        raise ValueError(
            "distributed_checkpoint=True is for models that transformers split; see save_checkpoint"
        )
    if options.get("push_to_hub"):  # transformers would name the repository after the subfolder
        options.setdefault("repo_id", path.name)
    return inner, path, options


def _transformers_model(model: nn.Module) -> Any:
    for part in model.modules() if isinstance(model, nn.Module) else ():
        if hasattr(type(part), "save_pretrained"):
            return part
    raise ValueError(f"model={type(model).__name__} is no transformers model; see save_checkpoint")
