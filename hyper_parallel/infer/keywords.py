"""Reads a call of `generate` in either form: with our config, or with transformers' config and keywords."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor

from hyper_parallel.distributed.common.state import compute_device
from hyper_parallel.infer.config import GenerationConfig
from hyper_parallel.infer.model_defaults import converted, not_honoured, with_the_models_ids

_FIELDS = frozenset(field.name for field in dataclasses.fields(GenerationConfig))
_CALLBACKS = ("logits_processor", "stopping_criteria")


class Request:
    """Keywords come before the config. What transformers' config leaves unset comes from the model's."""

    def __init__(self, model: Any, given: Any, keywords: Mapping[str, Any]) -> None:
        self._model, self._given, self._keywords = model, given, keywords
        settings = vars(transformers.GenerationConfig()).keys()
        # Such as `assistant_model`. The signature leaves out the tokenizers, which `stop_strings` needs.
        arguments = inspect.signature(transformers.GenerationMixin.generate).parameters.keys() - _FIELDS
        arguments |= {"tokenizer", "assistant_tokenizer"}
        self._settings = {name: value for name, value in keywords.items() if name in settings}
        self._ours = {name: value for name, value in keywords.items() if name in _FIELDS - settings}
        self._arguments = [name for name in keywords if name in arguments and keywords[name] is not None]
        self.model_inputs = {
            name: value for name, value in keywords.items() if name not in settings | arguments | _FIELDS
        }

    def needs_transformers(self) -> bool:
        """Whether the call asks for something that the loop lacks, and for nothing that only the loop has."""
        is_theirs = self._given is None or isinstance(self._given, transformers.GenerationConfig)
        if not is_theirs or not hasattr(self._model, "generation_config") or self._only_in_the_loop():
            return False
        return bool(self._only_in_transformers())

    def run_in_transformers(self, input_ids: Tensor, attention_mask: Tensor | None, streamer: Any) -> Any:
        call = {"attention_mask": attention_mask, **self._keywords}
        device = compute_device(self._model)
        call = {name: each.to(device) if isinstance(each, Tensor) else each for name, each in call.items()}
        for name, kind in zip(
            _CALLBACKS, (transformers.LogitsProcessorList, transformers.StoppingCriteriaList), strict=True
        ):
            if call.get(name) is not None:
                call[name] = kind(call[name])
        result = self._model.generate(
            input_ids=input_ids.to(device), generation_config=self._given, streamer=streamer, **call
        )
        return result.to(input_ids.device) if isinstance(result, Tensor) else result

    def config(self, prompt_length: int) -> GenerationConfig:
        if isinstance(self._given, GenerationConfig):
            if foreign := [*sorted(self._settings.keys() - _FIELDS), *self._arguments]:
                raise ValueError(
                    f"{foreign[0]} is no field of hyper_parallel.GenerationConfig; "
                    "pass transformers' GenerationConfig, or only keywords"
                )
            changed = dataclasses.replace(self._given, **self._settings, **self._ours)
            return with_the_models_ids(changed, self._model)
        if self._given is not None and not isinstance(self._given, transformers.GenerationConfig):
            raise ValueError(f"generation_config is a {type(self._given).__name__}, not a GenerationConfig")
        if lacking := self._only_in_transformers():
            raise NotImplementedError(
                f"{', '.join(lacking)} takes transformers' decoding loop, which has no "
                f"{', '.join(self._only_in_the_loop()) or 'prefill'}"
            )
        return dataclasses.replace(converted(self._merged(), self._model, prompt_length), **self._ours)

    def _merged(self) -> Any:
        merged = copy.copy(self._model.generation_config)
        if self._given is not None:
            vars(merged).update({name: each for name, each in vars(self._given).items() if each is not None})
        vars(merged).update(self._settings)
        return merged

    def _only_in_transformers(self) -> list[str]:
        return [*not_honoured(self._merged()), *self._arguments]

    def _only_in_the_loop(self) -> list[str]:
        return [name for name in self._ours if name not in _CALLBACKS]
