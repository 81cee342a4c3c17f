"""Exports of peft's adapters. peft goes by the writing rank's modules, which under pp are one stage's."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

from hyper_parallel.distributed.checkpoint.weights import plain_name
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.pipeline_parallel.stage import stage_of
from hyper_parallel.distributed.weights.weight_maps import weight_map_of


@dataclass(frozen=True)
class Share:
    """A stage's share of the adapter in `subfolder`. `sources` has a name in the model for each key there."""

    subfolder: str
    sources: dict[str, str]
    targets: set[str]


def writes_an_adapter(model: nn.Module) -> bool:
    """peft's wrapper, or a transformers model after `add_adapter`."""
    return _is_wrapper(model) or bool(getattr(model, "_hf_peft_config_loaded", False))


def without_base_matrices(model: Any) -> dict[str, Tensor]:
    """A state dict with all that peft may write, so that the first rank needn't hold the whole model."""
    kept: set[Tensor] = set()
    with suppress(NotImplementedError):  # it embeds no tokens
        for end in (model.get_input_embeddings(), model.get_output_embeddings()):
            kept.update(end.parameters() if isinstance(end, nn.Module) else ())
    return {
        name: tensor
        for number, (name, tensor) in enumerate(model.state_dict(keep_vars=True).items())
        # The first stays too, since a stage with nothing to give would be taken for a mistake.
        if not number or tensor.ndim < 2 or tensor in kept or model.peft_config.keys() & name.split(".")
    }


def require_a_plain_models_adapter(model: nn.Module, options: Mapping[str, Any]) -> None:
    if options.get("path_initial_model_for_weight_conversion") and state_of(model):
        raise NotImplementedError("a split model can't take path_initial_model_for_weight_conversion")
    names = model.state_dict().keys()
    if wrapped := sorted(weight_map_of(model).keys() - names):
        raise NotImplementedError(
            f"the adapter wraps {wrapped[0]}, which the recipe made, so no plain model could use it"
        )


def shares_of(model: Any, options: Mapping[str, Any]) -> list[Share]:
    """What peft would take from this stage, for the arguments of `save_pretrained`. Nothing without pp."""
    if not (stage_of(model) and writes_an_adapter(model)):
        return []
    from peft import get_peft_model_state_dict  # here, since only a model with an adapter needs it

    if _is_wrapper(model):
        chosen, prefix = options.get("selected_adapters") or model.peft_config, ""
        subfolders = {adapter: "" if adapter == "default" else adapter for adapter in chosen}
    else:
        subfolders = {model.active_adapters()[0]: ""}
        prefix = "base_model.model." if options.get("save_peft_format", True) else ""
    empty = {name: torch.empty(each.shape, device="meta") for name, each in model.state_dict().items()}
    names, shares = {tensor: plain_name(name) for name, tensor in empty.items()}, []
    for adapter, subfolder in subfolders.items():
        embeddings = options.get("save_embedding_layers", "auto")
        taken = get_peft_model_state_dict(model, dict(empty), adapter, save_embedding_layers=embeddings)
        if computed := [key for key, tensor in taken.items() if tensor not in names]:
            raise NotImplementedError(
                f"under pp, an adapter that computes its {computed[0]} can't be exported"
            )
        targets = getattr(model.peft_config[adapter], "target_modules", None)
        sources = {prefix + key: names[tensor] for key, tensor in taken.items()}
        shares.append(Share(subfolder, sources, targets if isinstance(targets, set) else set()))
    return shares


def add_other_stages(folder: Path, shares: list[Share], weights: Mapping[str, Tensor]) -> None:
    """Completes the files that peft has written in `folder`."""
    for subfolder in {share.subfolder for share in shares}:
        own, place = [share for share in shares if share.subfolder == subfolder], folder / subfolder
        sources = {key: name for share in own for key, name in share.sources.items()}
        if lacking := [name for name in sources.values() if name not in weights]:
            raise ValueError(f"state_dict lacks {lacking[0]}, which is part of the adapter")
        tensors = {key: weights[name].clone() for key, name in sources.items()}
        if (place / ADAPTER_WEIGHTS_NAME).exists():
            torch.save(tensors, place / ADAPTER_WEIGHTS_NAME)
        else:
            save_file(tensors, place / ADAPTER_SAFE_WEIGHTS_NAME, {"format": "pt"})
        # peft turns "all-linear" into the names of the modules that it finds.
        if targets := sorted({target for share in own for target in share.targets}):
            config = json.loads((place / ADAPTER_CONFIG_NAME).read_bytes()) | {"target_modules": targets}
            (place / ADAPTER_CONFIG_NAME).write_text(json.dumps(config, indent=2, sort_keys=True))


def _is_wrapper(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model") and hasattr(model, "peft_config")
