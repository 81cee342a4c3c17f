"""transformers' methods that would go wrong on a split model, made to work on all ranks together."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hyper_parallel.distributed.common.agreement import Claim, agree
from hyper_parallel.distributed.common.input_checks import require_known_ids
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.common.topology import MODEL_AXES, Topology
from hyper_parallel.distributed.encoder_parallel.whole_batches import BatchEncoder
from hyper_parallel.distributed.pipeline_parallel.stage import stage_of
from hyper_parallel.distributed.split_model.decoding_mode import decoding
from hyper_parallel.distributed.split_model.sampling_rng import shared_random_state

_INITIALISERS = ("to_empty", "init_weights", "initialize_weights", "_init_weights")


def make_methods_collective(model: nn.Module) -> None:
    methods: dict[str, Callable[..., Any]] = {"generate": _generate}
    if (state := state_of(model)) and state.topology.mesh.size() > 1:
        methods |= {
            "tie_weights": _keep_ties,
            "load_adapter": _refuse_to_load_an_adapter,
            "resize_token_embeddings": _keep_the_vocabulary,
            "_get_static_cache_init_shape": _no_shape_in_advance,
            **{name: functools.partial(_refuse_to_initialise, name) for name in _INITIALISERS},
        }
    for name, method in methods.items():
        if hasattr(model, name):
            vars(model)[name] = functools.partial(method, model)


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
    # With None, ranks that shard the weights go on until all have finished. Some models default to False.
    if "synced_gpus" in list(inspect.signature(type(model).generate).parameters)[2 + len(args) :]:
        kwargs.setdefault("synced_gpus", None)
    encoder = state.get(BatchEncoder)
    with (
        shared_random_state(model),
        decoding(model),
        encoder.ahead_of_calls(call) if encoder else contextlib.nullcontext(),
    ):
        # Some models give the first argument another name, under which it may have come.
        positional = (inputs, *args) if args or inputs is not None else ()
        return type(model).generate(model, *positional, **kwargs)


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


def _keep_ties(model: Any, *args: Any, **kwargs: Any) -> None:
    """Splitting kept them. Under pp transformers would not find the other end."""
    stage, head = stage_of(model), model.get_output_embeddings()
    if stage:
        is_untied = hasattr(model, "prepare_inputs_for_generation") and not stage.ties.origins
    else:
        is_untied = head is not None and head.weight is not model.get_input_embeddings().weight
    if is_untied and getattr(model.config, "tie_word_embeddings", False):
        raise NotImplementedError("the head was not tied when the model was split; tie it before parallelize")


def _keep_the_vocabulary(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *args: Any, **_: Any
) -> nn.Module:
    size = model.config.get_text_config().vocab_size
    wanted = size if new_num_tokens is None else new_num_tokens
    if wanted + -wanted % (pad_to_multiple_of or 1) != size:
        raise NotImplementedError(
            f"a split model can't change its vocabulary of {size}; "
            "load it with transformers, and call resize_token_embeddings before parallelize"
        )
    return model.get_input_embeddings()


def _refuse_to_load_an_adapter(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "transformers' load_adapter would put whole tensors in the place of a split adapter's; "
        "call peft.PeftModel.from_pretrained(model, path)"
    )


def _no_shape_in_advance(model: nn.Module) -> None:
    """A private hook of transformers. A static cache then takes the shape of the heads that a rank has."""


def _refuse_to_initialise(method: str, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        f"{method} can't initialise a split model: shards would be equal, or replicas unequal; "
        "initialise the model before parallelize, or use hyper_parallel.from_config"
    )
