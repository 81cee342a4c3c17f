"""The settings of a `generate` call."""

import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
StoppingCriterion = Callable[[Tensor, Tensor], bool | Tensor]


class _Unset(Enum):
    THE_MODELS_OWN = "the model's own"

    def __repr__(self) -> str:
        return f"<{self.value}>"


# `generate` puts the id of the model's generation config in its place. None means that there is no such id.
THE_MODELS_OWN: Any = _Unset.THE_MODELS_OWN


@dataclass
class GenerationConfig:
    """Validates itself when made: a bad value raises ValueError."""

    max_new_tokens: int = 256
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    do_sample: bool = False
    eos_token_id: int | Sequence[int] | None = THE_MODELS_OWN
    pad_token_id: int | None = THE_MODELS_OWN
    repetition_penalty: float = 1.0
    use_cache: bool = True

    prefix_past_key_values: Any = None
    prefix_attention_mask: Tensor | None = None
    prefix_cache_length: int | None = None
    prefix_sequence_shard_info: Any = None

    context_parallel_cache: bool = False
    context_parallel_rank: int | None = None
    context_parallel_world_size: int | None = None
    context_logits_rank: int | Sequence[int] | Tensor | None = None
    context_process_group: ProcessGroup | None = None

    gather_logits: bool = False
    logits_process_group: ProcessGroup | None = None
    logits_gather_dim: int = -1

    mask_dtype: torch.dtype | None = None
    logits_processor: Sequence[LogitsProcessor] | None = None
    stopping_criteria: Sequence[StoppingCriterion] | None = None

    def __post_init__(self) -> None:
        for name, (holds, wanted) in _RULES.items():
            if getattr(self, name) is not getattr(GenerationConfig, name) and not holds(getattr(self, name)):
                raise ValueError(f"{self._shown(name)} is not {wanted}")
        for name, needed in _NEEDS:
            if self._is_set(name) and not self._is_set(needed):
                raise ValueError(f"{self._shown(name)} needs {needed}, but {self._shown(needed)}")
        rank, size = self.context_parallel_rank, self.context_parallel_world_size
        if rank is not None and size is not None and rank >= size:
            raise ValueError(f"context_parallel_rank={rank} is not below context_parallel_world_size={size}")

    @property
    def eos_token_ids(self) -> list[int]:
        """`eos_token_id` as a list. Empty for None, and until `generate` has put in the model's own."""
        ids = self.eos_token_id
        return (
            [] if ids is None or ids is THE_MODELS_OWN else list(ids) if isinstance(ids, Sequence) else [ids]
        )

    def _is_set(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False

    def _shown(self, name: str) -> str:
        return f"{name}={reprlib.repr(getattr(self, name))}"


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_count(value: Any) -> bool:
    return _is_whole(value) and value >= 0


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def _is_list_of(holds: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(holds, value))


_Rule = tuple[Callable[[Any], bool], str]


def _optional(rule: _Rule) -> _Rule:
    holds, wanted = rule
    return lambda value: value is None or holds(value), f"{wanted}, or None"


_COUNT: _Rule = (_is_count, "a whole number of 0 or more")
_POSITIVE: _Rule = (_is_positive, "a finite number above 0")
_SWITCH: _Rule = (lambda value: isinstance(value, bool), "True or False")
_CALLABLES: _Rule = (lambda value: _is_list_of(callable, value), "a list of callables")
_RULES: dict[str, _Rule] = {
    "max_new_tokens": _COUNT,
    "temperature": _POSITIVE,
    "top_k": _COUNT,
    "top_p": (lambda value: _is_positive(value) and value <= 1, "a number above 0 and at most 1"),
    "do_sample": _SWITCH,
    "eos_token_id": _optional(
        (lambda ids: _is_count(ids) or _is_list_of(_is_count, ids), "an id, a list of ids")
    ),
    "pad_token_id": _optional(_COUNT),
    "repetition_penalty": _POSITIVE,
    "use_cache": _SWITCH,
    "prefix_attention_mask": _optional((torch.is_tensor, "a tensor")),
    "prefix_cache_length": _optional(_COUNT),
    "context_parallel_cache": _SWITCH,
    "context_parallel_world_size": _optional(
        (lambda size: _is_whole(size) and size > 0, "a whole number above 0")
    ),
    "context_parallel_rank": _optional(_COUNT),
    "gather_logits": _SWITCH,
    "logits_gather_dim": (lambda dim: _is_whole(dim) and dim < 0, "a negative whole number"),
    "mask_dtype": _optional((lambda dtype: isinstance(dtype, torch.dtype), "a torch.dtype")),
    "logits_processor": _optional(_CALLABLES),
    "stopping_criteria": _optional(_CALLABLES),
}
# The first of each pair makes sense only with the second.
_NEEDS = (
    ("prefix_past_key_values", "use_cache"),
    ("prefix_attention_mask", "prefix_past_key_values"),
    ("prefix_cache_length", "prefix_past_key_values"),
    ("prefix_sequence_shard_info", "prefix_past_key_values"),
    ("prefix_sequence_shard_info", "context_parallel_cache"),
    ("context_parallel_cache", "use_cache"),
    ("context_parallel_rank", "context_parallel_world_size"),
    ("context_parallel_world_size", "context_parallel_rank"),
)
