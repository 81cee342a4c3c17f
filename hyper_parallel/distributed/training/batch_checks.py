"""Checks a step's batches on all ranks together, so that a bad one raises everywhere before any gradient."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel.distributed.common.agreement import Claim, agree
from hyper_parallel.distributed.common.input_checks import (
    IGNORED,
    require_classes,
    require_fitting_inputs,
    require_known_ids,
    tokens_of,
)
from hyper_parallel.distributed.common.state import ParallelState
from hyper_parallel.distributed.encoder_parallel.whole_batches import BatchEncoder
from hyper_parallel.distributed.pipeline_parallel.stage import Stage
from hyper_parallel.distributed.split_model.call_guard import CallGuard, float_inputs
from hyper_parallel.distributed.training.own_loss import CLASSIFIERS, OwnLoss, count_labels
from hyper_parallel.distributed.training.split_logits import has_the_usual_loss
from hyper_parallel.distributed.training.split_loss import targets_of


def agreed_calls(
    model: Any, state: ParallelState, batches: Any, *, has_a_loss_fn: bool = False
) -> tuple[list[dict[str, Any]], int]:
    """The model's arguments for each batch, and the number of labels on all ranks."""

    def check() -> tuple[list[dict[str, Any]], Claim]:
        if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
            raise ValueError(f"batches={batches!r} is no dict of the model's arguments, nor several")
        state.require(CallGuard).changes.require_none(model)
        calls, labels = [], 0
        for number, batch in enumerate([batches] if isinstance(batches, Mapping) else list(batches)):
            try:
                call, count = _checked_call(model, state, batch, has_a_loss_fn)
            except ValueError as error:
                raise ValueError(f"batches[{number}] on rank {dist.get_rank()}: {error}") from None
            calls.append(call)
            labels += count
        floats = [each for call in calls for each in float_inputs(call)]
        if (stage := state.get(Stage)) and stage.tower:  # in a schedule only the first stage would raise
            floats += [each for call in calls for each in state.require(BatchEncoder).pixels_of(call)]
        return calls, Claim(calls, (len(calls), labels), floats)

    calls, by_shard = agree(state.topology, "batches", check, figures=2)
    lengths, counts = zip(*by_shard, strict=True)
    if len(set(lengths)) > 1 or not calls:
        raise ValueError(f"batches must be equally many on all ranks, and at least one, not {list(lengths)}")
    return calls, sum(counts)


def _checked_call(
    model: Any, state: ParallelState, batch: Any, has_a_loss_fn: bool
) -> tuple[dict[str, Any], int]:
    if not isinstance(batch, Mapping):
        raise ValueError(f"it is a {type(batch).__name__}, not a dict of the model's arguments")
    call = {"use_cache": False, **batch, "return_dict": True}
    call |= {name: each.to(state.topology.device) for name, each in call.items() if isinstance(each, Tensor)}
    if has_a_loss_fn:
        return _call_for_a_loss_fn(model, state, call)
    if own := state.get(OwnLoss):
        return _call_with_own_loss(model, state, call, own)
    if call.get("labels") is None:
        call["labels"] = call.get("shift_labels")
    tokens = tokens_of(call)
    if not isinstance(tokens, Tensor) or not isinstance(call["labels"], Tensor):
        raise ValueError(f"it needs the tensors input_ids and labels, but has {', '.join(batch)}")
    if call["labels"].shape != tokens.shape[:2] or call["labels"].ndim != 2 or not tokens.numel():
        raise ValueError(
            f"the input has shape {tuple(tokens.shape)} and labels {tuple(call['labels'].shape)}; "
            "both must be (rows, length), and not empty"
        )
    for name in ("input_ids", "labels", "shift_labels"):
        kind = getattr(call.get(name), "dtype", type(call.get(name)).__name__)
        if call.get(name) is not None and kind not in (torch.int64, torch.int32):
            raise ValueError(f"{name} is {kind}, not a tensor of int64 or int32")
    require_fitting_inputs(call)
    vocab_size, ignored = model.config.get_text_config().vocab_size, call.get("ignore_index", IGNORED)
    if call.get("input_ids") is not None:
        require_known_ids(tokens, vocab_size)
    if stage := state.get(Stage):
        stage.check(call)
    targets = targets_of(call["labels"], call.get("shift_labels"), ignored)
    if has_the_usual_loss(model) and targets.shape != (shape := (len(tokens), _logits_in_a_row(call))):
        raise ValueError(f"the labels have shape {tuple(targets.shape)}, but the logits will have {shape}")
    require_classes(targets, vocab_size, ignored)
    return call, int((targets != ignored).sum())


def _call_with_own_loss(
    model: Any, state: ParallelState, call: dict[str, Any], own: OwnLoss
) -> tuple[dict[str, Any], int]:
    """Its labels may be of rows, or of another sequence than the input."""
    if not isinstance(labels := call.get("labels"), Tensor) or "shift_labels" in call:
        raise ValueError(
            f"the loss of {type(model).__name__} needs the tensor labels, and takes no shift_labels"
        )
    if isinstance(head := model.get_output_embeddings(), nn.Linear) and not labels.is_floating_point():
        require_classes(labels, head.out_features)
    elif _classifies(model, labels):
        _require_a_class_each(model, labels, tokens_of(call))
    return _fitted(model, state, call), own.count(labels)


def _classifies(model: Any, labels: Tensor) -> bool:
    if getattr(model, "loss_type", None) not in CLASSIFIERS or labels.is_floating_point():
        return False
    return model.config.num_labels > 1 and model.config.problem_type in (None, "single_label_classification")


def _require_a_class_each(model: Any, labels: Tensor, tokens: Any) -> None:
    if (unknown := (labels != IGNORED) & ((labels < 0) | (labels >= model.config.num_labels))).any():
        raise ValueError(
            f"labels holds {labels[unknown][0].item()}, but num_labels={model.config.num_labels}"
        )
    if isinstance(tokens, Tensor):
        shape = tokens.shape[: 1 if model.loss_type == "ForSequenceClassification" else 2]
        if labels.numel() != shape.numel():
            raise ValueError(f"labels has shape {tuple(labels.shape)}, but the model needs {tuple(shape)}")


def _call_for_a_loss_fn(model: Any, state: ParallelState, call: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """The labels may have any shape. Where they are a causal model's tokens, the first predicts nothing."""
    if not isinstance(labels := call.get("labels"), Tensor) or "shift_labels" in call:
        raise ValueError("loss_fn needs the tensor labels, and takes no shift_labels")
    own, tokens = state.get(OwnLoss), tokens_of(call)
    is_causal = (
        own.kind == "mean_over_next_labels" if own else hasattr(model, "prepare_inputs_for_generation")
    )
    if (
        is_causal
        and not labels.is_floating_point()
        and tokens is not None
        and labels.shape == tokens.shape[:2]
    ):
        labels = labels[:, 1:]
    return _fitted(model, state, call), count_labels(labels)


def _fitted(model: Any, state: ParallelState, call: dict[str, Any]) -> dict[str, Any]:
    if "use_cache" not in inspect.signature(model.forward).parameters:
        del call["use_cache"]
    if stage := state.get(Stage):
        stage.check(call)
    return call


def _logits_in_a_row(call: Mapping[str, Any]) -> int:
    kept = 0 if call.get("logits_to_keep") is None else call["logits_to_keep"]
    positions = torch.arange(call["labels"].shape[1], device=call["labels"].device)
    return len(positions[-kept:] if isinstance(kept, int) else positions[kept])
