"""The decoding loop."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel.distributed.shared_rng import shared_random_state
from hyper_parallel.distributed.state import state_of
from hyper_parallel.distributed.topology import DATA_AXES
from hyper_parallel.infer.callbacks import stop_verdicts
from hyper_parallel.infer.choosing import TokenChooser
from hyper_parallel.infer.config import GenerationConfig
from hyper_parallel.infer.gathering import gather_context_parallel_logits, gather_tensor_parallel_logits
from hyper_parallel.infer.model_defaults import config_of_model
from hyper_parallel.infer.prompts import check_input_ids, prompt_mask
from hyper_parallel.infer.stepping import Stepper, check_model


@torch.no_grad()
def generate(
    model: nn.Module,
    input_ids: Tensor,
    generation_config: GenerationConfig | None = None,
    attention_mask: Tensor | None = None,
    **model_inputs: Any,
) -> Tensor:
    """Returns the left-padded prompts followed by their new tokens, with padding after a row's end.

    The model is a transformers decoder, plain or parallel; the ranks that share it pass the same arguments.
    With no `generation_config` the model's own applies. `model_inputs` (images, say) go to the model.
    """
    check_model(model)
    check_input_ids(model, input_ids)
    config = _settings(model, generation_config, input_ids.shape[1])
    # Tokens are drawn on the model's device, since that is the generator which the ranks share.
    device = next(model.parameters()).device
    prompts = input_ids.to(device, torch.long, copy=True)
    mask = prompt_mask(model, prompts, attention_mask, config)
    stepper = Stepper(model, prompts, mask, model_inputs, config.use_cache)
    with shared_random_state(model):
        return _decode(model, stepper, TokenChooser(config, mask), prompts, config).to(input_ids.device)


def _settings(model: nn.Module, given: GenerationConfig | None, prompt_length: int) -> GenerationConfig:
    if given is None:
        return config_of_model(model, prompt_length)
    if not isinstance(given, GenerationConfig):
        kind = f"{type(given).__module__}.{type(given).__name__}"
        raise ValueError(f"generation_config is a {kind}, not a hyper_parallel.GenerationConfig")
    config = dataclasses.replace(given)  # validates fields that were set after it was made
    if config.prefix_past_key_values is not None:
        raise NotImplementedError("generate has no prefix cache: prefix_past_key_values must be None")
    if config.context_parallel_cache:
        raise NotImplementedError(
            "generate has no context-parallel cache: context_parallel_cache must be False"
        )
    return config


def _decode(
    model: Any, stepper: Stepper, chooser: TokenChooser, sequences: Tensor, config: GenerationConfig
) -> Tensor:
    eos_ids = torch.tensor(config.eos_token_ids, dtype=torch.long, device=sequences.device)
    ended = torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)
    end = sequences.shape[1] + config.max_new_tokens
    while _any_shard_goes_on(model, goes_on := sequences.shape[1] < end and not ended.all()):
        if not goes_on:
            stepper.keep_company(sequences)
            continue
        scores = chooser.scores(sequences, _whole(model, stepper.next_logits(sequences), config))
        tokens = chooser.choose(scores)
        # Without an EOS id, transformers lets a row that a criterion stopped run on with the others.
        if len(eos_ids):
            tokens = tokens.masked_fill(
                ended, eos_ids[0] if config.pad_token_id is None else config.pad_token_id
            )
        sequences = torch.cat([sequences, tokens[:, None]], dim=1)
        ended |= torch.isin(tokens, eos_ids)
        for stopped in stop_verdicts(sequences, scores, config):
            ended |= stopped
    return sequences


def _any_shard_goes_on(model: nn.Module, goes_on: bool) -> bool:
    """Ranks with other prompts need this one's weights and experts until they have ended too."""
    if (state := state_of(model)) is None or state.topology.size(*DATA_AXES) == 1:
        return goes_on
    flag = torch.tensor(int(goes_on), device=state.topology.device)
    for group in state.topology.groups(*DATA_AXES):
        dist.all_reduce(flag, group=group)
    return bool(flag)


def _whole(model: Any, logits: Tensor, config: GenerationConfig) -> Tensor:
    logits = gather_context_parallel_logits(logits, config)
    # Logits that `parallelize` has joined already would be repeated by a second gather.
    if config.gather_logits and logits.shape[-1] < model.config.get_text_config().vocab_size:
        return gather_tensor_parallel_logits(logits, config)
    return logits
