"""`pp`. It takes three steps, since other axes come between a stage's layers, its call and its hooks."""

from hyper_parallel.distributed.common.anatomy import anatomy_of, require_plain_ends
from hyper_parallel.distributed.common.plan import SplitPlan, Step
from hyper_parallel.distributed.pipeline_parallel.relay import Relay
from hyper_parallel.distributed.pipeline_parallel.stage import Stage, deal_layers


class PipelineParallel(Step):
    """Leaves a rank only its stage's layers."""

    def __init__(self, plan: SplitPlan) -> None:
        if (counts := plan.options.pp_layers) is not None:
            anatomy = anatomy_of(
                plan.model, towers=list(plan.model.modules())
            )  # no recipe has named them yet
            deal_layers(len(anatomy.layers), plan.topology.size("pp"), counts)

    def check(self, plan: SplitPlan) -> None:
        if (stages := plan.topology.size("pp")) == 1:
            return
        anatomy = plan.anatomy
        layers = deal_layers(len(anatomy.layers), stages, plan.options.pp_layers)[plan.topology.rank("pp")]
        require_plain_ends(anatomy)
        router_widths = [
            (index, plan.feed_forwards[part])
            for index, layer in enumerate(anatomy.layers)
            for part in layer.modules()
            if plan.feed_forwards.get(part)
        ]
        tower, dtype = plan.staged_tower, plan.options.compute_dtype
        plan.state.add(Stage(plan.model, anatomy, plan.topology, layers, router_widths, tower, dtype))
        plan.first_own_layer = layers.start

    def apply(self, plan: SplitPlan) -> None:
        if stage := plan.state.get(Stage):
            stage.drop_the_rest(plan.anatomy, plan.towers, plan.layer_outputs)


class RelayStages(Step):
    """Makes a call of the model run through all stages."""

    def apply(self, plan: SplitPlan) -> None:
        if stage := plan.state.get(Stage):
            (relay := Relay(stage)).attach()
            plan.state.add(relay)


class SyncTiedWeights(Step):
    """Before a call, the last stage takes the first stage's values of a tied weight."""

    def apply(self, plan: SplitPlan) -> None:
        if relay := plan.state.get(Relay):
            plan.model.register_forward_pre_hook(relay.before_call, prepend=True, with_kwargs=True)
