"""A transformers model on the meta device, from nothing but its config."""

from pathlib import Path
from typing import Any

import torch
import transformers

from hyper_parallel.recipes.spelling import nearest


def empty_model(source: str) -> Any:
    """`source` is a folder, a config file, a `model_type` or a hub id. No code of the model's own runs."""
    path = Path(source).expanduser()
    try:
        if not path.exists() and source in transformers.CONFIG_MAPPING:
            config = transformers.AutoConfig.for_model(source)
        else:
            place = str(path) if path.exists() else source
            config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
    except Exception as error:  # a config's own validation raises what it likes
        hint = (
            nearest(source, transformers.CONFIG_MAPPING.keys())
            if "/" not in source and not path.exists()
            else ""
        )
        raise ValueError(
            f"{source!r} is no model folder, config, model_type or hub id{hint}: {error}"
        ) from error
    try:
        with torch.device("meta"):
            return _build(config)
    except Exception as error:
        raise ValueError(f"transformers can't build the model of {source!r}: {error}") from error


def _build(config: Any) -> Any:
    for name in config.architectures or ():
        if getattr(getattr(transformers, name, None), "config_class", None) is type(config):
            return getattr(transformers, name)._from_config(config)  # what the auto classes call
    for mapping, auto in (
        (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.AutoModelForImageTextToText),
        (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
    ):
        if type(config) in mapping:
            return auto.from_config(config)
    return transformers.AutoModel.from_config(config)
