"""Looks at a call's images before the model does, so that all ranks go through the tower equally often.

Under `fully_shard`, a rank with only text must still join the gathers and reductions of the tower's weights.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, cast, runtime_checkable

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hyper_parallel.distributed.common.agreement import Claim, agree, failing_together_before
from hyper_parallel.distributed.common.staged_tower import StagedTowerAdapter
from hyper_parallel.distributed.common.topology import DATA_AXES
from hyper_parallel.distributed.common.wrapping import Forward, as_keywords, changed, wrap_forward
from hyper_parallel.distributed.encoder_parallel.contracts import EncoderWorkItem
from hyper_parallel.distributed.encoder_parallel.runtime import EncoderRuntime

__all__ = ["StagedTowerAdapter", "WholeBatchAdapter"]

_ONLY_ENCODE = "hyper_parallel_only_encode"
# Within a pipeline's schedule the stages are not in step.
_STAGE = (*DATA_AXES, "cp", "tp")


@runtime_checkable
class WholeBatchAdapter(Protocol):
    """What an adapter adds for the axes beyond tp. Each kind of input, such as video, has its own call."""

    def by_kind(self, call: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
        """For each kind, always in one order, the batch that `parse_images` takes."""

    def blank(self) -> Mapping[str, Any]:
        """The smallest such batch with an image."""

    def run_tower(self, kind: int, batch: Mapping[str, Any]) -> tuple[Any, Tensor]:
        """What the model itself would get from its tower, and a tensor of features in it."""

    def serving(self, outputs: Mapping[int, Any]) -> AbstractContextManager[object]:
        """Inside the block, the model takes these for those kinds and doesn't run its tower."""

    def cut_decoder_inputs(self, inputs: dict[str, Any], cut: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """For inputs that join the hidden states between the layers. `cut` takes (rows, tokens, ...)."""


@dataclass
class BatchEncoder:
    model: Any
    runtime: EncoderRuntime
    adapter: WholeBatchAdapter

    def attach(self) -> None:
        wrap_forward(self.model, self._run_model)

    def parse_images(self, call: Mapping[str, Any]) -> list[list[EncoderWorkItem]]:
        """For each kind."""
        return [self.runtime.adapter.parse_images(batch) for batch in self.adapter.by_kind(call)]

    def pixels_of(self, call: Mapping[str, Any]) -> list[Tensor]:
        given = (batch.get(self.runtime.adapter.input_fields[0]) for batch in self.adapter.by_kind(call))
        return [each for each in given if each is not None]

    @contextmanager
    def ahead_of_calls(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        """For transformers' `generate`, which runs the tower before it first calls the model."""
        if isinstance(self.model, FSDPModule):  # whose root must be entered first
            outputs = cast(Any, self.model)(**{_ONLY_ENCODE: inputs})
        else:
            outputs, _ = self._encode(inputs)
        with self.adapter.serving(outputs):
            yield

    @property
    def _has_the_tower(self) -> bool:
        return self.runtime.topology.rank("pp") == 0

    def _run_model(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if _ONLY_ENCODE in kwargs:
            return self._encode(kwargs[_ONLY_ENCODE])[0]
        outputs, unused = self._encode(as_keywords(forward, args, kwargs))
        with self.adapter.serving(outputs), ExitStack() as stack:
            # The model makes checks of its own as it places the features.
            if (outputs or unused) and self._has_the_tower and self.runtime.topology.size(*DATA_AXES) > 1:
                stack.enter_context(
                    failing_together_before(self.runtime.topology, self.model.get_decoder(), _STAGE)
                )
            if unused and torch.is_grad_enabled():
                hook = partial(_keep_in_graph, torch.cat([features[:0] for features in unused]).sum())
                stack.enter_context(
                    self.model.get_decoder().register_forward_pre_hook(hook, with_kwargs=True)
                )
            return forward(*args, **kwargs)

    def _encode(self, call: Mapping[str, Any]) -> tuple[dict[int, Any], list[Tensor]]:
        """The tower's outputs by kind, and the features of the blanks that ran for other kinds."""
        batches, field = self.adapter.by_kind(call), self.runtime.adapter.input_fields[0]
        pixels = [batch.get(field) for batch in batches]

        def check() -> tuple[list[list[EncoderWorkItem]], Claim]:
            items = self.parse_images(call)
            tracked = [each is not None and each.requires_grad and torch.is_grad_enabled() for each in pixels]
            return items, Claim(batches, [*map(bool, items), *tracked], self.pixels_of(call))

        items, by_shard = agree(
            self.runtime.topology, "the call's tokens or images", check, 2 * len(batches), _STAGE
        )
        if not self._has_the_tower:
            stand_in = cast(StagedTowerAdapter, self.adapter).output_stand_in
            rows = {kind: [item.output_rows for item in own] for kind, own in enumerate(items) if own}
            return {kind: stand_in(each) for kind, each in rows.items()}, []
        anywhere = [any(flags) for flags in zip(*by_shard, strict=True)]
        outputs, unused = {}, []
        for kind in (kind for kind in range(len(batches)) if anywhere[kind]):
            batch = dict(batches[kind] if items[kind] else self.adapter.blank())
            # It decides when `fully_shard` reduces, and whether a frozen tower has a backward pass at all.
            if anywhere[len(batches) + kind] and not batch[field].requires_grad:
                batch[field] = batch[field].detach().requires_grad_()
            with changed(self.runtime, "has_agreed", True):
                output, features = self.adapter.run_tower(kind, batch)
            if items[kind]:
                outputs[kind] = output
            else:
                unused.append(features)
        return outputs, unused


def _keep_in_graph(zero: Tensor, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return args, kwargs | {"inputs_embeds": kwargs["inputs_embeds"] + zero.to(kwargs["inputs_embeds"].dtype)}
