"""Checks a step's batches on all ranks together, so that a bad one raises everywhere before any gradient."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from hyper_parallel.distributed.split_loss import IGNORED, require_classes, targets_of
from hyper_parallel.distributed.state import ParallelState
from hyper_parallel.distributed.tensor_parallel.boundaries import require_known_ids
from hyper_parallel.distributed.topology import DATA_AXES, MODEL_AXES


def agreed_calls(model: Any, state: ParallelState, batches: list[Any]) -> tuple[list[dict[str, Any]], int]:
    """The model's arguments for each batch, and the number of labels on all ranks."""
    calls, labels, problem = [], 0, None
    for number, batch in enumerate(batches):
        try:
            call, count = _checked_call(model, state, batch)
        except ValueError as error:
            problem = f"batches[{number}] on rank {dist.get_rank()}: {error}"
            break
        calls.append(call)
        labels += count
    problems, fingerprints = zip(
        *state.topology.gather((problem, _fingerprint(calls)), *MODEL_AXES), strict=True
    )
    problem = next(filter(None, problems), None)
    if not problem and len(set(fingerprints)) > 1:
        problem = (
            f"batches differ between rank {dist.get_rank()} and one that shares its rows; "
            "only ranks that differ on dp or fsdp may have other batches"
        )
    problems, lengths, counts = zip(
        *state.topology.gather((problem, len(batches), labels), *DATA_AXES), strict=True
    )
    if problem := next(filter(None, problems), None):
        raise ValueError(problem)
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


def _fingerprint(calls: list[dict[str, Any]]) -> int:
    """Of the shapes, and of the tensors of whole numbers. Floats may differ by rounding."""
    crc = 0
    for call in calls:
        for name in sorted(name for name, each in call.items() if isinstance(each, Tensor)):
            crc = zlib.crc32(f"{name}{tuple(call[name].shape)}".encode(), crc)
            if not call[name].is_floating_point():
                crc = zlib.crc32(call[name].cpu().numpy().tobytes(), crc)
    return crc
