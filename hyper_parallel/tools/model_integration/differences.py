"""Compares two inventories, and says what kind of work each difference calls for."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from hyper_parallel.tools.model_integration.inventory import ModelInventory
from hyper_parallel.tools.model_integration.stable_values import as_json


class DifferenceCategory(StrEnum):
    GENERIC_HF = "generic_hf_supported"
    MODEL_ADAPTER = "model_adapter"
    COMPONENT_REPLACEMENT = "component_replacement"
    CUSTOM_MODEL = "hf_component_custom_model"
    FRAMEWORK_GAP = "framework_contract_gap"
    OUT_OF_SCOPE = "decode_cache_or_quantization_out_of_scope"


Classifier = Callable[[str, Any, Any], tuple[DifferenceCategory | str, str]]

_PLACEMENT_AND_MODE = {"layout", "device", "is_meta", "training"}
_CACHE_OR_QUANTIZATION = re.compile(r"(^|[._])(cache|quant|quantiz[a-z]+)($|[._])")
# Where a config was loaded from, and by what, says nothing about the model.
_PROVENANCE = {"_name_or_path", "transformers_version"}


@dataclass(frozen=True)
class InventoryDifference:
    """`reference` and `candidate` are the two sides' entries at `path`; a missing side is None."""

    path: str
    reference: Any
    candidate: Any
    category: DifferenceCategory
    reason: str

    def to_dict(self) -> dict[str, Any]:
        return as_json(vars(self))


def diff_inventories(
    reference: ModelInventory, candidate: ModelInventory, classifier: Classifier | None = None
) -> list[InventoryDifference]:
    """Modules, parameters, buffers, config and checkpoint keys, in this order and each sorted by name."""
    if classifier is not None and not callable(classifier):
        raise ValueError(f"classifier={classifier!r} is not callable")
    expected, found = _sections("reference", reference), _sections("candidate", candidate)
    differences = []
    for section, before in expected.items():
        after = found[section]
        for name in sorted({*before, *after}):
            sides = before.get(name), after.get(name)
            if sides[0] != sides[1]:
                differences.append(_classified(f"{section}.{name}", *sides, classifier or _classify))
    return differences


def _sections(argument: str, inventory: ModelInventory) -> dict[str, dict[str, Any]]:
    if not isinstance(inventory, ModelInventory):
        raise ValueError(
            f"{argument}={type(inventory).__name__} is no ModelInventory; see build_model_inventory"
        )
    plain = inventory.to_dict()
    listed = ("modules", "parameters", "buffers")
    return {
        **{section: {entry["fqn"]: entry for entry in plain[section]} for section in listed},
        "config": _without_provenance(plain["config"]),
        "checkpoint": _checkpoint_keys(plain["checkpoint"]),
    }


def _without_provenance(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_provenance(value) for key, value in config.items() if key not in _PROVENANCE}


def _checkpoint_keys(checkpoint: Any) -> dict[str, Any]:
    """Of what `inspect_local_model_assets` gives, only the tensor names count, not their files."""
    if isinstance(checkpoint, list):
        return dict.fromkeys(map(str, checkpoint), True)
    if not isinstance(checkpoint, dict):
        return {}
    for inner in ("checkpoint", "keys"):
        if isinstance(checkpoint.get(inner), dict | list):
            return _checkpoint_keys(checkpoint[inner])
    return checkpoint


def _classified(path: str, before: Any, after: Any, classifier: Classifier) -> InventoryDifference:
    verdict = classifier(path, before, after)
    try:
        category, reason = verdict
        return InventoryDifference(path, before, after, DifferenceCategory(category), reason)
    except (TypeError, ValueError) as error:
        raise ValueError(f"classifier returned {verdict!r} for {path}, not (category, reason)") from error


def _classify(path: str, before: Any, after: Any) -> tuple[DifferenceCategory, str]:
    section, _, name = path.partition(".")
    if section == "config":
        settings = _changed_settings(name, before, after)
        reason = f"the config differs in {', '.join(settings)}"
        if all(_CACHE_OR_QUANTIZATION.search(setting) for setting in settings):
            return DifferenceCategory.OUT_OF_SCOPE, reason
        return DifferenceCategory.CUSTOM_MODEL, reason
    if section != "checkpoint" and (gap := _unrestorable(after)) and gap != _unrestorable(before):
        return DifferenceCategory.FRAMEWORK_GAP, gap
    category = (
        DifferenceCategory.COMPONENT_REPLACEMENT if section == "modules" else DifferenceCategory.MODEL_ADAPTER
    )
    if before is None or after is None:
        return category, f"only the {'candidate' if before is None else 'reference'} has it"
    if section == "checkpoint":
        return category, "the checkpoints differ in it"
    fields = _changed_keys(before, after)
    reason = f"differs in {', '.join(fields)}"
    return DifferenceCategory.GENERIC_HF if _PLACEMENT_AND_MODE.issuperset(fields) else category, reason


def _unrestorable(entry: Mapping[str, Any] | None) -> str | None:
    if entry is None:
        return None
    if entry.get("is_meta"):
        return "left on the meta device, with no values"
    if any(text.startswith("Partial") for text in (entry.get("layout") or {}).get("placements", ())):
        return "held with a reduction still pending"
    return None


def _changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [key for key in sorted({*before, *after}) if before.get(key) != after.get(key)]


def _changed_settings(name: str, before: Any, after: Any) -> list[str]:
    """Dotted names, down into nested configs."""
    if not isinstance(before, dict) or not isinstance(after, dict):
        return [name]
    return [
        setting
        for key in _changed_keys(before, after)
        for setting in _changed_settings(f"{name}.{key}", before.get(key), after.get(key))
    ] or [name]
