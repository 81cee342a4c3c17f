"""How a block of each archetype is split. The block's own code still routes, gates and adds."""

from hyper_parallel.distributed.expert_parallel.archetypes import MoeBlock
from hyper_parallel.distributed.expert_parallel.plan import ExpertPlan
from hyper_parallel.distributed.tensor_parallel.blocks import MlpParts
from hyper_parallel.distributed.tensor_parallel.plan import TensorParallelPlan


def split_routed(
    block: MoeBlock, experts: ExpertPlan, tensors: TensorParallelPlan | None, parts: MlpParts
) -> None:
    experts.deal(block.experts, block.count)


def split_with_shared_expert(
    block: MoeBlock, experts: ExpertPlan, tensors: TensorParallelPlan | None, parts: MlpParts
) -> None:
    """Its output is summed over tp before the block adds it, so nothing is summed twice."""
    split_routed(block, experts, tensors, parts)
    if tensors and block.shared_expert:
        tensors.split_mlp(block.shared_expert, parts)


def split_with_gated_shared_expert(
    block: MoeBlock, experts: ExpertPlan, tensors: TensorParallelPlan | None, parts: MlpParts
) -> None:
    """The gate multiplies the summed output, so it stays whole."""
    split_with_shared_expert(block, experts, tensors, parts)
    if tensors and block.shared_gate:
        tensors.keep_whole(block.shared_gate)
