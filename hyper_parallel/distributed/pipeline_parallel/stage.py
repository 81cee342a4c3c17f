"""One rank's run of layers. The model keeps its code; what other stages hold gives way to placeholders."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.cuts import cut_evenly
from hyper_parallel.distributed.common.anatomy import Anatomy
from hyper_parallel.distributed.common.input_checks import (
    require_fitting_inputs,
    require_known_ids,
    tokens_of,
)
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.common.wrapping import Forward
from hyper_parallel.distributed.pipeline_parallel.tied_weights import TiedWeights

_FOR_THE_HEAD = ("labels", "logits_to_keep")
_BY_LAYER = ("output_hidden_states", "output_attentions")
_stages: "weakref.WeakSet[Stage]" = weakref.WeakSet()


class Elsewhere(nn.Module):
    """Stands for a module of another stage, and passes its input on."""

    def __init__(self, layer_index: int | None = None, num_embeddings: int | None = None) -> None:
        super().__init__()
        self.layer_index, self.num_embeddings = layer_index, num_embeddings
        self.hand_over: Callable[[], Tensor] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """Without hooks. One that a user means for the real module would read or change another's values."""
        hidden = self.forward(*args, **kwargs)
        return self.hand_over() if self.hand_over else hidden

    def forward(self, hidden: Tensor, *args: Any, cache: Any = None, **kwargs: Any) -> Tensor:
        if cache is not None:  # the model reads the sequence's length from any layer's entry
            marks = hidden.new_zeros(len(hidden), 1, kwargs["position_embeddings"][0].shape[-2], 1)
            cache.update(marks, marks, self.layer_index)
        return hidden


def deal_layers(layers: int, stages: int, counts: Sequence[int] | None) -> list[range]:
    if counts is None:
        if stages > layers:
            raise NotImplementedError(f"pp={stages} is more stages than the model's {layers} layers")
        return cut_evenly(range(layers), stages)
    if len(counts) != stages or sum(counts) != layers:
        raise ValueError(f"pp_layers={counts!r} is not {stages} numbers that add up to {layers} layers")
    return [range(*edges) for edges in pairwise(accumulate(counts, initial=0))]


class Stage:
    """Between stages travel the whole hidden states, and beside them the router logits so far if asked for.

    `router_widths` has the number of experts for each layer that routes.
    """

    def __init__(
        self,
        model: Any,
        anatomy: Anatomy,
        topology: Topology,
        layers: range,
        router_widths: Mapping[int, int],
    ) -> None:
        self.model, self.topology, self.layers = model, topology, layers
        self.index, self.count = topology.rank("pp"), topology.size("pp")
        self.is_first, self.is_last = self.index == 0, self.index == self.count - 1
        self.ties = TiedWeights(model, anatomy, topology)
        # The weights' names in the unsplit model, in its order.
        self.all_names = list(model.state_dict())
        self._decoder, self._router_widths = anatomy.decoder, dict(router_widths)
        self._vocab_size, self._width = anatomy.before[0].weight.shape
        self._received: Sequence[Tensor] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> "Stage":
        _stages.add(stage := super().__new__(cls))  # here, so that a copy of the model is found too
        return stage

    def drop_the_rest(self, anatomy: Anatomy) -> None:
        stand_ins: dict[nn.Module, Elsewhere] = {
            layer: Elsewhere(index) for index, layer in enumerate(anatomy.layers) if index not in self.layers
        }
        if not self.is_first:
            stand_ins |= {part: Elsewhere(num_embeddings=self._vocab_size) for part in anatomy.before}
            # The decoder may scale what it takes for embeddings, so the layers get the original again.
            for part in (*anatomy.before, anatomy.layers[self.layers.start - 1]):
                stand_ins[part].hand_over = self._hand_over
        if not self.is_last:
            stand_ins |= {part: Elsewhere() for part in (*anatomy.after, *anatomy.heads)}
        for owner in (self.model, anatomy.decoder, anatomy.layers):
            for name, child in list(owner.named_children()):
                setattr(owner, name, stand_ins.get(child, child))
        anatomy.decoder.register_forward_hook(self._add_earlier_routers)

    def check(self, inputs: Mapping[str, Any]) -> None:
        """On every stage, so that none waits for one that has raised."""
        if (inputs.get("input_ids") is None) == (inputs.get("inputs_embeds") is None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if inputs.get("input_ids") is not None:
            require_known_ids(inputs["input_ids"], self._vocab_size)
        require_fitting_inputs(inputs)
        for name in _BY_LAYER:
            if self._is_asked(name, inputs):
                raise NotImplementedError(f"{name} is not available under pp: a rank has only its own layers")

    def shapes(self, inputs: Mapping[str, Any]) -> tuple[torch.Size, torch.Size]:
        """Of what this stage receives, and of what it sends."""
        tokens = tokens_of(inputs).shape[:2]
        received, sent = (self._widths(edge, inputs) for edge in (self.layers.start, self.layers.stop))
        return torch.Size((*tokens, sum(received))), torch.Size((*tokens, sum(sent)))

    def run(self, forward: Forward, received: Tensor | None, inputs: Mapping[str, Any]) -> tuple[Any, Any]:
        """The model's output on the last stage, and the decoder's on others. Then what to send on."""
        inputs = {**inputs, "return_dict": True}
        if received is not None:
            self._received = received.split(self._widths(self.layers.start, inputs), -1)
            # Ids stay in the call, since a head may read them, as a classifier does to skip padding.
            if inputs.get("inputs_embeds") is not None:
                inputs["inputs_embeds"] = self._received[0].contiguous()
        try:
            if self.is_last:
                return forward(**inputs), None
            decode = forward if self._decoder is self.model else self._decoder
            output = decode(**{name: value for name, value in inputs.items() if name not in _FOR_THE_HEAD})
        finally:
            self._received = ()
        hidden = output.last_hidden_state
        routers = [each.reshape(*hidden.shape[:2], -1) for each in output.get("router_logits") or ()]
        sent = torch.cat([hidden, *routers], -1) if routers else hidden
        if sent.shape != self.shapes(inputs)[1]:
            raise NotImplementedError(
                "pp can't pass on router logits of a block that the recipe calls no moe"
            )
        return output, sent.to(self.model.dtype)

    def _widths(self, edge: int, inputs: Mapping[str, Any]) -> list[int]:
        routers = self._router_widths if self._is_asked("output_router_logits", inputs) else {}
        return [self._width, *(width for layer, width in routers.items() if layer < edge)]

    def _is_asked(self, name: str, inputs: Mapping[str, Any]) -> bool:
        return bool(inputs.get(name, getattr(self._decoder.config, name, False)))

    def _hand_over(self) -> Tensor:
        if not self._received:
            raise RuntimeError("under pp a part of the model can't be called on its own; call the model")
        return self._received[0].contiguous()

    def _add_earlier_routers(self, decoder: nn.Module, args: Any, output: Any) -> None:
        if earlier := [each.flatten(0, 1) for each in self._received[1:]]:
            output["router_logits"] = (*earlier, *output.get("router_logits", ()))


def stage_of(model: nn.Module) -> Stage | None:
    """None without pp."""
    state = state_of(model)
    return state.get(Stage) if state else None


def unfinished_ties() -> list[nn.Parameter]:
    """The tied weights that a running backward pass has yet to give the other stage's gradient."""
    return [weight for stage in _stages if hasattr(stage, "ties") for weight in stage.ties.unfinished()]


def stage_holding(weights: Collection[Tensor]) -> Stage | None:
    """Parameters don't say that they are one stage's share of a model. No weights fit only a sole stage."""
    wanted = set(weights)
    built = [stage for stage in _stages if stage_of(stage.model) is stage]
    if not wanted and len(built) == 1:
        return built[0]
    return next((stage for stage in built if not wanted.isdisjoint(stage.model.parameters())), None)
