"""Modules that a recipe can put in the place of any family's, and the factories that it names for that."""

from hyper_parallel.components.attention import FusedQKVAttention
from hyper_parallel.components.experts import BatchedExperts
from hyper_parallel.components.mlp import FusedGateUpMLP
from hyper_parallel.components.norm import RMSNorm
from hyper_parallel.components.replacements import (
    batched_experts,
    fused_gate_up_mlp,
    fused_qkv_attention,
    rms_norm,
    split_image_attention,
)
from hyper_parallel.components.vision_attention import SplitImageAttention
from hyper_parallel.distributed.common.replacement import ReplacementContext
from hyper_parallel.distributed.weights.weight_maps import StoredBlock

__all__ = [
    "BatchedExperts",
    "FusedGateUpMLP",
    "FusedQKVAttention",
    "RMSNorm",
    "ReplacementContext",
    "SplitImageAttention",
    "StoredBlock",
    "batched_experts",
    "fused_gate_up_mlp",
    "fused_qkv_attention",
    "rms_norm",
    "split_image_attention",
]
