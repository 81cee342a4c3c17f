"""A vision tower's images shared among the cp x tp ranks, and cut by `encoder_cp`."""

from dataclasses import asdict

from torch import nn

from hyper_parallel.distributed.common.plan import SplitPlan, Step
from hyper_parallel.distributed.common.staged_tower import StagedTowerAdapter
from hyper_parallel.distributed.encoder_parallel.contracts import EncoderParallelAdapterSpec
from hyper_parallel.distributed.encoder_parallel.runtime import EncoderRuntime, bind
from hyper_parallel.distributed.encoder_parallel.stacked_images import StackedImages
from hyper_parallel.distributed.encoder_parallel.whole_batches import BatchEncoder, WholeBatchAdapter
from hyper_parallel.distributed.tensor_parallel.steps import TensorParallel


class EncoderParallel(Step):
    """The recipe calls `share_towers` for towers with an adapter, and `share_stacks` for the others."""

    def __init__(self, plan: SplitPlan) -> None:
        self._runtime: EncoderRuntime | None = None

    def share_towers(
        self, plan: SplitPlan, spec: EncoderParallelAdapterSpec, towers: list[nn.Module]
    ) -> None:
        plan.towers, adapter = towers, bind(spec, plan.model, plan.options.encoder_cp)
        adapter.validate_training(asdict(plan.options))
        if not isinstance(adapter, WholeBatchAdapter) and (plan.data_mesh or plan.sp):
            raise NotImplementedError(
                f"{type(adapter).__name__} is no WholeBatchAdapter, so its model takes only tp, without sp"
            )
        if plan.topology.size("pp") > 1:
            if not (isinstance(adapter, WholeBatchAdapter) and isinstance(adapter, StagedTowerAdapter)):
                raise NotImplementedError(
                    f"pp can't place this vision tower: {type(adapter).__name__} is not both "
                    "a WholeBatchAdapter and a StagedTowerAdapter"
                )
            plan.staged_tower = adapter
        self._runtime = EncoderRuntime(adapter, plan.topology, plan.options.encoder_cp)
        if tensors := plan.step(TensorParallel).tensors:
            for tower in towers:
                tensors.share_work(tower)

    def share_stacks(self, plan: SplitPlan, towers: list[nn.Module]) -> None:
        if towers and (plan.cuts_tokens or plan.topology.size("pp") > 1):
            raise NotImplementedError("pp, cp and sp need a tower with an adapter, and not shared_towers")
        if tensors := plan.step(TensorParallel).tensors:
            plan.shared_towers = towers
            for tower in towers:
                tensors.share_work(tower)

    def check(self, plan: SplitPlan) -> None:
        if (encoder_cp := plan.options.encoder_cp) > 1 and not plan.towers:
            raise NotImplementedError(
                f"encoder_cp={encoder_cp} cuts images, but there is no tower with an adapter for that"
            )
        if self._runtime and isinstance(self._runtime.adapter, WholeBatchAdapter):
            plan.cut_decoder_inputs = self._runtime.adapter.cut_decoder_inputs

    def apply(self, plan: SplitPlan) -> None:
        for tower in plan.shared_towers:
            StackedImages(plan.topology).attach(tower)
        if not (runtime := self._runtime):
            return
        runtime.adapter.route(runtime.encode)
        if isinstance(runtime.adapter, WholeBatchAdapter):
            (encoder := BatchEncoder(plan.model, runtime, runtime.adapter)).attach()
            plan.state.add(encoder)
