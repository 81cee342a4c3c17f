"""What a config class declares."""

import dataclasses
import typing
from typing import Any

import transformers

Values = dict[str, Any]


def declared_defaults(config: Any) -> Values:
    """The model's own fields, with their defaults before the config derives anything from them."""
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in _own_fields(config)
    }


def allowed_by_annotation(config: Any, name: str) -> set[Any]:
    """The types and the literal values that the field's annotation lists."""
    pending = [field.type for field in _own_fields(config) if field.name == name]
    allowed = set()
    while pending:
        annotation = pending.pop()
        origin, members = typing.get_origin(annotation), typing.get_args(annotation)
        if origin in (None, list, tuple, dict):
            allowed.add(origin or annotation)
        else:
            pending += members
    return allowed


def is_optional(config: Any, name: str) -> bool:
    return bool({None, type(None)} & allowed_by_annotation(config, name))


def own_name(config: Any, name: str) -> str:
    """`n_embd` for GPT-J's `hidden_size`."""
    return name if name in declared_defaults(config) else config.attribute_map.get(name, name)


def current_value(config: Any, name: str) -> Any:
    """Unlike `getattr`, doesn't raise for a field that some layers override."""
    return vars(config).get(config.attribute_map.get(name, name), vars(config).get(name))


def nested_configs(config: Any) -> Values:
    return {
        name: value
        for name, value in vars(config).items()
        if isinstance(value, transformers.PreTrainedConfig)
    }


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _own_fields(config: Any) -> list[dataclasses.Field[Any]]:
    common = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    return [field for field in dataclasses.fields(config) if field.name not in common and field.init]
