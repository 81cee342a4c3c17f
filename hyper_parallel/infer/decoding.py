"""The decoding loop."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

from hyper_parallel.distributed.common.agreement import Claim, agree
from hyper_parallel.distributed.common.state import compute_device, state_of, without_peft
from hyper_parallel.distributed.common.topology import DATA_AXES, MODEL_AXES
from hyper_parallel.distributed.split_model.decoding_mode import decoding
from hyper_parallel.distributed.split_model.sampling_rng import shared_random_state
from hyper_parallel.infer.callbacks import stop_verdicts
from hyper_parallel.infer.choosing import TokenChooser
from hyper_parallel.infer.config import GenerationConfig
from hyper_parallel.infer.gathering import gather_context_parallel_logits, gather_tensor_parallel_logits
from hyper_parallel.infer.keywords import Request
from hyper_parallel.infer.prefixes import context_group, start_of
from hyper_parallel.infer.prompts import check_input_ids, prompt_mask
from hyper_parallel.infer.stepping import Stepper, check_model

_STEERING = (
    *("max_new_tokens", "eos_token_ids", "pad_token_id", "use_cache", "context_parallel_cache"),
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
)


@torch.no_grad()
def generate(
    model: nn.Module,
    input_ids: Tensor,
    generation_config: "GenerationConfig | transformers.GenerationConfig | None" = None,
    attention_mask: Tensor | None = None,
    *,
    streamer: Any = None,
    **keywords: Any,
) -> Any:
    """Returns the left-padded prompts followed by their new tokens, with padding after a row's end.

    The model is a transformers decoder, plain or parallel; the ranks that share it pass the same arguments.
    With no `generation_config` the model's own applies. `keywords` that name a setting override it, and the
    others (images, say) go to the model. A setting that this loop lacks hands the call to `model.generate`.
    A transformers `streamer` gets the prompts and then each step's tokens, on the ranks that pass one.
    """
    model = without_peft(model)
    request = Request(model, generation_config, keywords)
    try:
        if request.needs_transformers():
            sequences = request.run_in_transformers(input_ids, attention_mask, streamer)
            streamer = None  # which has been ended
            return sequences
        call = _agreed_call(model, input_ids, request, attention_mask)
        if streamer is not None:
            streamer.put(input_ids.cpu())
        with shared_random_state(model), decoding(model):
            return _decode(model, call, streamer).to(input_ids.device)
    finally:
        if streamer is not None:  # also after an error, or its reader would wait for ever
            streamer.end()


@torch.no_grad()
def prefill(
    model: nn.Module,
    input_ids: Tensor,
    generation_config: GenerationConfig | None = None,
    attention_mask: Tensor | None = None,
    **model_inputs: Any,
) -> Any:
    """The cache of `input_ids`, for `prefix_past_key_values`. It remembers its mask and its positions.

    With `context_parallel_cache` it holds only this rank's share. A prefix in the config comes before it.
    """
    model = without_peft(model)
    config = generation_config or GenerationConfig(pad_token_id=None)
    call = _agreed_call(
        model, input_ids, Request(model, config, model_inputs), attention_mask, is_prefix=True
    )
    call.stepper.next_logits(call.prompts)
    (start := call.stepper.after_the_prompts()).note_on_cache()
    return start.cache


@dataclasses.dataclass(frozen=True)
class _Call:
    config: GenerationConfig
    prompts: Tensor
    stepper: Stepper
    chooser: TokenChooser
    # On any of the ranks that share its rows, or that of another data shard.
    has_callbacks: bool = False


def _agreed_call(
    model: nn.Module,
    input_ids: Tensor,
    request: Request,
    attention_mask: Tensor | None,
    is_prefix: bool = False,
) -> _Call:
    def check() -> tuple[_Call, Claim]:
        check_model(model)
        check_input_ids(model, input_ids)
        config, inputs = request.config(input_ids.shape[1]), request.model_inputs
        # Tokens are drawn on the model's device, since that is the generator which the ranks share.
        prompts = input_ids.to(compute_device(model), torch.long, copy=True)
        mask = prompt_mask(model, prompts, attention_mask, config, is_prefix)
        stepper = Stepper(model, prompts, mask, inputs, config, start_of(model, mask, config))
        steering = repr([getattr(config, name) for name in _STEERING]).encode()
        shared = {"ids": prompts, "mask": stepper.mask, "settings": torch.tensor(list(steering))}
        claim = Claim([inputs, shared], [bool(config.logits_processor or config.stopping_criteria)])
        return _Call(config, prompts, stepper, TokenChooser(config, mask)), claim

    if (state := state_of(model) if isinstance(model, nn.Module) else None) is None:
        return check()[0]
    call, by_shard = agree(state.topology, "the prompts or settings", check, figures=1)
    return dataclasses.replace(call, has_callbacks=any(flag for (flag,) in by_shard))


def _decode(model: Any, call: _Call, streamer: Any) -> Tensor:
    config, sequences, leaders = call.config, call.prompts, _groups_to_lead(model, call)
    eos_ids = torch.tensor(config.eos_token_ids, dtype=torch.long, device=sequences.device)
    ended = torch.zeros(len(sequences), dtype=torch.long, device=sequences.device)
    end = sequences.shape[1] + config.max_new_tokens
    state = state_of(model)
    data_groups = list(state.topology.groups(*DATA_AXES)) if state else []

    def the_firsts(own: Tensor) -> Tensor:
        for group in leaders:
            dist.broadcast(own, group=group, group_src=0)
        return own

    def any_shard_goes_on(goes_on: bool) -> bool:
        """Ranks with other prompts need this one's weights and experts until they have ended too."""
        flag = torch.tensor(int(goes_on), device=sequences.device)
        for group in data_groups:
            dist.all_reduce(flag, group=group)
        return bool(flag)

    while any_shard_goes_on(goes_on := sequences.shape[1] < end and not ended.all()):
        if not goes_on:
            call.stepper.keep_company(sequences)
            continue
        scores = call.chooser.scores(sequences, _whole(model, call.stepper.next_logits(sequences), config))
        tokens = the_firsts(call.chooser.choose(scores))
        # Without an EOS id, transformers lets a row that a criterion stopped run on with the others.
        if len(eos_ids):
            pad = eos_ids[0] if config.pad_token_id is None else config.pad_token_id
            tokens = tokens.masked_fill(ended.bool(), pad)
        sequences = torch.cat([sequences, tokens[:, None]], dim=1)
        if streamer is not None:
            streamer.put(tokens.cpu())
        ended |= torch.isin(tokens, eos_ids)
        for stopped in stop_verdicts(sequences, scores, config):
            ended |= stopped
        the_firsts(ended)
    return sequences


def _groups_to_lead(model: nn.Module, call: _Call) -> list[dist.ProcessGroup]:
    """Those whose first rank decides: a callback may read a clock, and plain models draw apart."""
    state, config, groups = state_of(model), call.config, list[dist.ProcessGroup]()
    if state and call.has_callbacks:
        groups += state.topology.groups(*MODEL_AXES)
    is_outside_mesh = config.context_parallel_cache and not (state and state.topology.size("cp") > 1)
    if is_outside_mesh and (group := context_group(model, config)):
        groups.append(group)
    if state is None and config.gather_logits and config.logits_process_group and dist.is_initialized():
        groups += [config.logits_process_group] * (dist.get_world_size(config.logits_process_group) > 1)
    return groups


def _whole(model: Any, logits: Tensor, config: GenerationConfig) -> Tensor:
    logits = gather_context_parallel_logits(logits, config)
    # Logits that `parallelize` has joined already would be repeated by a second gather.
    if config.gather_logits and logits.shape[-1] < model.config.get_text_config().vocab_size:
        return gather_tensor_parallel_logits(logits, config)
    return logits
