"""Finds the safetensors files of a model folder or a hub id."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME, cached_file

from hyper_parallel.distributed.checkpoint.safetensors_files import Stored, tensors_in

_FOR_THE_HUB = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def for_the_hub(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _FOR_THE_HUB if name in options}


def stored_tensors(path_or_id: str, options: Mapping[str, Any]) -> dict[str, Stored] | None:
    """By their keys. None where the weights are not just plain tensors in safetensors files."""
    hub_options = for_the_hub(options)

    def find(name: str) -> str | None:
        try:
            return cached_file(path_or_id, name, **hub_options)
        except OSError:  # transformers will say what is wrong, if it needs the file
            return None

    if find(ADAPTER_CONFIG_NAME):
        return None
    name = ".".join(filter(None, ("model", options.get("variant"), "safetensors")))
    index_name = ".".join(filter(None, ("model.safetensors.index", options.get("variant"), "json")))
    if single := find(name):
        paths = [single]
    elif index := find(index_name):
        paths = [str(cached_file(path_or_id, shard, **hub_options)) for shard in _shards_in(Path(index))]
    else:
        return None
    stored: dict[str, Stored] = {}
    for path in paths:
        if (tensors := tensors_in(Path(path))) is None:
            return None
        stored |= tensors
    return stored


def _shards_in(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is no index of safetensors files: {error!r}") from None
