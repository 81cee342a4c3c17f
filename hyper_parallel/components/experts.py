"""Gated experts in two stacked weights, run on tokens that are sorted by expert."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyper_parallel.components.mlp import GATED_MLP
from hyper_parallel.components.sources import joined, numbers, require_known_code, require_same_results
from hyper_parallel.distributed.common.wrapping import changed
from hyper_parallel.distributed.weights.weight_maps import StoredBlock, WeightMap

# All that the forward pass of transformers' plain batched experts mentions.
BATCHED_EXPERTS = frozenset(
    [
        "torch",
        "zeros_like",
        "no_grad",
        "nn",
        "functional",
        "one_hot",
        "num_experts",
        "permute",
        "greater",
        "sum",
        "nonzero",
        "where",
        "linear",
        "gate_up_proj",
        "down_proj",
        "chunk",
        "act_fn",
        "index_add_",
        "to",
        "dtype",
    ]
)


def multiply_by_group(rows: Tensor, weights: Tensor, counts: Sequence[int]) -> Tensor:
    """Each run of rows times its own matrix. An expert without a token stays in the graph."""
    pairs = zip(rows.split(list(counts)), weights.unbind(), strict=True)
    return torch.cat([F.linear(own, weight) for own, weight in pairs])


class BatchedExperts(nn.Module):
    """For batched experts, or a list of gated MLPs that is called as they are: tokens, choices, weights."""

    def __init__(self, module: Any, multiply: Callable[..., Tensor]) -> None:
        super().__init__()
        self.multiply, self._blocks = multiply, {}
        if isinstance(module, nn.ModuleList):
            self.gate_up_proj, self._blocks["gate_up_proj"] = stacked_experts(
                module, ("gate_proj", "up_proj")
            )
            self.down_proj, self._blocks["down_proj"] = stacked_experts(module, ("down_proj",))
        else:
            require_known_code(module, BATCHED_EXPERTS)
            self.gate_up_proj, self.down_proj = module.gate_up_proj, module.down_proj
        first: Any = module[0] if isinstance(module, nn.ModuleList) else module
        self.act_fn = first.act_fn
        count = self.num_experts = len(self.down_proj)
        if not isinstance(module, nn.ModuleList):
            weights = {
                "gate_up_proj": numbers(count, 4, 3, seed=0),
                "down_proj": numbers(count, 3, 2, seed=1),
            }
            call = (
                numbers(2, 3, seed=2),
                torch.tensor([[0], [count - 1]], device="cpu"),
                numbers(2, 1, seed=3),
            )
            with changed(module.config, "_experts_implementation", "eager"):
                require_same_results(module, self, {**weights, "act_fn": torch.tanh}, *call)

    def weight_map(self) -> WeightMap:
        return self._blocks

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        order = top_k_index.flatten().argsort(stable=True)
        counts = top_k_index.flatten().bincount(minlength=self.num_experts).tolist()
        rows = hidden_states[order // top_k_index.shape[1]]
        gate, up = self.multiply(rows, self.gate_up_proj, counts).tensor_split(2, -1)
        results = self.multiply(self.act_fn(gate) * up, self.down_proj, counts)
        by_token = results[order.argsort()].unflatten(0, top_k_index.shape)
        return (by_token * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def stacked_experts(experts: Any, names: Sequence[str]) -> tuple[nn.Parameter, list[StoredBlock]]:
    if type(experts).forward is nn.ModuleList.forward:
        raise ValueError(
            "its block loops over the list itself, so only a replacement of the block can batch it"
        )
    weights, blocks = [], []
    for index, expert in enumerate(experts):
        require_known_code(expert, GATED_MLP)
        if len(list(expert.parameters())) != 3:
            raise ValueError("each expert must have a gate_proj, an up_proj and a down_proj, without biases")
        for place, name in enumerate(names):
            weights.append(weight := expert.get_parameter(f"{name}.weight"))
            blocks.append(
                StoredBlock(f"{index}.{name}.weight", tuple(weight.shape), (index, place * len(weight), 0))
            )
    flat = joined(weights)
    return nn.Parameter(flat.detach().unflatten(0, (len(experts), -1)), flat.requires_grad), blocks
