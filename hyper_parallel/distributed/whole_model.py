"""transformers' methods that would go wrong on a split model, made to work on all ranks together."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hyper_parallel.distributed.agreement import Claim, agree
from hyper_parallel.distributed.checkpoint.pretrained_saving import save_pretrained
from hyper_parallel.distributed.decoding_mode import decoding
from hyper_parallel.distributed.shared_rng import shared_random_state
from hyper_parallel.distributed.state import state_of
from hyper_parallel.distributed.tensor_parallel.boundaries import require_known_ids
from hyper_parallel.distributed.topology import MODEL_AXES, Topology
from hyper_parallel.distributed.wrapping import Forward, wrap_forward


def make_methods_collective(model: nn.Module) -> None:
    for name, method in (("generate", _generate), ("save_pretrained", _save_pretrained)):
        if hasattr(model, name):
            vars(model)[name] = functools.partial(method, model)


def share_random_draws(model: nn.Module, modules: Iterable[nn.Module]) -> None:
    """With noise of its own on each rank, the replicated weights would drift apart."""
    for module in modules:
        if isinstance(module, nn.Dropout):
            vars(module)["forward"] = functools.partial(_drop_alike, model, module)
        elif getattr(module, "jitter_noise", 0):
            wrap_forward(module, functools.partial(_jitter_alike, model, module))


@torch.no_grad()
def _generate(model: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Left alone, ranks would sample different tokens and sum unrelated parts."""
    state = state_of(model)
    assert state
    call = {"input_ids": inputs, **kwargs}
    settings = kwargs.get("generation_config") or model.generation_config
    given = list(kwargs.get("stopping_criteria") or ())
    if (seconds := kwargs.get("max_time", settings.max_time)) is not None:
        given.append(transformers.MaxTimeCriteria(seconds))
        kwargs["max_time"] = None
    # transformers looks for the criteria with these attributes, which answer alike anyway.
    plain = [each for each in given if hasattr(each, "max_length") or hasattr(each, "eos_token_id")]
    others = transformers.StoppingCriteriaList(each for each in given if each not in plain)
    check = functools.partial(_check_prompts, model, call, len(others))
    if any(count for (count,) in agree(state.topology, "the prompts", check, figures=1)[1]):
        kwargs["stopping_criteria"] = transformers.StoppingCriteriaList(
            [*plain, _Together(others, state.topology)]
        )
    with (
        shared_random_state(model),
        decoding(model),
        state.encoder.ahead_of_calls(call) if state.encoder else contextlib.nullcontext(),
    ):
        return type(model).generate(model, inputs, *args, **kwargs)


def _check_prompts(model: Any, call: dict[str, Any], criteria: int) -> tuple[None, Claim]:
    if isinstance(ids := call["input_ids"], Tensor) and not ids.is_floating_point():
        if not ids.numel() and call.get("inputs_embeds") is None:
            raise ValueError(f"input_ids is empty: it has the shape {tuple(ids.shape)}")
        if size := getattr(model.get_input_embeddings(), "num_embeddings", None):
            require_known_ids(ids, size)
    return None, Claim([call], [criteria])


class _Together(transformers.StoppingCriteria):
    """The first rank's verdict on all. One that reads a clock would else leave some ranks waiting."""

    def __init__(self, criteria: Any, topology: Topology) -> None:
        self._criteria, self._topology = criteria, topology

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        by_row = self._criteria(input_ids, scores, **kwargs).long()
        self._topology.take_from_first(by_row, *MODEL_AXES)
        return by_row.bool()


def _drop_alike(model: nn.Module, dropout: nn.Dropout, inputs: Tensor) -> Tensor:
    is_on = dropout.training and dropout.p
    with shared_random_state(model, ("cp", "tp")) if is_on else contextlib.nullcontext():
        return type(dropout).forward(dropout, inputs)


def _jitter_alike(model: nn.Module, block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with shared_random_state(model, ("cp", "tp")) if block.training else contextlib.nullcontext():
        return forward(*args, **kwargs)


def _save_pretrained(model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
    """Under transformers' name for the folder."""
    save_pretrained(model, save_directory, *args, **kwargs)
