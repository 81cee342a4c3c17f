"""TRL's `SFTTrainer` for a parallel model."""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import trl
from torch import Tensor, nn
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from trl.trainer.utils import FusedCausalLMOutput

from hyper_parallel.distributed.common.input_checks import IGNORED
from hyper_parallel.distributed.common.state import without_peft
from hyper_parallel.distributed.common.wrapping import Forward, wrap_forward
from hyper_parallel.distributed.pipeline_parallel.relay import FINISH
from hyper_parallel.distributed.pipeline_parallel.stage import Stage
from hyper_parallel.distributed.training.split_logits import SplitLogits
from hyper_parallel.distributed.training.split_loss import targets_of
from hyper_parallel.distributed.training.token_figures import token_figures
from hyper_parallel.trainer.arguments import fit_to_the_model, refuse_what_is_not_honoured, require_parallel
from hyper_parallel.trainer.stepping import LossOfOutput
from hyper_parallel.trainer.trainer import Trainer


class SFTTrainer(trl.SFTTrainer, Trainer):
    """TRL's SFTTrainer, with its arguments, and all that `hyper_parallel.Trainer` does."""

    _usual = trl.SFTTrainer

    @functools.wraps(trl.SFTTrainer.__init__, assigned=())  # type: ignore[misc]  # its signature
    def __init__(self, model: Any, args: Any = None, *more: Any, **options: Any) -> None:
        topology = require_parallel(model).topology
        if args is None:
            args = trl.SFTConfig("tmp_trainer", use_cpu=topology.device.type == "cpu")
        refuse_what_is_not_honoured(args)
        fit_to_the_model(args, model)  # first, since TRL prepares the data on one rank at a time
        inner = without_peft(model)
        forward = inner.forward
        super().__init__(model, args, *more, **options)
        # TRL's fused head calls the decoder on its own, and multiplies by the head's whole weight.
        inner.forward = forward
        wrap_forward(inner, functools.partial(_run_with_a_fused_head, inner))

    def _split_or_whole(self, logits: SplitLogits, *, are_read: bool) -> AbstractContextManager[None]:
        """The fused head keeps them split by itself, and TRL's other calls have no labels."""
        return nullcontext() if self._is_usual("compute_loss") else logits.joined()

    def _call_and_loss(self, inputs: Any, items: Tensor | None) -> tuple[dict[str, Any], LossOfOutput]:
        call = {name: each for name, each in inputs.items() if name not in ("labels", "shift_labels")}
        call |= {"output_router_logits": True} if self.aux_loss_enabled else {}

        def loss_of(output: Any) -> Tensor:
            fused = _fused_output(self.model, inputs, output)
            return self.compute_loss(lambda **_: fused, inputs, num_items_in_batch=items)

        return call, loss_of

    def _overlap(self, stage: Stage) -> Tensor:
        """Only the last stage has run `compute_loss`, which notes TRL's metrics."""
        loss = super()._overlap(stage)
        by_stage = stage.topology.gather((self._metrics["train"], self._total_train_tokens), "pp")
        self._metrics["train"], self._total_train_tokens = by_stage[-1]
        return loss


def _run_with_a_fused_head(
    model: nn.Module, forward: Forward, /, *args: Any, fused_lm_head: bool = False, **kwargs: Any
) -> Any:
    if not fused_lm_head:
        return forward(*args, **kwargs)
    state, finish = require_parallel(model), functools.partial(_fused_output, model, kwargs)
    call = {name: each for name, each in kwargs.items() if name not in ("labels", "shift_labels")}
    call |= {"use_cache": False, "return_dict": True}
    with logits.kept() if (logits := state.get(SplitLogits)) else nullcontext():
        return (
            forward(*args, **call, **{FINISH: finish}) if state.get(Stage) else finish(forward(*args, **call))
        )


def _fused_output(model: Any, inputs: Mapping[str, Any], output: Any) -> FusedCausalLMOutput:
    """What TRL's own head gives for the same inputs."""
    targets = targets_of(inputs.get("labels"), inputs.get("shift_labels"))
    kept = slice(None, -1 if inputs.get("shift_labels") is None else None)
    log_probs, entropy, is_top1 = (each[:, kept] for each in token_figures(output.logits, targets))
    mask, config = targets[:, kept] != IGNORED, model.config.get_text_config()
    count = inputs.get("num_items_in_batch")
    loss = -log_probs.sum() / (mask.sum().clamp(min=1) if count is None else count)
    aux_loss: Any = None
    if routers := output.get("router_logits"):
        experts, padding = routers[0].shape[-1], inputs.get("attention_mask")
        aux_loss = load_balancing_loss_func(routers, experts, config.num_experts_per_tok, padding)
        loss = loss + getattr(config, "router_aux_loss_coef", 0.0) * aux_loss
    elif hasattr(config, "output_router_logits"):
        aux_loss = loss.new_zeros(())
    fields: dict[str, Any] = {"log_probs": log_probs, "entropy": entropy, "is_top1": is_top1}
    return FusedCausalLMOutput(loss=loss, label_mask=mask, aux_loss=aux_loss, **fields)
