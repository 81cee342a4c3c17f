"""One rank's run of layers. The model keeps its code; what other stages hold gives way to placeholders."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionCacheLayerMixin

from hyper_parallel.core.cuts import cut_evenly
from hyper_parallel.distributed.common.anatomy import Anatomy
from hyper_parallel.distributed.common.input_checks import (
    require_fitting_inputs,
    require_known_ids,
    tokens_of,
)
from hyper_parallel.distributed.common.staged_tower import StagedTowerAdapter
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.common.wrapping import Forward, changed, wrap_forward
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
        # The length of the tuple that the layer returns, or 0 for the hidden states alone.
        self.outputs = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Without hooks. One that a user means for the real module would read or change another's values."""
        hidden = self.forward(*(args or [kwargs.get("hidden_states")]), **kwargs)
        hidden = self.hand_over() if self.hand_over else hidden
        return (hidden, *[None] * (self.outputs - 1)) if self.outputs else hidden

    def forward(self, hidden: Tensor, *args: Any, cache: Any = None, **kwargs: Any) -> Tensor:
        cache = next((each for each in (cache, *args, *kwargs.values()) if isinstance(each, Cache)), None)
        # The model reads the sequence's length from any layer's entry.
        if cache is not None and self.layer_index is not None:
            cache = getattr(cache, "self_attention_cache", cache)
            tables = kwargs.get("position_embeddings")  # they are whole, also where sp has cut the tokens
            length = tables[0].shape[-2] if isinstance(tables, tuple) else hidden.shape[1]
            marks = hidden.new_zeros(len(hidden), 1, length, 1)
            entry = cache.layers[self.layer_index] if self.layer_index in range(len(cache.layers)) else None
            if isinstance(entry, LinearAttentionCacheLayerMixin):
                cache.update_conv_state(marks[..., 0], self.layer_index, conv_kernel_size=1)
            if entry is None or isinstance(entry, CacheLayerMixin):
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

    So do a tower's features for later layers. `router_widths` has each router's layer and its experts.
    """

    def __init__(
        self,
        model: Any,
        anatomy: Anatomy,
        topology: Topology,
        layers: range,
        router_widths: Sequence[tuple[int, int]],
        tower: StagedTowerAdapter | None,
        compute_dtype: torch.dtype | None,
    ) -> None:
        self.model, self.topology, self.layers = model, topology, layers
        self.index, self.count = topology.rank("pp"), topology.size("pp")
        self.is_first, self.is_last = self.index == 0, self.index == self.count - 1
        self.ties = TiedWeights(model, anatomy, topology)
        # The weights' names in the unsplit model, in its order.
        self.all_names = list(model.state_dict())
        self._decoder, self._router_widths = anatomy.decoder, router_widths
        self._vocab_size, self._width = anatomy.before[0].weight.shape
        # The layers may carry several residual streams, which the final norm then takes together.
        norms = [weight for part in anatomy.after for weight in part.parameters() if weight.ndim == 1]
        self.hidden_width = max([self._width, *map(len, norms)])
        self._layers_embed = any(isinstance(part, nn.Embedding) for part in anatomy.layers.modules())
        self.tower, self._compute_dtype = tower, compute_dtype
        self._received: Sequence[Tensor] = ()
        self._features: Sequence[Tensor] = ()
        self._own_output: Tensor | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "Stage":
        _stages.add(stage := super().__new__(cls))  # here, so that a copy of the model is found too
        return stage

    @property
    def dtype(self) -> torch.dtype:
        """Of what travels between the stages."""
        return self._compute_dtype or self.model.dtype

    def drop_the_rest(self, anatomy: Anatomy, towers: Collection[nn.Module], layer_outputs: int) -> None:
        stand_ins: dict[nn.Module, Elsewhere] = {
            layer: Elsewhere(index) for index, layer in enumerate(anatomy.layers) if index not in self.layers
        }
        for layer, stand_in in stand_ins.items():
            stand_in.outputs = layer_outputs
            # The decoder may pick a layer's mask by its kind.
            vars(stand_in).update({name: each for name, each in vars(layer).items() if isinstance(each, str)})
        if not self.is_first:
            stand_ins |= {part: Elsewhere(num_embeddings=self._vocab_size) for part in anatomy.before}
            # The decoder may scale what it takes for embeddings, so the layers get the original again.
            stand_ins[anatomy.layers[self.layers.start - 1]].hand_over = self._hand_over
            for part in anatomy.before:
                stand_ins[part].hand_over = self._as_embeddings
            for tower in towers:
                _hollow_out(tower)
        if not self.is_last:
            stand_ins |= {part: Elsewhere() for part in (*anatomy.after, *anatomy.heads)}
            wrap_forward(stand_ins[anatomy.layers[self.layers.stop]], self._note_own_output)
            wrap_forward(anatomy.decoder, self._end_after_own_layers)
        for owner in (self.model, anatomy.decoder, anatomy.layers):
            for name, child in list(owner.named_children()):
                setattr(owner, name, stand_ins.get(child, child))
        anatomy.decoder.register_forward_hook(self._add_earlier_routers)
        if self.tower:
            self.tower.prepare_for_stages()
            anatomy.decoder.register_forward_pre_hook(self._feed_own_layers, with_kwargs=True)

    def absent_names(self) -> list[str]:
        """Of the modules that other stages hold, and of the weights outside those."""
        modules = [name for name, module in self.model.named_modules() if isinstance(module, Elsewhere)]
        known, prefixes = self.model.state_dict().keys(), tuple(f"{name}." for name in modules)
        return modules + [
            name for name in self.all_names if name not in known and not name.startswith(prefixes)
        ]

    def check(self, inputs: Mapping[str, Any]) -> None:
        """On every stage, so that none waits for one that has raised."""
        if (inputs.get("input_ids") is None) == (inputs.get("inputs_embeds") is None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if inputs.get("input_ids") is not None:
            require_known_ids(inputs["input_ids"], self._vocab_size)
        elif self._layers_embed:
            raise NotImplementedError(
                "this model's layers embed the tokens too, so under pp it needs input_ids"
            )
        require_fitting_inputs(inputs)
        if self.tower:
            self.tower.check_call(inputs)
        for name in _BY_LAYER:
            if self._is_asked(name, inputs):
                raise NotImplementedError(f"{name} is not available under pp: a rank has only its own layers")

    def shapes(self, inputs: Mapping[str, Any]) -> tuple[torch.Size, torch.Size]:
        """Of what this stage receives, and of what it sends."""
        tokens = tokens_of(inputs).shape[:2]
        received, sent = (
            sum(self._widths(edge, inputs)) + self._width * self._layers_to_feed(edge, inputs)
            for edge in (self.layers.start, self.layers.stop)
        )
        return torch.Size((*tokens, received)), torch.Size((*tokens, sent))

    def run(self, forward: Forward, received: Tensor | None, inputs: Mapping[str, Any]) -> tuple[Any, Any]:
        """The model's output on the last stage, and the base model's on others. Then what to send on."""
        call, base = {**inputs, "return_dict": True}, self.model.base_model
        if received is not None:
            widths = self._widths(self.layers.start, inputs)
            parts = received.split(
                widths + [self._width] * self._layers_to_feed(self.layers.start, inputs), -1
            )
            self._received, self._features = parts[: len(widths)], parts[len(widths) :]
            call = self.tower.without_images(call) if self.tower else call
            # Ids stay in the call, since a head may read them, as a classifier does to skip padding.
            if call.get("inputs_embeds") is not None:
                call["inputs_embeds"] = self._as_embeddings()
        try:
            if self.is_last:
                return forward(**call), None
            decode = forward if base is self.model else base
            output = decode(**{name: value for name, value in call.items() if name not in _FOR_THE_HEAD})
            features = self._features[len(self.layers) :]
        finally:
            self._received = self._features = ()
        hidden = output.last_hidden_state
        routers = [each.reshape(*hidden.shape[:2], -1) for each in output.get("router_logits") or ()]
        # A new tensor also without images, so that `fully_shard` gathers in one order on all data shards.
        sent = torch.cat([hidden, *routers, *features], -1) if routers or self.tower else hidden
        if sent.shape != self.shapes(inputs)[1]:
            raise NotImplementedError(
                "pp can't pass on router logits of a block that the recipe calls no moe"
            )
        return output, sent.to(self.dtype)

    def _widths(self, edge: int, inputs: Mapping[str, Any]) -> list[int]:
        routers = self._router_widths if self._is_asked("output_router_logits", inputs) else ()
        return [self.hidden_width, *(width for layer, width in routers if layer < edge)]

    def _layers_to_feed(self, edge: int, inputs: Mapping[str, Any]) -> int:
        return max(self.tower.layers_fed(inputs) - edge, 0) if self.tower else 0

    def _feed_own_layers(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """`_features` begin with those for this stage's first layer."""
        assert self.tower
        if self.is_first:
            self._features = self.tower.features_by_layer(kwargs)
        own = self._features[: len(self.layers)]
        return args, self.tower.fed(kwargs, [*[None] * self.layers.start, *own]) if own else kwargs

    def _is_asked(self, name: str, inputs: Mapping[str, Any]) -> bool:
        return bool(inputs.get(name, getattr(self._decoder.config, name, False)))

    def _hand_over(self) -> Tensor:
        if not self._received:
            raise RuntimeError("under pp a part of the model can't be called on its own; call the model")
        return self._received[0].contiguous()

    def _as_embeddings(self) -> Tensor:
        return self._hand_over()[..., : self._width].contiguous()

    def _note_own_output(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        self._own_output = forward(*args, **kwargs)
        return self._own_output

    def _end_after_own_layers(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """What the decoder does after its layers, such as a norm without weights, is for the last stage."""
        with changed(self, "_own_output", None):
            output = forward(*args, **kwargs)
            output["last_hidden_state"] = self._own_output
        return output

    def _add_earlier_routers(self, decoder: nn.Module, args: Any, output: Any) -> None:
        if earlier := [each.flatten(0, 1) for each in self._received[1:]]:
            output["router_logits"] = (*earlier, *output.get("router_logits", ()))


def _hollow_out(tower: nn.Module) -> None:
    """The tower itself stays, since the model reads its settings."""
    for name, _ in list(tower.named_parameters(recurse=False)):
        setattr(tower, name, None)
    for name, part in list(tower.named_children()):
        if isinstance(part, nn.ModuleList):
            _hollow_out(part)
        elif next(part.parameters(), None) is not None:
            setattr(tower, name, Elsewhere())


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
