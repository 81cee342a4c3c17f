"""The Qwen2-VL tower, as the encoder runtime sees it."""

from hyper_parallel.components import SplitImageAttention
from hyper_parallel.distributed.encoder_parallel.contracts import EncoderParallelAdapterSpec
from hyper_parallel.models.qwen2_vl.adapter.tower import TowerAdapter

__all__ = ["ENCODER"]

ENCODER = EncoderParallelAdapterSpec(
    isolated_subtrees=("*visual",),
    attention_pattern="*visual.blocks.*.attn",
    replacement_attention_type=SplitImageAttention,
    bind=TowerAdapter,
)
