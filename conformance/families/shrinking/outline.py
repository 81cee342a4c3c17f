"""A config's model on the meta device, which has its modules and shapes and takes no memory."""

import copy
import json
from typing import Any

import torch
from torch import nn

from conformance.families.classes import config_class_of, model_from_config
from conformance.families.discovery.config_fields import Values
from conformance.families.size import watching_growth
from conformance.families.subject import Subject

# DeepSeek-V3 has 75,000 where each expert is a module.
_MAX_MODULES = 200_000


def outline_of(subject: Subject, config: Any) -> nn.Module:
    with torch.device("meta"), watching_growth(_MAX_MODULES, "that is the limit for shrinking"):
        return model_from_config(subject, copy.deepcopy(config))


def config_from(subject: Subject, values: Values) -> Any:
    return config_class_of(subject.family)(**copy.deepcopy(values))


def values_of(config: Any) -> Values:
    """As a config.json in today's format has them."""
    return json.loads(json.dumps(config.to_dict()))


def parameter_count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())
