"""From a step's logits to its tokens, in the order that transformers applies the settings."""

from collections.abc import Callable

import torch
import transformers
from torch import Tensor

from hyper_parallel.infer.callbacks import apply_logits_processors
from hyper_parallel.infer.config import GenerationConfig


class TokenChooser:
    def __init__(self, config: GenerationConfig, attention_mask: Tensor) -> None:
        self._config = config
        self._penalties: list[Callable[..., Tensor]] = []
        if config.repetition_penalty != 1:
            left_padding = attention_mask.argmax(1)
            penalty = float(config.repetition_penalty)
            self._penalties.append(transformers.RepetitionPenaltyLogitsProcessor(penalty, left_padding))
        self._filters = _sampling_filters(config) if config.do_sample else []

    def scores(self, sequences: Tensor, logits: Tensor) -> Tensor:
        """Their softmax is the distribution that is sampled from."""
        # In float32 as in transformers, so that ties and random draws fall alike. Processors may write to it.
        scores = logits.to(sequences.device, torch.float32, copy=True)
        for penalty in self._penalties:
            scores = penalty(sequences, scores)
        scores = apply_logits_processors(sequences, scores, self._config)
        for sampling_filter in self._filters:
            scores = sampling_filter(sequences, scores)
        return scores

    def choose(self, scores: Tensor) -> Tensor:
        if self._config.do_sample:
            return torch.multinomial(scores.softmax(-1), 1).squeeze(1)
        return scores.argmax(-1)


def _sampling_filters(config: GenerationConfig) -> list[Callable[..., Tensor]]:
    filters: list[Callable[..., Tensor]] = []
    if config.temperature != 1:
        filters.append(transformers.TemperatureLogitsWarper(float(config.temperature)))
    if config.top_k:
        filters.append(transformers.TopKLogitsWarper(int(config.top_k)))
    if config.top_p < 1:
        filters.append(transformers.TopPLogitsWarper(config.top_p))
    return filters
