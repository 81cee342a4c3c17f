"""Saves a model and its optimizer, and loads them on any mesh."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hyper_parallel.distributed.checkpoint import manifest, optimizer_state, settings, small_state
from hyper_parallel.distributed.checkpoint.barrier import require_all_ranks
from hyper_parallel.distributed.checkpoint.folders import as_folder, write_durably
from hyper_parallel.distributed.checkpoint.rank_errors import (
    from_all_ranks,
    on_each_rank,
    on_first_rank,
    world,
)
from hyper_parallel.distributed.checkpoint.shard_files import read_parts, stored_dtypes, write_parts
from hyper_parallel.distributed.checkpoint.weights import Weights, weights_of
from hyper_parallel.distributed.pipeline_parallel.stage import stage_of
from hyper_parallel.distributed.weights.boxes import Part, Parts

# Models that differ in these may have weights of the same names and shapes.
_TELLING_FIELDS = ("model_type", "num_attention_heads")


def save_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, *, extra: Any = None
) -> None:
    """Saves the training state in `folder`, which all ranks share. Every rank calls this.

    A checkpoint that is there stays whole until the new one is. `extra` is the first rank's own small state,
    such as a step number or a scheduler's `state_dict()`, and `load_checkpoint` returns it.
    """
    require_all_ranks("save_checkpoint")
    path, rank = on_each_rank(lambda: as_folder(folder)), world()[0]
    weights = on_each_rank(lambda: weights_of(model))
    record, parts = on_each_rank(lambda: _offer(weights, optimizer))
    records, facts = from_all_ranks(record), _facts(model, weights)
    extras = from_all_ranks(on_each_rank(lambda: small_state.tensors_in(extra)))
    if stage_of(model):
        small_state.require_no_stages_own(extras)

    def serialise() -> bytes:
        small_state.serialised("extra", extra)
        small = {"model": facts, "settings": settings.settings_of(model), "extra": extra}
        merged = optimizer_state.merge(filter(None, records))
        return small_state.serialised("optimizer", small | {"optimizer": merged})

    contents = on_each_rank(serialise if rank == 0 else bytes)
    with contextlib.ExitStack() as stack:
        save = path / on_first_rank(lambda: stack.enter_context(manifest.new_save(path)))
        on_each_rank(lambda: _require_shared(save))
        write_parts(save, parts)
        on_first_rank(lambda: write_durably(save / manifest.SMALL_STATE, contents))
        files = from_all_ranks(on_each_rank(lambda: manifest.fingerprints(save, rank)))
        on_first_rank(manifest.Manifest(save, {name: own[name] for own in files for name in own}).commit)
    from_all_ranks(None)  # so that the folder is at rest when any rank returns


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    allow: Collection[str] = (),
) -> Any:
    """Loads what `save_checkpoint` wrote on any mesh, and returns its `extra`. Every rank calls this.

    A checkpoint that is damaged or doesn't fit raises ValueError on every rank, and changes nothing.
    `allow` names the config's fields that may differ from the saved model's, and "dtype" if the weights' may.
    """
    require_all_ranks("load_checkpoint")
    on_each_rank(lambda: _require_names(allow))
    found = on_each_rank(lambda: manifest.read_manifest(as_folder(folder)))
    if len(set(from_all_ranks(found.save.name))) > 1:
        raise ValueError(f"folder={str(folder)!r} does not hold the same checkpoint on all ranks")
    on_each_rank(lambda: found.verify(*world()))
    weights = on_each_rank(lambda: weights_of(model))
    facts = _facts(model, weights)
    groups = from_all_ranks(on_each_rank(lambda: optimizer_state.groups_of(optimizer, weights)))

    def read() -> tuple[list[Part], dict[str, Any], Any]:
        small = torch.load(found.save / manifest.SMALL_STATE, map_location="cpu", weights_only=True)
        state: dict[str, Any] = {}
        parts: Parts = []
        own = _parts(weights, weights.tensors)
        try:
            _require_same_model(small["model"], facts)
            settings.require_same_settings(small.get("settings", {}), settings.settings_of(model), allow)
            dtypes = {key: part.values.dtype for key, part in own}
            settings.require_no_rounding(stored_dtypes(found.save), dtypes, allow)
            if optimizer is not None:
                state, parts = optimizer_state.prepare(optimizer, weights, small["optimizer"])
                optimizer_state.require_no_group_divided(small["optimizer"], groups)
        except ValueError as error:
            raise ValueError(f"the checkpoint in folder={str(folder)!r} doesn't fit: {error}") from None
        # Beside the model, which must not change until every rank has read everything.
        beside = [
            (key, replace(part, values=torch.empty_like(part.values, device="cpu"))) for key, part in own
        ]
        read_parts(found.save, parts + beside)
        return [part for _, part in reversed(beside)], state, small["extra"]

    parts, state, extra = on_each_rank(read)
    for _, part in _parts(weights, weights.tensors):
        part.values.copy_(parts.pop().values)
    if optimizer is not None:
        optimizer.load_state_dict(state)
    return extra


def _require_names(allow: Any) -> None:
    if isinstance(allow, str) or not all(isinstance(name, str) for name in allow):
        raise ValueError(f"allow={allow!r} is no list of names")


def _parts(weights: Weights, tensors: dict[str, torch.Tensor]) -> Parts:
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise ValueError(f"the model's {empty[0]} is on the meta device")
    return [
        (f"model.{key}", part) for name, each in tensors.items() for key, part in weights.parts(name, each)
    ]


def _offer(weights: Weights, optimizer: Optimizer | None) -> tuple[Any, Parts]:
    record, parts = (None, []) if optimizer is None else optimizer_state.describe(optimizer, weights)
    small_state.serialised("optimizer", record)
    return record, parts + _parts(weights, weights.originals)


def _require_shared(save: Path) -> None:
    if not save.is_dir():
        raise ValueError(f"folder={str(save.parent)!r} on rank {world()[0]} is not the first rank's folder")


def _facts(model: nn.Module, weights: Weights) -> dict[str, Any]:
    """What tells the whole model from another."""
    config = getattr(model, "config", None)
    facts = {f"config.{name}": getattr(config, name) for name in _TELLING_FIELDS if hasattr(config, name)}
    for shapes in from_all_ranks({each.name: each.shape for own in weights.blocks.values() for each in own}):
        facts |= shapes
    return facts


def _require_same_model(saved: dict[str, Any], own: dict[str, Any]) -> None:
    for name in own | saved:
        if saved.get(name) != own.get(name):
            raise ValueError(
                f"it is of another model: {name} is {saved.get(name, 'absent')} there and "
                f"{own.get(name, 'absent')} here"
            )
