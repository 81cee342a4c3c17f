"""Cuts the sequence over `cp`, and with `sp` over `tp`, where the layers begin. Joins it after the norm.

The decoder's own code sees the whole sequence, so positions, rotary tables and masks are the reference's.

Gradients are averaged over cp, as over dp. So inside the cut they count cp times, and what runs alike on all
cp ranks (the embedding, a head, a call with a cache) is right as it is.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.core.collectives import scale_gradient
from hyper_parallel.distributed.common.anatomy import Anatomy
from hyper_parallel.distributed.common.input_checks import (
    has_a_cache,
    require_fitting_inputs,
    with_a_whole_mask,
)
from hyper_parallel.distributed.common.random_streams import RandomStreams
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.common.wrapping import (
    COMPUTES_OTHERWISE,
    Forward,
    as_keywords,
    changed,
    in_asked_form,
    wrap_forward,
)
from hyper_parallel.distributed.context_parallel.attention import attending_across_ranks
from hyper_parallel.distributed.context_parallel.cache import ContextParallelCache, PieceRecorder
from hyper_parallel.distributed.context_parallel.cut import Cut
from hyper_parallel.distributed.context_parallel.halo import run_with_a_halo
from hyper_parallel.distributed.context_parallel.indexer import pick_keys
from hyper_parallel.distributed.context_parallel.linear_attention import LinearAttention
from hyper_parallel.distributed.context_parallel.packing import documents_of
from hyper_parallel.distributed.context_parallel.pieces import Pieces
from hyper_parallel.distributed.context_parallel.token_mixers import TokenMixers
from hyper_parallel.distributed.weights.parameters import shadowed
from hyper_parallel.distributed.weights.recomputation import recompute_in

# The layers pass keywords on to attention, and activation checkpointing keeps them for the second run.
_KEYWORD = "hyper_parallel_cut"


class TokenSplit:
    """`cut_inputs` gets the decoder's arguments and the cut, for those that join it between the layers."""

    def __init__(
        self, topology: Topology, streams: RandomStreams, *, sp: bool, ring: bool, cut_inputs: Forward | None
    ) -> None:
        self._streams = streams
        self._topology, self._sp, self._ring, self._cut_inputs = topology, sp, ring, cut_inputs
        self._decoders_cut: Cut | None = None
        self._layers_cut: Cut | None = None

    def attach(self, anatomy: Anatomy, first_layer: nn.Module, mixers: TokenMixers, norms: list[str]) -> None:
        """Comes before tensor parallelism, whose boundaries then lie outside these.

        The sequence is joined as it leaves the decoder, or already as it leaves one of its `norms`.
        """
        wrap_forward(anatomy.decoder, partial(self._run_decoder, anatomy.decoder.config))
        for norm in anatomy.after if self._sp else ():
            wrap_forward(norm, self._run_norm)
        for name in norms:
            wrap_forward(getattr(anatomy.decoder, name), self._join_after)
        first_layer.register_forward_pre_hook(self._enter_layers, with_kwargs=True)
        for layer in anatomy.layers:
            layer.register_forward_pre_hook(self._note_the_cut, with_kwargs=True)
            layer.register_forward_hook(self._forget_the_cut, always_call=True)
            recompute_in(layer, self, self._with_the_cut)
        for block, indexers in mixers.attentions.items():
            wrap_forward(block, partial(self._run_attention, block, indexers))
        for block, linear in mixers.linear.items():
            wrap_forward(block, partial(self._run_linear, linear))
            if self._topology.size("cp") > 1:  # tp's edges in a generated class would meet only stand-ins
                vars(block)[COMPUTES_OTHERWISE] = True
        for part, reach in mixers.reaches.items():
            wrap_forward(part, partial(self._run_with_a_halo, reach))
        for part in mixers.whole:
            wrap_forward(part, self._run_on_all_tokens)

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
        cut = Cut(self._topology, ["cp"] * over_cp + ["tp"] * self._sp, documents)
        if self._cut_inputs:
            kwargs = self._cut_inputs(kwargs, cut.apply)
        with attending_across_ranks(config, sharded) if over_cp or sharded is not None else nullcontext():
            try:
                with changed(self, "_decoders_cut", cut):
                    output = forward(**kwargs | {"return_dict": True, _KEYWORD: cut})
            finally:
                if cut.leave_random_branch:
                    cut.leave_random_branch()
        own = output.last_hidden_state
        whole = cut.undo(own) if cut.joined is None else cut.joined
        cut.joined = None  # the graph keeps the cut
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
        copies = 1 if self._decoders_cut else self._topology.size("tp")
        return scale_gradient(forward(scale_gradient(hidden, copies), *args, **kwargs), 1 / copies)

    def _join_after(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        own, cut = forward(*args, **kwargs), self._decoders_cut
        if cut is None:
            return own
        cut.joined = cut.undo(own)
        return cut.joined

    def _note_the_cut(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a layer that doesn't pass its keywords on."""
        self._layers_cut = kwargs.get(_KEYWORD)

    def _forget_the_cut(self, *_: Any) -> None:
        self._layers_cut = None

    def _with_the_cut(self, kwargs: Mapping[str, Any]) -> AbstractContextManager[None]:
        return changed(self, "_layers_cut", kwargs.get(_KEYWORD))

    def _enter_layers(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (cut := kwargs.get(_KEYWORD)) is None:
            raise NotImplementedError("cp and sp need a decoder that passes its keywords on to its layers")
        cut.leave_random_branch = self._streams.branch(0, cut.axes)
        return (cut.apply(args[0]), *args[1:]), kwargs

    def _run_attention(
        self, attention: Any, indexers: list[str], forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        cut, call = self._cut_and_call(forward, args, kwargs)
        if (pieces := self._pieces(cut, call)) is None:
            return forward(**call)
        given, cache = call.get("position_embeddings"), call.get("cache")
        tables = tuple(given) if isinstance(given, tuple | list) else ()
        if isinstance(given, Tensor):  # one table of complex numbers
            call["position_embeddings"] = pieces.own_part(given, -2)
        elif tables:
            call["position_embeddings"] = tuple(pieces.own_part(table, -2) for table in tables)
        if call.get("position_ids") is not None:
            call["position_ids"] = pieces.own_part(call["position_ids"], -1)
        recorder = None if cache is None else PieceRecorder(cache, pieces)
        picking = {
            name: partial(pick_keys, getattr(attention, name), pieces, tables, cache) for name in indexers
        }
        with attending_across_ranks(attention.config), shadowed(attention, picking):
            return forward(**call | {"cache": recorder, "pieces": pieces})

    def _run_linear(self, attention: LinearAttention, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        cut, call = self._cut_and_call(forward, args, kwargs)
        pieces = self._pieces(cut, call)
        return forward(**call) if pieces is None else attention.run(forward, call, pieces)

    def _run_with_a_halo(self, reach: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        cut, call = self._cut_and_call(forward, args, kwargs)
        return run_with_a_halo(forward, call, cut, reach)

    def _run_on_all_tokens(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Each rank keeps the results of its own tokens, so the ranks' gradients add up as any others."""
        cut, call = self._cut_and_call(forward, args, kwargs)
        if (pieces := self._pieces(cut, call)) is None:
            return forward(**call)
        whole = cut.of_all_ranks(call["hidden_states"])[:, : cut.length]
        output = forward(**call | {"hidden_states": whole})
        if isinstance(output, Tensor):
            return pieces.own_part(output, 1)
        return pieces.own_part(output[0], 1), *output[1:]

    def _pieces(self, cut: Cut, call: dict[str, Any]) -> Pieces | None:
        """None where the block has the whole sequence, which then loses the padding that sp gave it."""
        hidden = call["hidden_states"]
        if "cp" in cut.axes:
            return Pieces(self._topology.group("cp"), cut.length, hidden.shape[1], self._ring, cut.documents)
        call["hidden_states"] = hidden[:, : cut.length]
        return None

    def _cut_and_call(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Cut, dict[str, Any]]:
        """An ordinary cache would get only a rank's piece."""
        call = as_keywords(forward, args, kwargs)
        if (cut := call.pop(_KEYWORD, self._layers_cut)) is None:
            raise RuntimeError("under cp and sp a block that mixes tokens runs only in a call of the decoder")
        if "cp" in cut.axes and "cache" in call and not isinstance(call["cache"], ContextParallelCache):
            call["cache"] = None
        return cut, call


def _fills_shards(call: Mapping[str, Any]) -> bool:
    cache = call.get("cache")
    return isinstance(cache, ContextParallelCache) and cache.group is not None and not cache.get_seq_length()


def _wants_a_cache(config: Any, kwargs: dict[str, Any]) -> bool:
    if has_a_cache(kwargs):
        return True
    if kwargs.get("use_cache") is not None:
        return kwargs["use_cache"]
    return config.use_cache and not torch.is_grad_enabled()
