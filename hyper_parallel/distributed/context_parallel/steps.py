"""`cp`, and the cut of the sequence that `sp` shares with it."""

from collections.abc import Sequence

from hyper_parallel.distributed.common.anatomy import require_plain_ends
from hyper_parallel.distributed.common.plan import SplitPlan, Step
from hyper_parallel.distributed.context_parallel.sequence_split import TokenSplit, require_token_wise_layers


class ContextParallel(Step):
    def check(self, plan: SplitPlan) -> None:
        if plan.cuts_tokens:
            require_plain_ends(plan.anatomy)
            names = {module: name for name, module in plan.model.named_modules()}
            require_token_wise_layers(plan.anatomy, names, {*plan.attentions, *plan.feed_forwards})

    def apply(self, plan: SplitPlan) -> None:
        if plan.cuts_tokens:
            ring, cut_inputs = plan.options.cp_ring, plan.cut_decoder_inputs
            split = TokenSplit(plan.topology, plan.streams, sp=plan.sp, ring=ring, cut_inputs=cut_inputs)
            split.attach(plan.anatomy, plan.anatomy.layers[plan.first_own_layer], plan.attentions)


def refuse_per_head_weights(plan: SplitPlan, names: Sequence[str]) -> None:
    if names and plan.topology.size("cp") > 1:
        raise NotImplementedError(f"attention under cp has no weights for each head, such as {names[0]}")
