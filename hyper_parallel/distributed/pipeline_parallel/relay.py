"""An ordinary call of a pipelined model: the stages run one after another, and all get the output.

That is what evaluation, `generate` and a plain `backward()` use. `train_step` overlaps the stages instead.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.distributed.common.input_checks import IGNORED, require_classes
from hyper_parallel.distributed.common.wrapping import Forward, as_keywords, in_asked_form, wrap_forward
from hyper_parallel.distributed.pipeline_parallel.stage import Stage
from hyper_parallel.distributed.pipeline_parallel.tower_results import (
    sharing_pixel_gradients,
    tower_outputs,
    tracked_pixels,
)

# With this keyword a call runs only the own stage: on the value, and returning what to send on.
RECEIVED = "hyper_parallel_received"
# With this one the last stage passes its output to the value, and what that returns is the output.
FINISH = "hyper_parallel_finish"


@dataclass
class Relay:
    stage: Stage

    def attach(self) -> None:
        wrap_forward(self.stage.model, self._run)

    def before_call(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Within a schedule the stages are not in step, and within one generation no weight changes."""
        cache = kwargs.get("cache")
        goes_on = cache is not None and not torch.is_grad_enabled() and cache.get_seq_length() > 0
        if RECEIVED not in kwargs and not goes_on:
            self.stage.ties.before_forward()
        return args, kwargs if RECEIVED in kwargs else sharing_pixel_gradients(self.stage, kwargs)

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        stage, inputs = self.stage, as_keywords(forward, args, kwargs)
        finish = inputs.pop(FINISH, lambda output: output)
        if RECEIVED in inputs:
            output, sent = stage.run(forward, inputs.pop(RECEIVED), inputs)
            return finish(output).loss if stage.is_last else sent
        stage.check(inputs)
        if inputs.get("labels") is not None and hasattr(stage.model, "prepare_inputs_for_generation"):
            ignored = inputs.get("ignore_index", IGNORED)
            require_classes(
                inputs["labels"][..., 1:], stage.model.config.get_text_config().vocab_size, ignored
            )
        # Every stage joins the backward pass, also one whose weights are all frozen.
        anchor = torch.empty(0, device=stage.topology.device, requires_grad=True)
        pixels = tracked_pixels(stage, inputs).values()
        received = None if stage.is_first else _Receive.apply(anchor, stage, stage.shapes(inputs)[0], *pixels)
        try:
            output, sent = stage.run(forward, received, inputs)
            output = finish(output) if stage.is_last else output
        except Exception as error:
            if stage.is_last:  # only it runs the head and the loss, and the others wait for its output
                self._from_the_last(f"{error} ({type(error).__name__} on the last stage)")
            raise
        if not stage.is_last:
            anchor = _Send.apply(anchor, stage, sent)
        shared = self._shared(output, anchor, inputs)
        return in_asked_form(shared, inputs.get("return_dict"), stage.model.config)

    def _shared(self, output: Any, anchor: Tensor, inputs: dict[str, Any]) -> Any:
        """The last stage's output, with this stage's own cache."""
        stage, own = self.stage, []
        outline: Any = None
        if stage.is_last:
            fields = {name: value for name, value in output.items() if isinstance(value, Tensor | tuple)}
            counts = {
                name: len(value) if isinstance(value, tuple) else None for name, value in fields.items()
            }
            own = [
                each for value in fields.values() for each in (value if isinstance(value, tuple) else [value])
            ]
            forms = [(each.shape, each.dtype) for each in own]
            outline = type(output), counts, forms, "cache" in output, stage.model.config.problem_type
        if isinstance(outline := self._from_the_last(outline), str):
            raise ValueError(outline)
        # A classifier's loss notes in the config what kind of labels it has seen.
        kind, counts, forms, has_a_cache, stage.model.config.problem_type = outline
        tensors = iter(_Share.apply(anchor, stage, forms, *own))
        fields = {
            name: next(tensors) if count is None else tuple(next(tensors) for _ in range(count))
            for name, count in counts.items()
        }
        fields |= {
            name: each for name, each in tower_outputs(stage, inputs, output).items() if hasattr(kind, name)
        }
        return kind(**fields, **({"cache": output["cache"]} if has_a_cache else {}))

    def _from_the_last(self, value: Any) -> Any:
        box, stage = [value], self.stage
        dist.broadcast_object_list(box, group=stage.topology.group("pp"), group_src=stage.count - 1)
        return box[0]


class _Receive(torch.autograd.Function):
    """`pixels` only join the graph, so that their gradient is awaited after this one has been sent."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, stage: Stage, shape: torch.Size, *pixels: Tensor) -> Tensor:
        ctx.stage, received = stage, anchor.new_empty(shape, dtype=stage.dtype)
        dist.recv(received, group=stage.topology.group("pp"), group_src=stage.index - 1)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        dist.send(gradient.contiguous(), group=ctx.stage.topology.group("pp"), group_dst=ctx.stage.index - 1)
        return (None,) * len(ctx.needs_input_grad)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, stage: Stage, sent: Tensor) -> Tensor:
        ctx.stage, ctx.form = stage, (sent.shape, sent.dtype)
        dist.send(sent.contiguous(), group=stage.topology.group("pp"), group_dst=stage.index + 1)
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, nothing: Tensor) -> tuple[None, None, Tensor]:
        gradient = nothing.new_empty(ctx.form[0], dtype=ctx.form[1])
        dist.recv(gradient, group=ctx.stage.topology.group("pp"), group_src=ctx.stage.index + 1)
        return None, None, gradient


class _Share(torch.autograd.Function):
    """Forward: the last stage's tensors on all. Backward: all take the same loss, so only its own counts."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, stage: Stage, forms: Any, *own: Tensor) -> tuple[Tensor, ...]:
        ctx.stage = stage
        ctx.set_materialize_grads(False)
        shared = [each.detach().contiguous() for each in own]
        shared = shared or [anchor.new_empty(shape, dtype=dtype) for shape, dtype in forms]
        for each in shared:
            dist.broadcast(each, group=stage.topology.group("pp"), group_src=stage.count - 1)
        return tuple(shared)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        stage = ctx.stage
        if not torch.autograd._is_checkpoint_valid():  # private; False in a pass that skips part of the graph
            raise NotImplementedError(
                "under pp, torch.autograd.grad and backward(inputs=...) would leave the earlier stages "
                "waiting; call backward(), and read .grad"
            )
        if stage.ties.before_backward():
            # torch has no public hook for the end of a pass. This runs after the one of `fully_shard`.
            torch.autograd.Variable._execution_engine.queue_callback(stage.ties.after_backward)
        return torch.empty(0, device=stage.topology.device), None, None, *(gradients if stage.is_last else ())
