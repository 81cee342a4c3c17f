"""Checks a step's batches on all ranks together, so that a bad one raises everywhere before any gradient."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from hyper_parallel.distributed.agreement import Claim, agree
from hyper_parallel.distributed.split_loss import IGNORED, require_classes, targets_of
from hyper_parallel.distributed.state import ParallelState
from hyper_parallel.distributed.tensor_parallel.boundaries import require_known_ids


def agreed_calls(model: Any, state: ParallelState, batches: list[Any]) -> tuple[list[dict[str, Any]], int]:
    """The model's arguments for each batch, and the number of labels on all ranks."""

    def check() -> tuple[list[dict[str, Any]], Claim]:
        calls, labels = [], 0
        for number, batch in enumerate(batches):
            try:
                call, count = _checked_call(model, state, batch)
            except ValueError as error:
                raise ValueError(f"batches[{number}] on rank {dist.get_rank()}: {error}") from None
            calls.append(call)
            labels += count
        return calls, Claim(calls, (len(calls), labels))

    calls, by_shard = agree(state.topology, "batches", check, figures=2)
    lengths, counts = zip(*by_shard, strict=True)
    if len(set(lengths)) > 1 or not batches:
        raise ValueError(f"batches must be equally many on all ranks, and at least one, not {list(lengths)}")
    return calls, sum(counts)


def _checked_call(model: Any, state: ParallelState, batch: Any) -> tuple[dict[str, Any], int]:
    if not isinstance(batch, Mapping):
        raise ValueError(f"it is a {type(batch).__name__}, not a dict of the model's arguments")
    call = {"use_cache": False, **batch, "return_dict": True}
    call |= {name: each.to(state.topology.device) for name, each in call.items() if isinstance(each, Tensor)}
    if call.get("labels") is None:
        call["labels"] = call.get("shift_labels")
    tokens = call.get("inputs_embeds" if call.get("input_ids") is None else "input_ids")
    if not isinstance(tokens, Tensor) or not isinstance(call["labels"], Tensor):
        raise ValueError(f"it needs the tensors input_ids and labels, but has {', '.join(batch)}")
    if call["labels"].shape != tokens.shape[:2] or call["labels"].ndim != 2 or not tokens.numel():
        raise ValueError(
            f"the input has shape {tuple(tokens.shape)} and labels {tuple(call['labels'].shape)}; "
            "both must be (rows, length), and not empty"
        )
    vocab_size, ignored = model.config.get_text_config().vocab_size, call.get("ignore_index", IGNORED)
    if call.get("input_ids") is not None:
        require_known_ids(tokens, vocab_size)
    if state.stage:
        state.stage.check(call)
    targets = targets_of(call["labels"], call.get("shift_labels"), ignored)
    require_classes(targets, vocab_size, ignored)
    return call, int((targets != ignored).sum())
