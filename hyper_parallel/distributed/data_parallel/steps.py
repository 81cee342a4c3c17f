"""`dp` and `fsdp`."""

from hyper_parallel.distributed.common.plan import SplitPlan, Step
from hyper_parallel.distributed.data_parallel.fsdp_guards import FsdpGuards
from hyper_parallel.distributed.data_parallel.sharding import (
    allowing_empty_shards,
    shard_experts,
    shard_model,
    shard_units,
)


class DataParallel(Step):
    """Also without those axes, it shards experts over the ranks that hold the same ones."""

    def check(self, plan: SplitPlan) -> None:
        self._anatomy = plan.anatomy if plan.data_mesh and plan.fsdp_units is None else None

    def apply(self, plan: SplitPlan) -> None:
        model = plan.model
        with allowing_empty_shards(model):
            for module in model.modules():  # only this stage's
                if (replicas := plan.dealt_experts.get(module)) and replicas.mesh:
                    shard_experts(module, replicas.mesh, all_have_some=replicas.all_have_some)
            if self._anatomy and plan.data_mesh:
                shard_model(model, self._anatomy, plan.towers, plan.data_mesh, plan.dealt_experts)
            elif plan.data_mesh:
                shard_units(
                    model, plan.fsdp_units or (), plan.conditional, plan.data_mesh, plan.dealt_experts
                )
        if plan.data_mesh:
            FsdpGuards().attach(model)
