"""The Qwen2.5-VL tower, as the encoder runtime sees it."""

from hyper_parallel.distributed.encoder_parallel.contracts import EncoderParallelAdapterSpec
from hyper_parallel.models.qwen2_5_vl.adapter.tower import TowerAdapter

__all__ = ["ENCODER"]

ENCODER = EncoderParallelAdapterSpec(
    isolated_subtrees=("*visual",),
    attention_pattern="*visual.blocks.*.attn",
    replacement_attention_type=None,
    bind=TowerAdapter,
)
