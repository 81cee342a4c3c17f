"""`cp`, and the cut of the sequence that `sp` shares with it."""

from hyper_parallel.distributed.common.anatomy import require_plain_ends, reshaped_norms
from hyper_parallel.distributed.common.plan import SplitPlan, Step
from hyper_parallel.distributed.context_parallel.sequence_split import TokenSplit
from hyper_parallel.distributed.context_parallel.token_mixers import TokenMixers, find_token_mixers


class ContextParallel(Step):
    """`mixers` has nothing where the sequence stays whole."""

    def __init__(self, plan: SplitPlan) -> None:
        self.mixers = TokenMixers()
        self._norms: list[str] = []

    def check(self, plan: SplitPlan) -> None:
        if plan.cuts_tokens:
            require_plain_ends(plan.anatomy)
            self.mixers = find_token_mixers(plan)
            self._norms = reshaped_norms(plan.anatomy)
            plan.attentions = list(self.mixers.attentions)

    def apply(self, plan: SplitPlan) -> None:
        if plan.cuts_tokens:
            ring, cut_inputs = plan.options.cp_ring, plan.cut_decoder_inputs
            split = TokenSplit(plan.topology, plan.streams, sp=plan.sp, ring=ring, cut_inputs=cut_inputs)
            split.attach(plan.anatomy, plan.anatomy.layers[plan.first_own_layer], self.mixers, self._norms)
