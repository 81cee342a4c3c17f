"""The parts of a decoding loop, for those who write their own."""

from hyper_parallel.infer.callbacks import apply_logits_processors, should_stop_generation
from hyper_parallel.infer.config import GenerationConfig
from hyper_parallel.infer.gathering import (
    gather_context_parallel_logits,
    gather_tensor_parallel_logits,
    prepare_logits_for_sampling,
)
from hyper_parallel.infer.masks import append_attention_mask, build_causal_mask, build_position_ids

__all__ = [
    "GenerationConfig",
    "append_attention_mask",
    "apply_logits_processors",
    "build_causal_mask",
    "build_position_ids",
    "gather_context_parallel_logits",
    "gather_tensor_parallel_logits",
    "prepare_logits_for_sampling",
    "should_stop_generation",
]
