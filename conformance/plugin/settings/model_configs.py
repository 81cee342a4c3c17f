"""Finds and reads a model's config.json. No code of the model runs here, and no weight is read."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.families.catalogue import FAMILIES
from conformance.families.heads import Head
from conformance.families.subject import CustomCode, Family
from conformance.plugin import options
from conformance.plugin.settings.listed_types import listed_families
from conformance.text import find_name

_MAX_BYTES = 2**20
_CLASSES = ("AutoConfig", "AutoModelForCausalLM", "AutoModelForImageTextToText")


@dataclass(frozen=True)
class ModelConfig:
    """`place` is the folder or the hub id that has the model's other files."""

    place: str
    values: dict[str, Any]

    @property
    def model_type(self) -> str:
        return self.values["model_type"]

    @property
    def code(self) -> CustomCode | None:
        classes = self.values.get("auto_map") or {}
        config, causal_lm, with_images = map(classes.get, _CLASSES)
        return CustomCode(self.place, config, model) if (model := causal_lm or with_images) else None

    def family(self, trusts_code: bool, typed_families: Sequence[str]) -> Family:
        """As in transformers, a type of its own is used in place of code that is not trusted.

        One of `typed_families` may name another head of the type than its first.
        """
        name = self.model_type
        if self.code and trusts_code:
            return Family(name, code=self.code)
        known = listed_families()
        heads = [name + head.suffix for head in Head if name + head.suffix in known]
        chosen = next(filter(None, (find_name(typed, heads) for typed in typed_families)), name)
        if named := known.get(chosen):
            return FAMILIES.get(named.name) or Family(named.name, head=named.head)
        if not known or name in FAMILIES:
            return FAMILIES.get(name) or Family(name)
        if self.code:
            raise ValueError(
                f"its type {name} needs the custom code {self.code.model_class}, which has not been run; "
                f"if you have read it and trust it, add {options.TRUST_REMOTE_CODE}"
            )
        raise ValueError(
            f"transformers has no causal language model of type {name!r}, nor one with another known head, "
            "and the config's auto_map names no AutoModelForCausalLM"
        )


def find_config(typed: str, as_path: Path) -> ModelConfig:
    """In a file, a folder or the hub. A ValueError says why there is none."""
    if as_path.is_dir():
        if not (as_path / "config.json").is_file():
            raise ValueError("the folder has no config.json")
        return ModelConfig(str(as_path), _read(as_path / "config.json"))
    if as_path.is_file():
        return ModelConfig(str(as_path.parent), _read(as_path))
    if typed.endswith(".json") or as_path.exists():
        raise ValueError(f"there is no file {as_path}")
    if (
        typed.startswith(("/", ".", "~"))
        or typed.count("/") > 1
        or ("/" in typed and as_path.parent.is_dir())
    ):
        raise ValueError(f"there is no folder {as_path}")
    return ModelConfig(typed, _read(_hub_config(typed)))


def _read(file: Path) -> dict[str, Any]:
    try:
        if (size := file.stat().st_size) > _MAX_BYTES:
            raise ValueError(f"{file.name} has {size:,} bytes, and a config may have 1 MiB")
        stored = file.read_bytes()
    except OSError as error:
        raise ValueError(f"{file.name} can't be read: {error.strerror}") from None
    try:
        values = json.loads(stored)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.name} is no JSON object with a model_type: {error}") from None
    if not isinstance(values, dict) or "model_type" not in values:
        raise ValueError(f"{file.name} is no JSON object with a model_type")
    # It becomes a folder's name and a part of ids.
    if not (isinstance(name := values["model_type"], str) and re.fullmatch(r"\w[\w.+-]*", name)):
        raise ValueError(f"its model_type {name!r} is no name of letters, digits, _, . and -")
    classes = values.get("auto_map") or {}
    if not isinstance(classes, dict) or not all(isinstance(classes.get(key, ""), str) for key in _CLASSES):
        raise ValueError('its auto_map is no JSON object of names like "modeling_file.ClassName"')
    return values


def _hub_config(model_id: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model_id, "config.json"))
    except Exception as error:  # the hub's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"there is no such folder, and the hub gave no such model: {reason}") from None
