"""A gated MLP with one projection for the gate and the values."""

from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.components.sources import fused_linear, numbers, require_known_code, require_same_results
from hyper_parallel.distributed.weights.weight_maps import WeightMap

GATED_MLP = ("gate_proj", "up_proj", "down_proj", "act_fn", "gate_up_proj", "activation_fn", "chunk")


class FusedGateUpMLP(nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        require_known_code(module, GATED_MLP)
        self.gate_up_proj, self._blocks = fused_linear(module, ("gate_proj", "up_proj"), "gate_up_proj")
        self.down_proj = module.down_proj
        self.act_fn = module.act_fn if hasattr(module, "act_fn") else module.activation_fn
        both = numbers(2, 6, seed=0)
        stand_ins = {"gate_up_proj": both.add, "gate_proj": both[:, :3].add, "up_proj": both[:, 3:].add}
        others = {"down_proj": torch.clone, "act_fn": torch.tanh, "activation_fn": torch.tanh}
        require_same_results(module, self, stand_ins | others, numbers(2, 1, seed=1))

    def weight_map(self) -> WeightMap:
        return self._blocks

    def forward(self, hidden_states: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(hidden_states).tensor_split(2, -1)
        return self.down_proj(self.act_fn(gate) * up)
