"""A vision tower's attention, for images that may be cut over several ranks."""

from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.components.sources import function_beside, require_known_code
from hyper_parallel.distributed.encoder_parallel.bucket import Bucket, attend_within

# All that the forward pass of packed rotary attention mentions, in transformers' words.
PACKED_ATTENTION = frozenset(
    [
        "shape",
        "qkv",
        "reshape",
        "num_heads",
        "permute",
        "unbind",
        "apply_rotary_pos_emb_vision",
        "transpose",
        "unsqueeze",
        "ALL_ATTENTION_FUNCTIONS",
        "get_interface",
        "config",
        "_attn_implementation",
        "eager_attention_forward",
        "is_flash_attention_requested",
        "get_max_seqlen",
        "scaling",
        "training",
        "attention_dropout",
        "zip",
        "torch",
        "cat",
        "contiguous",
        "proj",
        "split",
        "tolist",
    ]
)


class SplitImageAttention(nn.Module):
    """With a `bucket`, the rows are this rank's segments, and `cu_seqlens` still describes whole images."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        require_known_code(module, PACKED_ATTENTION)
        self.qkv, self.proj = module.qkv, module.proj
        self.num_heads, self.scaling = module.num_heads, module.scaling
        self.attention_dropout = module.attention_dropout
        self.rotate = function_beside(module, "apply_rotary_pos_emb_vision")

    def forward(
        self,
        hidden_states: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        bucket: Bucket | None = None,
        **kwargs: Any,
    ) -> Tensor:
        query, key, value = self.qkv(hidden_states).unflatten(1, (3, self.num_heads, -1)).unbind(1)
        query, key = self.rotate(query, key, *position_embeddings)
        inputs_HN3D = torch.stack([each.transpose(0, 1) for each in (query, key, value)], 2)
        attend = bucket.attend if bucket else attend_within
        dropout = self.attention_dropout if self.training else 0.0
        output_HND = attend(inputs_HN3D, cu_seqlens.diff().tolist(), self.scaling, dropout)
        return self.proj(output_HND.transpose(0, 1).flatten(1))
