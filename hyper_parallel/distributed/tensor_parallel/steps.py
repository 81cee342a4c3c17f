"""`tp`, with `sp` at the edges of its blocks."""

from hyper_parallel.distributed.common.plan import SplitPlan, Step
from hyper_parallel.distributed.tensor_parallel.plan import TensorParallelPlan
from hyper_parallel.distributed.weights.parameters import check_ties


class TensorParallel(Step):
    """The recipe fills `tensors`, which is None on a mesh without tp."""

    def __init__(self, plan: SplitPlan) -> None:
        self.tensors = TensorParallelPlan(plan.tp_mesh, plan.sp) if plan.tp_mesh else None

    def check(self, plan: SplitPlan) -> None:
        if not (tensors := self.tensors):
            return
        if plan.cuts_tokens:
            for part in (plan.anatomy.layers, *plan.anatomy.after):
                tensors.keep_whole(part)
        plan.uses = tensors.uses | plan.uses  # dealt experts stay as ep has placed them
        plan.tp_regions |= dict.fromkeys(tensors.joins)
        plan.tp_regions |= tensors.sums
        plan.tp_region_starts |= tensors.starts

    def apply(self, plan: SplitPlan) -> None:
        if self.tensors:
            self.tensors.attach()


class ValidateRecipe(Step):
    """Tied weights must lie alike. With `validate`, each split module also runs under the layout rules."""

    def check(self, plan: SplitPlan) -> None:
        check_ties(plan.model, plan.uses)
        if plan.options.validate and (tensors := plan.step(TensorParallel).tensors):
            tensors.validate(plan.model)
