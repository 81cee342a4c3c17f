"""Runs the caller's logits processors and stopping criteria, and checks what they return."""

import torch
from torch import Tensor

from hyper_parallel.infer.config import GenerationConfig
from hyper_parallel.infer.masks import describe


def apply_logits_processors(input_ids: Tensor, logits: Tensor, config: GenerationConfig) -> Tensor:
    """Each `processor(input_ids, logits)` in order."""
    for index, processor in enumerate(config.logits_processor or ()):
        logits = processor(input_ids, logits)
        if not isinstance(logits, Tensor):
            raise ValueError(
                f"logits_processor[{index}]={processor!r} returned {describe(logits)}, not a tensor"
            )
    return logits


def should_stop_generation(input_ids: Tensor, logits: Tensor, config: GenerationConfig) -> bool:
    """True when any criterion says stop. One that gives a value for each row says so when all are true."""
    return any(bool(rows.all()) for rows in stop_verdicts(input_ids, logits, config))


def stop_verdicts(input_ids: Tensor, logits: Tensor, config: GenerationConfig) -> list[Tensor]:
    """For each criterion, a bool for each row."""
    rows, verdicts = len(input_ids), []
    for index, criterion in enumerate(config.stopping_criteria or ()):
        verdict = criterion(input_ids, logits)
        try:
            by_row = torch.as_tensor(verdict).flatten().expand(rows)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"stopping_criteria[{index}]={criterion!r} returned {describe(verdict)}, "
                f"not a bool, one value, or one for each of {rows} rows"
            ) from error
        verdicts.append(by_row.to(input_ids.device, torch.bool))
    return verdicts
