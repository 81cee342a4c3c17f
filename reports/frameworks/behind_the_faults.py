"""torchtitan's port with its faults repaired or its limits ignored, to see what those hide."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples/frameworks"))

import repairs
from torchtitan_port import Llama, Torchtitan


class WithTheRoutersSum(Torchtitan):
    def build(self, hf, mesh, ep=1):
        model = super().build(hf, mesh, ep)
        if self.dims.tp > 1:
            repairs.sum_the_scores_gradient(model, self.dims.get_mesh("tp"))
        return model


class WithBothSums(WithTheRoutersSum):
    def build(self, hf, mesh, ep=1):
        model = super().build(hf, mesh, ep)
        if self.dims.tp > 1 and ep > 1:
            repairs.sum_the_routed_tokens_gradient(model, self.dims.get_mesh("tp"))
        return model


class AnySizes(WithBothSums):
    declines = tuple(each for each in Torchtitan.declines if each != "uneven_splits")


class LlamaOfAnySizes(Llama):
    declines = tuple(each for each in Llama.declines if each != "uneven_splits")


class InBfloat16(Torchtitan):
    """As torchtitan trains by default. Only its FSDP casts the weights."""

    axes, mixed_precision = ("fsdp",), True
    declines = tuple(each for each in Torchtitan.declines if each != "bfloat16")
