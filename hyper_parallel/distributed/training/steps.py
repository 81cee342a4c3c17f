"""Prepares the head for a loss on split logits."""

from typing import Any

from torch import nn

from hyper_parallel.distributed.common.plan import SplitPlan, Step
from hyper_parallel.distributed.pipeline_parallel.stage import Stage
from hyper_parallel.distributed.tensor_parallel.steps import TensorParallel
from hyper_parallel.distributed.training.own_loss import CLASSIFIERS, OwnLoss
from hyper_parallel.distributed.training.split_logits import SplitLogits


class SplitLoss(Step):
    """`train_step` takes that loss. So does any call with labels, where the sequence is cut and pp is off."""

    def check(self, plan: SplitPlan) -> None:
        model: Any = plan.model
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        stage, tensors = plan.state.get(Stage), plan.step(TensorParallel).tensors
        if plan.loss not in ("causal", "causal_on_whole_logits"):
            plan.state.add(OwnLoss(plan.loss))
        elif getattr(model, "loss_type", None) in CLASSIFIERS:  # a family's recipe serves all its heads
            plan.state.add(OwnLoss("mean_over_labels"))
        elif isinstance(head, nn.Linear):
            join = tensors.joins.get(head) if tensors else None
            logits = SplitLogits(
                model, head, plan.topology, plan.streams, join, stay_whole=plan.loss != "causal"
            )
            if not stage or stage.is_last:
                plan.state.add(logits)

    def apply(self, plan: SplitPlan) -> None:
        if own := plan.state.get(OwnLoss):
            own.attach(plan.model)
        if (logits := plan.state.get(SplitLogits)) and plan.cuts_tokens and not plan.state.get(Stage):
            logits.use_for_calls_with_labels()
