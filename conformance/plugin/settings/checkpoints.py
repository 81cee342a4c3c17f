"""Finds a real checkpoint and its family, from its config.json alone."""

import json
from dataclasses import replace
from pathlib import Path

from conformance.families.catalogue import FAMILIES
from conformance.families.subject import BASE, Family


def find_checkpoint(typed: str, as_path: Path) -> tuple[str, Family]:
    """What to pass to `from_pretrained`, and the family. A ValueError says why there is none."""
    if as_path.is_dir():
        checkpoint, config_file = str(as_path), as_path / "config.json"
        if not config_file.is_file():
            raise ValueError("the folder has no config.json")
        if not any(as_path.glob("*.safetensors")) and not any(as_path.glob("*.bin")):
            raise ValueError("the folder has no weights (*.safetensors or *.bin)")
    elif (
        typed.startswith(("/", ".", "~"))
        or typed.count("/") > 1
        or ("/" in typed and as_path.parent.is_dir())
    ):
        raise ValueError(f"there is no folder {as_path}")
    else:
        checkpoint, config_file = typed, _hub_config(typed)
    try:
        model_type = json.loads(config_file.read_bytes())["model_type"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"its config.json is no JSON object with a model_type ({error!r})") from None
    return checkpoint, replace(FAMILIES.get(model_type, Family(model_type)), variants=(BASE,))


def _hub_config(model_id: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model_id, "config.json"))
    except Exception as error:  # the hub's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"there is no such folder, and the hub gave no such model: {reason}") from None
