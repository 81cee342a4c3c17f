"""`ep`, and tp's split of a mixture."""

from hyper_parallel.distributed.common.plan import SplitPlan, Step
from hyper_parallel.distributed.expert_parallel.plan import ExpertPlan


class ExpertParallel(Step):
    """The recipe fills `experts`."""

    def __init__(self, plan: SplitPlan) -> None:
        self.experts = ExpertPlan(plan.topology, plan.options.ep, plan.sp)

    def check(self, plan: SplitPlan) -> None:
        if plan.options.ep > 1 and not self.experts.dealt:
            raise NotImplementedError(f"ep={plan.options.ep} deals experts, but the recipe finds none")
        for experts in self.experts.dealt:  # a rank without tokens calls none of their parts
            plan.readers |= {part: [experts, part] for part in experts.modules() if part is not experts}
        plan.uses |= self.experts.uses
        plan.dealt_experts |= self.experts.replicas()
        plan.tp_regions |= dict.fromkeys(self.experts.dealt)

    def apply(self, plan: SplitPlan) -> None:
        self.experts.attach()
