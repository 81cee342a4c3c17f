"""Decoder attention with one projection for queries, keys and values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.components.sources import (
    function_beside,
    fused_linear,
    numbers,
    require_known_code,
    require_same_results,
)
from hyper_parallel.distributed.common.wrapping import changed
from hyper_parallel.distributed.weights.weight_maps import WeightMap

# All that the forward pass of rotary attention mentions, in transformers' words.
ROTARY_ATTENTION = frozenset(
    [
        "shape",
        "head_dim",
        "view",
        "reshape",
        "transpose",
        "contiguous",
        "q_proj",
        "k_proj",
        "v_proj",
        "qkv_proj",
        "o_proj",
        "q_norm",
        "k_norm",
        "config",
        "num_attention_heads",
        "num_key_value_heads",
        "apply_rotary_pos_emb",
        "update",
        "layer_idx",
        "ALL_ATTENTION_FUNCTIONS",
        "get_interface",
        "_attn_implementation",
        "eager_attention_forward",
        "training",
        "attention_dropout",
        "scaling",
        "sliding_window",
        "getattr",
    ]
)


def run_attention(block: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    """The kernel that the config asks for, from transformers' registry."""
    # Here, since it imports all of transformers' modeling code.
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    kernel = ALL_ATTENTION_FUNCTIONS.get_interface(block.config._attn_implementation, block.eager_kernel)
    return kernel(block, query, key, value, mask, **options)


def require_same_attention(source: nn.Module, block: Any) -> None:
    heads = {
        "q_proj": block.num_heads,
        "k_proj": block.num_key_value_heads,
        "v_proj": block.num_key_value_heads,
    }
    outputs = {
        name: numbers(1, 3, heads[name] * block.head_dim, seed=seed) for seed, name in enumerate(heads)
    }
    outputs["qkv_proj"] = torch.cat(list(outputs.values()), -1)
    stand_ins: dict[str, Any] = {name: output.add for name, output in outputs.items()}
    stand_ins |= {"o_proj": torch.clone, "q_norm": torch.tanh, "k_norm": torch.sin}
    tables = numbers(1, 3, block.head_dim, seed=3), numbers(1, 3, block.head_dim, seed=4)
    with changed(block.config, "_attn_implementation", "eager"):
        require_same_results(source, block, stand_ins, numbers(1, 3, 1, seed=5), tables, None)


class FusedQKVAttention(nn.Module):
    """For rotary attention with grouped heads, and with or without a norm on each query and key head."""

    def __init__(self, module: Any, attend: Callable[..., Any]) -> None:
        super().__init__()
        require_known_code(module, ROTARY_ATTENTION)
        self.qkv_proj, self._blocks = fused_linear(module, ("q_proj", "k_proj", "v_proj"), "qkv_proj")
        self.o_proj = module.o_proj
        self.q_norm, self.k_norm = (getattr(module, name, None) for name in ("q_norm", "k_norm"))
        self.config, self.layer_idx, self.head_dim = module.config, module.layer_idx, module.head_dim
        if self.q_norm is not None and any(
            each.shape != (self.head_dim,) for each in self.q_norm.parameters()
        ):
            raise ValueError("q_norm spans several heads, and the component norms each on its own")
        self.num_heads = self.o_proj.in_features // self.head_dim
        self.num_key_value_groups = module.num_key_value_groups
        self.num_key_value_heads = self.num_heads // self.num_key_value_groups
        self.scaling, self.attention_dropout = module.scaling, module.attention_dropout
        self.is_causal = module.is_causal
        self.sliding_window = getattr(module, "sliding_window", getattr(self.config, "sliding_window", None))
        self.rotate = function_beside(module, "apply_rotary_pos_emb")
        self.eager_kernel = function_beside(module, "eager_attention_forward")
        self.attend = attend
        require_same_attention(module, self)

    def weight_map(self) -> WeightMap:
        return self._blocks

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Any = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        heads_BSHD = self.qkv_proj(hidden_states).unflatten(-1, (-1, self.head_dim))
        query, key, value = heads_BSHD.split([self.num_heads, *[self.num_key_value_heads] * 2], -2)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = self.rotate(query.transpose(1, 2), key.transpose(1, 2), *position_embeddings)
        value = value.transpose(1, 2)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx, kwargs=kwargs)
        dropout = self.attention_dropout if self.training else 0.0
        options = {"dropout": dropout, "scaling": self.scaling, "sliding_window": self.sliding_window}
        output_BSHD, weights = self.attend(self, query, key, value, attention_mask, **options, **kwargs)
        return self.o_proj(output_BSHD.flatten(-2)), weights
