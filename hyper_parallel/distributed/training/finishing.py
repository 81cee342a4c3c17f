"""Turns a call's output into something smaller, such as a loss, on the ranks that have the output."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from hyper_parallel.distributed.pipeline_parallel.relay import FINISH
from hyper_parallel.distributed.pipeline_parallel.stage import stage_of


def with_loss(call: Mapping[str, Any], loss_of: Callable[[Any], Tensor]) -> dict[str, Any]:
    """A call whose `.loss` is `loss_of(output)`, for `finished` or for a pipeline's schedule."""

    def finish(output: Any) -> CausalLMOutput:
        loss: Any = loss_of(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ValueError(f"the loss function must return a tensor of one number, not {found}")
        one_number: Any = loss.reshape(())
        return CausalLMOutput(loss=one_number)

    return {**call, FINISH: finish}


def finished(model: nn.Module, call: Mapping[str, Any]) -> Any:
    """Calls the model, and `call[FINISH]` on its output. Under pp only the result leaves the last stage."""
    if FINISH not in call or stage_of(model):
        return model(**call)
    return call[FINISH](model(**{name: value for name, value in call.items() if name != FINISH}))
