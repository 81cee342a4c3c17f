"""`dp` and `fsdp`, and the options that `fully_shard` serves on any mesh: mixed precision and offload."""

from hyper_parallel.distributed.common.plan import SplitPlan, Step
from hyper_parallel.distributed.data_parallel.fsdp_guards import FsdpGuards
from hyper_parallel.distributed.data_parallel.policies import Sharder
from hyper_parallel.distributed.data_parallel.precision import MixedPrecision, kept_in_float32
from hyper_parallel.distributed.data_parallel.sharding import (
    allowing_empty_shards,
    shard_experts,
    shard_model,
    shard_units,
)


class DataParallel(Step):
    """Also without those axes, it shards experts over the ranks that hold the same ones.

    The weights reach the device here, so that it never holds more than one unit unsharded.
    """

    def check(self, plan: SplitPlan) -> None:
        self._anatomy = plan.anatomy if plan.data_mesh and plan.fsdp_units is None else None

    def apply(self, plan: SplitPlan) -> None:
        model, dealt, dtype = plan.model, plan.dealt_experts, plan.options.compute_dtype
        # A unit is gathered by its own call, which all ranks must make.
        uncalled = {*plan.readers, *(part for module in plan.conditional for part in module.modules())}
        kept = kept_in_float32(model, dtype) if dtype else {}
        kept = {module: wholly for module, wholly in kept.items() if module not in uncalled}
        sharder = Sharder(plan.options, plan.topology.device, kept)
        with allowing_empty_shards(model):
            for module in model.modules():  # only this stage's
                if (replicas := dealt.get(module)) and replicas.mesh:
                    shard_experts(sharder, module, replicas.mesh, all_have_some=replicas.all_have_some)
            if self._anatomy and plan.data_mesh:
                shard_model(sharder, model, self._anatomy, plan.towers, plan.data_mesh, dealt)
            elif plan.data_mesh:
                shard_units(sharder, model, plan.fsdp_units or (), plan.conditional, plan.data_mesh, dealt)
        sharder.place(model)
        plan.state.add(sharder)
        if plan.data_mesh:
            FsdpGuards().attach(model)
        if dtype:
            precision = MixedPrecision(plan.topology.device.type, dtype)
            precision.attach(model, plan.towers, [module for module, wholly in kept.items() if wholly])
            plan.state.add(precision)
