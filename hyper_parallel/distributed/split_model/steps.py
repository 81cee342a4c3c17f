"""The steps that belong to no one axis."""

from torch import nn

from hyper_parallel.distributed.common.hooks import has_any_hooks
from hyper_parallel.distributed.common.hub_kernels import keep_kernels_off
from hyper_parallel.distributed.common.plan import SplitPlan, Step
from hyper_parallel.distributed.common.random_streams import is_noisy
from hyper_parallel.distributed.encoder_parallel.whole_batches import BatchEncoder
from hyper_parallel.distributed.pipeline_parallel.stage import Stage
from hyper_parallel.distributed.split_model.added_weights import AddedWeights
from hyper_parallel.distributed.split_model.broadcast import require_values, take_first_ranks_state
from hyper_parallel.distributed.split_model.call_guard import CallGuard
from hyper_parallel.distributed.split_model.compiled_layers import CompiledLayers
from hyper_parallel.distributed.split_model.embedding_calls import EmbeddingCalls
from hyper_parallel.distributed.split_model.factored_optimizers import watch_factored_optimizers
from hyper_parallel.distributed.split_model.model_methods import make_methods_collective
from hyper_parallel.distributed.split_model.optimizer_guards import guard_optimizers
from hyper_parallel.distributed.split_model.plain_trainer import refuse_the_plain_trainer
from hyper_parallel.distributed.weights.dtensor_methods import mend_weight_methods
from hyper_parallel.distributed.weights.foreign_shards import refuse_foreign_shards
from hyper_parallel.distributed.weights.fused_weights import mark_reordered_weights
from hyper_parallel.distributed.weights.parameters import distribute_state
from hyper_parallel.distributed.weights.weight_maps import mark_other_forms
from hyper_parallel.distributed.weights.whole_tensors import accept_whole_tensors


class PrepareModel(Step):
    """What needs the whole model, with its original parameters."""

    def check(self, plan: SplitPlan) -> None:
        if plan.from_first_rank:
            require_values(plan.model, plan.topology)
        for name in (name for name, weight in plan.model.named_parameters() if has_any_hooks(weight)):
            raise NotImplementedError(
                f"{name} has a hook, which the parameter that replaces it would lack; "
                "register it after parallelize"
            )

    def apply(self, plan: SplitPlan) -> None:
        if plan.topology.size("fsdp", "cp", "tp") > 1:
            for block in (module for module in plan.model.modules() if any(module.children())):
                keep_kernels_off(block)
        if plan.from_first_rank:
            take_first_ranks_state(plan.model, plan.topology)
        guard_optimizers(plan.model)
        watch_factored_optimizers()


class DistributeWeights(Step):
    """Cuts each parameter as the axes have planned. `DataParallel` moves it to the rank's device."""

    def apply(self, plan: SplitPlan) -> None:
        distribute_state(
            plan.model, plan.tp_mesh, plan.uses, plan.topology.device, plan.readers, plan.whole_scalars
        )


class SeedRandomStreams(Step):
    """Ranks draw the same dropout masks where they hold the same activations, and others elsewhere."""

    def apply(self, plan: SplitPlan) -> None:
        if plan.topology.mesh.size() == 1:
            return
        may_draw = (plan.model, *plan.bodies, *plan.attentions)
        for module in reversed(list(plan.model.modules())):
            if module in plan.towers or module in plan.shared_towers:
                plan.streams.attach(module, ("cp", "tp"))
            elif module in plan.tp_regions and not isinstance(module, nn.Linear):
                since = plan.tp_region_starts.get(module, ())
                plan.streams.attach(module, ("tp",), until=plan.tp_regions[module], since=since)
            elif is_noisy(module) or module in may_draw:
                plan.streams.attach(module)


class PrepareCompiling(Step):
    """So that `torch.compile` gets each layer as one graph."""

    def apply(self, plan: SplitPlan) -> None:
        CompiledLayers(plan.streams).attach(plan.model)


class GuardCalls(Step):
    """Adds the outermost wrapper. From here on, `state_of` finds the model's state."""

    def apply(self, plan: SplitPlan) -> None:
        plan.state.add(CallGuard(plan.model, plan.topology, plan.bodies, plan.state.get(BatchEncoder)))
        plan.state.add(AddedWeights(plan))
        plan.state.add(embedding := EmbeddingCalls(plan.model, plan.topology, plan.state.require(CallGuard)))
        embedding.attach()
        plan.state.attach(plan.model)
        make_methods_collective(plan.model)
        if plan.topology.mesh.size() > 1:
            refuse_the_plain_trainer(plan.model)


class GuardWeights(Step):
    """Keeps edits of the weights, and state dicts, from going silently wrong."""

    def apply(self, plan: SplitPlan) -> None:
        mend_weight_methods(plan.model)
        refuse_foreign_shards(plan.model)
        mark_reordered_weights(plan.model)
        mark_other_forms(plan.model)
        stage = plan.state.get(Stage)
        accept_whole_tensors(plan.model, stage.absent_names() if stage else ())
