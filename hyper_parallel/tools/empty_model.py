"""A transformers model on the meta device, from nothing but its config."""

from pathlib import Path
from typing import Any

import transformers

from hyper_parallel.distributed.checkpoint.transformers_internals import build_empty
from hyper_parallel.recipes.spelling import nearest
from hyper_parallel.splitting import model_class


def empty_model(source: str, dtype: str | None = None) -> Any:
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
    return empty_model_of(config, dtype)


def empty_model_of(config: Any, dtype: str | None = None) -> Any:
    try:
        return build_empty(model_class(config), config, **{"dtype": dtype} if dtype else {})
    except Exception as error:
        source = config.name_or_path or config.model_type
        raise ValueError(f"transformers can't build the model of {source!r}: {error}") from error
