"""What `generate` needs beside a batch, and the tokens that its result begins with."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from conformance.families.reference import reference_config
from conformance.families.signatures import is_encoder_decoder, takes
from conformance.families.subject import Subject

START = "decoder_start_token_id"
# Many such configs turn these on, and then a token is not the best of its logits.
_UNFORCED = ("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens")
# Without it, a model for long audio decodes again after each token that it takes for a timestamp.
_IN_ONE_CALL = "force_unique_generate_call"
DECODER_OPTIONS = (START, *_UNFORCED, "no_repeat_ngram_size", "min_length", _IN_ONE_CALL)


def decoder_options(subject: Subject) -> dict[str, Any]:
    """Empty unless the model is an encoder-decoder."""
    if not is_encoder_decoder(subject):
        return {}
    start = getattr(reference_config(subject), START, None) or 0
    options = {START: start, **dict.fromkeys(_UNFORCED), "no_repeat_ngram_size": 0, "min_length": 0}
    return options | ({_IN_ONE_CALL: True} if takes(subject, _IN_ONE_CALL, "generate") else {})


def prompts_of(arguments: Mapping[str, Any]) -> Tensor:
    """An encoder-decoder's are its start token."""
    if START not in arguments:
        return arguments["input_ids"]
    source = next(iter(tensors_of(arguments).values()))
    return torch.full((len(source), 1), arguments[START], device=source.device)


def tensors_of(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
