"""Prepares a split model for `save_pretrained`."""

from hyper_parallel.distributed.checkpoint.export_methods import make_exports_collective
from hyper_parallel.distributed.common.plan import SplitPlan, Step


class CollectiveExports(Step):
    def apply(self, plan: SplitPlan) -> None:
        make_exports_collective(plan.model)
