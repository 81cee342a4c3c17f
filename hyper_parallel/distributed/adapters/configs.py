"""Which of peft's methods and options a split model takes. Each other one is refused by its name."""

import dataclasses
from typing import Any

from hyper_parallel.distributed.common.topology import Topology

# An option that a later peft adds is refused until it is listed here.
_PLAIN_OPTIONS = frozenset(
    [
        *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
        *("inference_mode", "runtime_config", "r", "lora_alpha", "lora_dropout", "use_rslora"),
        *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("rank_pattern", "alpha_pattern", "fan_in_fan_out", "bias", "lora_bias", "modules_to_save"),
        *("init_lora_weights", "ensure_weight_tying"),
        # These only configure an initialisation, or an option that is refused.
        *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
        *("megatron_core", "qalora_group_size"),
    ]
)
_DRAWN_AT_RANDOM = (True, False, "gaussian", "orthogonal", "nora")
_EMBEDDINGS = ("embed_tokens", "lm_head")


def unsupported(config: Any, topology: Topology) -> str | None:
    """The method or the option that keeps the adapter from being split."""
    if config.peft_type != "LORA":
        return f"the method {config.peft_type.value}"
    for field in dataclasses.fields(config):
        if field.name not in _PLAIN_OPTIONS and getattr(config, field.name):
            return field.name
    if config.init_lora_weights == "mica":
        return 'init_lora_weights="mica"'
    if getattr(config, "_custom_modules", None):
        return "a custom LoRA layer"
    if config.ensure_weight_tying and topology.size("pp") > 1:
        return "ensure_weight_tying under pp"
    saved = [name.rpartition(".")[2] for name in config.modules_to_save or ()]
    if config.ensure_weight_tying and not any(name in _EMBEDDINGS for name in saved):
        return "ensure_weight_tying without an embedding in modules_to_save"
    return None


def runs_on_whole_layers(config: Any, topology: Topology) -> bool:
    """Such an adapter is right as a part of its layer, wherever that layer computes with whole weights."""
    if topology.size("tp") > 1:
        return False
    if config.peft_type == "LORA":
        return unsupported(dataclasses.replace(config, use_dora=False), topology) is None
    return config.peft_type == "IA3"


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"a split model can't take a peft adapter with {what}; it takes LoRA, and on a mesh without tp also "
        "DoRA and IA3 if they are added before parallelize"
    )


def require_addable(config: Any, topology: Topology) -> None:
    """For a model that is split already."""
    if what := unsupported(config, topology):
        raise refusal(what)
    if config.init_lora_weights not in _DRAWN_AT_RANDOM:
        raise NotImplementedError(
            f"init_lora_weights={config.init_lora_weights!r} needs whole weights; "
            "call get_peft_model before parallelize"
        )
