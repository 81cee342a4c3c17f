"""Finds a real checkpoint and its family, from its config.json alone."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from conformance.families.subject import BASE, Family
from conformance.plugin import options
from conformance.plugin.settings.model_configs import find_config

_WAY_OUT = f"{options.SHRINK.flag} judges a small model of its config"


def find_checkpoint(
    typed: str, as_path: Path, trusts_code: bool, typed_families: Sequence[str]
) -> tuple[str, Family]:
    """What to pass to `from_pretrained`, and the family. A ValueError says why there is none."""
    if as_path.is_file():
        raise ValueError(f"it is a file, not a folder with weights; {_WAY_OUT}")
    config = find_config(typed, as_path)
    if as_path.is_dir() and not any(as_path.glob("*.safetensors")) and not any(as_path.glob("*.bin")):
        raise ValueError(f"the folder has no weights (*.safetensors or *.bin); {_WAY_OUT}")
    return config.place, replace(config.family(trusts_code, typed_families), variants=(BASE,))
