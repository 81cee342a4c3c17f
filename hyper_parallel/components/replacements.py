"""Factories for `replace_module`. Each is one call, so that the generator can read it."""

from torch import nn

from hyper_parallel.components.attention import FusedQKVAttention, run_attention
from hyper_parallel.components.experts import BatchedExperts, multiply_by_group
from hyper_parallel.components.mlp import FusedGateUpMLP
from hyper_parallel.components.norm import RMSNorm
from hyper_parallel.components.vision_attention import SplitImageAttention
from hyper_parallel.distributed.common.replacement import ReplacementContext, module_replacement


@module_replacement(only_rearranges=True)
def fused_qkv_attention(*, module: nn.Module, module_fqn: str, context: ReplacementContext) -> nn.Module:
    return FusedQKVAttention(module=module, attend=run_attention)


@module_replacement(only_rearranges=True)
def fused_gate_up_mlp(*, module: nn.Module, module_fqn: str, context: ReplacementContext) -> nn.Module:
    return FusedGateUpMLP(module=module)


@module_replacement(only_rearranges=True)
def rms_norm(
    *, module: nn.Module, module_fqn: str, context: ReplacementContext, eps: float | None = None
) -> nn.Module:
    return RMSNorm(module=module, eps=eps)


@module_replacement(only_rearranges=True)
def batched_experts(*, module: nn.Module, module_fqn: str, context: ReplacementContext) -> nn.Module:
    return BatchedExperts(module=module, multiply=multiply_by_group)


@module_replacement(only_rearranges=True)
def split_image_attention(*, module: nn.Module, module_fqn: str, context: ReplacementContext) -> nn.Module:
    return SplitImageAttention(module=module)
