"""Cuts the sequence over `cp`, and with `sp` over `tp`, where the layers begin. Joins it after the norm.

The decoder's own code sees the whole sequence, so positions, rotary tables and masks are the reference's.

Gradients are averaged over cp, as over dp. So inside the cut they count cp times, and what runs alike on all
cp ranks (the embedding, a head, a call with a cache) is right as it is.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.collectives import join_shards, own_shard, scale_gradient
from hyper_parallel.core.cuts import padded
from hyper_parallel.distributed.common.anatomy import Anatomy
from hyper_parallel.distributed.common.input_checks import (
    has_a_cache,
    require_fitting_inputs,
    with_a_whole_mask,
)
from hyper_parallel.distributed.common.random_streams import RandomStreams
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.common.wrapping import (
    Forward,
    as_keywords,
    changed,
    in_asked_form,
    wrap_forward,
)
from hyper_parallel.distributed.context_parallel.attention import attending_across_ranks
from hyper_parallel.distributed.context_parallel.cache import ContextParallelCache, PieceRecorder
from hyper_parallel.distributed.context_parallel.packing import documents_of
from hyper_parallel.distributed.context_parallel.pieces import Pieces

# The layers pass keywords on to attention, and activation checkpointing keeps them for the second run.
_KEYWORD = "hyper_parallel_cut"


class _Cut:
    """One call's sequence, padded at its end so that all ranks hold equally many tokens."""

    def __init__(self, topology: Topology, axes: list[str], documents: Tensor | None) -> None:
        self.topology, self.axes, self.documents = topology, axes, documents
        self.length = 0
        self.leave_random_branch: Callable[[], None] | None = None

    @property
    def _share(self) -> int:
        return -(-self.length // self.topology.size(*self.axes))

    def apply(self, hidden: Tensor) -> Tensor:
        self.length = hidden.shape[1]
        hidden = padded(hidden, self._share * self.topology.size(*self.axes), dim=1)
        for group in self.topology.groups(*self.axes):
            hidden = own_shard(hidden, 1, [hidden.shape[1] // group.size()] * group.size(), group)
        return scale_gradient(hidden, 1 / self._context_ranks)

    def undo(self, own: Tensor) -> Tensor:
        joined = scale_gradient(own, self._context_ranks)
        for group in self.topology.groups(*reversed(self.axes)):
            joined = join_shards(joined, 1, [joined.shape[1]] * group.size(), group)
        return joined[:, : self.length].contiguous()

    def undo_flat(self, own: Tensor) -> Tensor:
        return self.undo(own.unflatten(0, (-1, self._share))).flatten(0, 1)

    @property
    def _context_ranks(self) -> int:
        return self.topology.size("cp") if "cp" in self.axes else 1


class TokenSplit:
    """`cut_inputs` gets the decoder's arguments and the cut, for those that join it between the layers."""

    def __init__(
        self, topology: Topology, streams: RandomStreams, *, sp: bool, ring: bool, cut_inputs: Forward | None
    ) -> None:
        self._streams = streams
        self._topology, self._sp, self._ring, self._cut_inputs = topology, sp, ring, cut_inputs
        self._is_in_the_decoder = False

    def attach(self, anatomy: Anatomy, first_layer: nn.Module, attentions: Collection[nn.Module]) -> None:
        """Comes before tensor parallelism, whose boundaries then lie outside these."""
        wrap_forward(anatomy.decoder, partial(self._run_decoder, anatomy.decoder.config))
        for norm in anatomy.after if self._sp else ():
            wrap_forward(norm, self._run_norm)
        first_layer.register_forward_pre_hook(self._enter_layers, with_kwargs=True)
        for attention in attentions:
            wrap_forward(attention, partial(self._run_attention, attention))

    def _run_decoder(self, config: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        kwargs = as_keywords(forward, args, kwargs)
        sharded = kwargs.get("cache") if isinstance(kwargs.get("cache"), ContextParallelCache) else None
        over_cp = self._topology.size("cp") > 1 and (
            _fills_shards(kwargs) or not _wants_a_cache(config, kwargs)
        )
        documents = None
        if over_cp:
            if kwargs.get("output_attentions", config.output_attentions):
                raise NotImplementedError(
                    "output_attentions is not available under cp: no rank has all scores"
                )
            require_fitting_inputs(kwargs)
            kwargs = with_a_whole_mask(kwargs)
            documents = documents_of(kwargs, config._attn_implementation) if sharded is None else None
        if documents is not None:  # with no mask, transformers would find its own in the positions
            kwargs["attention_mask"] = torch.ones_like(documents)
        cut = _Cut(self._topology, ["cp"] * over_cp + ["tp"] * self._sp, documents)
        if self._cut_inputs:
            kwargs = self._cut_inputs(kwargs, cut.apply)
        with attending_across_ranks(config, sharded) if over_cp or sharded is not None else nullcontext():
            try:
                with changed(self, "_is_in_the_decoder", True):
                    output = forward(**kwargs | {"return_dict": True, _KEYWORD: cut})
            finally:
                if cut.leave_random_branch:
                    cut.leave_random_branch()
        own = output.last_hidden_state
        whole = cut.undo(own)
        fields = {**output, "last_hidden_state": whole}
        if output.get("hidden_states"):
            fields["hidden_states"] = tuple(
                whole if each is own else each if each is None else cut.undo(each)
                for each in output.hidden_states
            )
        if output.get("router_logits"):
            widths = [each.shape[1] for each in output.router_logits]
            joined = cut.undo_flat(torch.cat(output.router_logits, 1))
            # No views, of which `fully_shard` would warn.
            fields["router_logits"] = tuple(each.clone() for each in joined.split(widths, 1))
        if over_cp and sharded is None:
            fields.pop("cache", None)
        return in_asked_form(type(output)(**fields), kwargs.get("return_dict"), config)

    def _run_norm(self, forward: Forward, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Called on its own it gets all tokens on every tp rank, whose weight gradients are still summed."""
        copies = 1 if self._is_in_the_decoder else self._topology.size("tp")
        return scale_gradient(forward(scale_gradient(hidden, copies), *args, **kwargs), 1 / copies)

    def _enter_layers(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cut = kwargs[_KEYWORD]
        cut.leave_random_branch = self._streams.branch(0, cut.axes)
        return (cut.apply(args[0]), *args[1:]), kwargs

    def _run_attention(self, attention: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        kwargs = as_keywords(forward, args, kwargs)
        cut, hidden = kwargs.pop(_KEYWORD), kwargs["hidden_states"]
        if "cp" not in cut.axes:
            return forward(**kwargs | {"hidden_states": hidden[:, : cut.length]})
        pieces = Pieces(self._topology.group("cp"), cut.length, hidden.shape[1], self._ring, cut.documents)
        tables = tuple(_own_piece(table, pieces, -2) for table in kwargs["position_embeddings"])
        if kwargs.get("position_ids") is not None:
            kwargs["position_ids"] = _own_piece(kwargs["position_ids"], pieces, -1)
        cache = kwargs.get("cache")
        recorder = PieceRecorder(cache, pieces) if isinstance(cache, ContextParallelCache) else None
        with attending_across_ranks(attention.config):
            return forward(**kwargs | {"position_embeddings": tables, "cache": recorder, "pieces": pieces})


def require_token_wise_layers(
    anatomy: Anatomy, names: dict[nn.Module, str], known: Collection[nn.Module]
) -> None:
    """A part that mixes tokens unbeknown to us would see only a rank's own, and give no error."""
    for layer in anatomy.layers:
        for part in layer.children():
            if part not in known and any(weight.ndim > 1 for weight in part.parameters()):
                raise NotImplementedError(
                    f"cp and sp cut the sequence, but the recipe calls {names[part]} "
                    "no attention, MLP or mixture"
                )


def _own_piece(by_token: Tensor, pieces: Pieces, dim: int) -> Tensor:
    """One position may stand for all, as it would broadcast."""
    shape, own = list(by_token.shape), pieces.own
    shape[dim] = pieces.length
    return padded(by_token.expand(shape).narrow(dim, own.start, len(own)), pieces.size, dim)


def _fills_shards(call: Mapping[str, Any]) -> bool:
    cache = call.get("cache")
    return isinstance(cache, ContextParallelCache) and cache.group is not None and not cache.get_seq_length()


def _wants_a_cache(config: Any, kwargs: dict[str, Any]) -> bool:
    if has_a_cache(kwargs):
        return True
    if kwargs.get("use_cache") is not None:
        return kwargs["use_cache"]
    return config.use_cache and not torch.is_grad_enabled()
