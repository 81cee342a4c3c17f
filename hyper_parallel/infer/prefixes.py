"""What a call starts from: a cache of the right kind, which may hold a copy of a prefix."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.context_parallel.cache import (
    SHARDED_KINDS,
    CompressedShardLayer,
    ContextParallelCache,
    ShardLayer,
)
from hyper_parallel.distributed.weights.parameters import local_part
from hyper_parallel.infer.config import GenerationConfig
from hyper_parallel.infer.masks import describe

_NOTE = "_hyper_parallel_prefix"


@dataclass(frozen=True)
class Start:
    """`mask` covers the tokens in `cache`. `positions` are the next tokens', in the model's form."""

    cache: Any
    mask: Tensor
    positions: Tensor
    # The images that each token in `cache` attended to, if the model has cross-attention layers.
    cross_mask: Tensor | None = None

    def note_on_cache(self) -> None:
        """So that a later call needs neither the mask nor the images again."""
        vars(self.cache)[_NOTE] = replace(self, cache=None)


def start_of(model: Any, mask: Tensor, config: GenerationConfig) -> Start:
    """`mask` is of the new tokens."""
    sharded = None
    if config.context_parallel_cache:
        sharded = ContextParallelCache(model.config, context_group(model, config))
        _require_the_same_weights(model, sharded.group)
    if config.prefix_past_key_values is None:
        return Start(sharded, mask[:, :0], mask.new_zeros(len(mask), 1))
    cache = _private_cache(model, config, sharded)
    length = _require_fit(model, cache, len(mask), config)
    noted = (
        vars(config.prefix_past_key_values).get(_NOTE)
        if isinstance(config.prefix_past_key_values, Cache)
        else None
    )
    noted = noted if noted and noted.mask.shape == (len(mask), length) else None
    if not noted and (shifts := getattr(model.base_model, "rope_deltas", None)) is not None and shifts.any():
        raise ValueError(
            "the model has seen images, which shift the positions after them, and prefix_past_key_values "
            "doesn't say by how much; make the prefix with hyper_parallel.infer.prefill"
        )
    if not noted and any(cache.get_seq_length(layer) for layer in _cross_attention_layers(model)):
        raise ValueError(
            "prefix_past_key_values holds images, and doesn't say which tokens attend to them; "
            "make the prefix with hyper_parallel.infer.prefill"
        )
    before = config.prefix_attention_mask
    if before is None:
        before = noted.mask if noted else mask.new_ones(len(mask), length)
    if before.shape != (len(mask), length) or ((before != 0) & (before != 1)).any():
        raise ValueError(
            f"prefix_attention_mask is {describe(before)}, not {(len(mask), length)} zeros and ones"
        )
    before = before.to(mask)
    if noted and not before.equal(noted.mask):
        raise ValueError("prefix_attention_mask is not the mask that the prefix was computed with")
    _require_no_harmful_gap(cache, torch.cat([before, mask], 1), config.max_new_tokens)
    _require_one_rotary_table(model, before, mask, config.max_new_tokens)
    if noted:
        return replace(noted, cache=cache, mask=before)
    return Start(cache, before, before.sum(1, keepdim=True))


def context_group(model: Any, config: GenerationConfig) -> ProcessGroup | None:
    """The model's cp ranks, or else those that the config names."""
    state, group = state_of(model), config.context_process_group
    if state and state.topology.size("cp") > 1:
        own = state.topology.group("cp")
        if group and dist.get_process_group_ranks(group) != dist.get_process_group_ranks(own):
            raise ValueError("context_process_group is not the group of the model's cp ranks")
        group = own
    elif group is None and (config.context_parallel_world_size or 1) > 1 and dist.is_initialized():
        group = dist.group.WORLD
    if group and state and state.topology.size("cp") == 1:
        team = set(state.topology.mesh.mesh.flatten().tolist())
        if len(team.intersection(dist.get_process_group_ranks(group))) > 1:
            raise ValueError(
                "the ranks of a context-parallel cache must hold the same weights; give the mesh cp"
            )
    given = config.context_parallel_rank, config.context_parallel_world_size
    found = (group.rank(), group.size()) if group else (0, 1)
    if given not in ((None, None), found):
        raise ValueError(
            f"context_parallel_rank={given[0]} and context_parallel_world_size={given[1]}, "
            f"but this is rank {found[0]} of {found[1]}"
        )
    return group if found[1] > 1 else None


def _require_the_same_weights(model: Any, group: ProcessGroup | None) -> None:
    """Judged by a few values of each. On a mesh with cp, the ranks hold shards of one model."""
    if group is None or ((state := state_of(model)) and state.topology.size("cp") > 1):
        return
    sample = torch.cat([local_part(weight).flatten()[:8].float() for weight in model.parameters()])
    samples: list[Any] = [None] * group.size()
    dist.all_gather_object(samples, sample.cpu().numpy().tobytes(), group=group)
    if len(set(samples)) > 1:
        raise ValueError(
            "the ranks of a context-parallel cache must hold the same weights, but theirs differ"
        )


def _private_cache(model: Any, config: GenerationConfig, sharded: ContextParallelCache | None) -> Any:
    given, info = config.prefix_past_key_values, config.prefix_sequence_shard_info
    if isinstance(given, ContextParallelCache):
        if sharded is None:
            raise ValueError(
                "prefix_past_key_values is sharded by context, so it needs context_parallel_cache"
            )
        if replace(given.shard_info, length=0, start=0) != sharded.shard_info:
            raise ValueError(
                f"prefix_past_key_values is {given.shard_info}, but this is {sharded.shard_info}"
            )
        if info not in (None, given.shard_info):
            raise ValueError(f"prefix_sequence_shard_info={info!r}, but the prefix is {given.shard_info!r}")
        return _copied(given)
    if isinstance(given, Cache):
        if info is not None:
            raise ValueError(
                f"prefix_sequence_shard_info={info!r}, but the prefix is a whole {type(given).__name__}"
            )
        return _copied(given) if sharded is None else _with_own_share(sharded, given)
    pairs = _as_pairs(given, model.config.get_text_config().num_hidden_layers)
    windows = {getattr(layer, "sliding_window", None) for layer in DynamicCache(config=model.config).layers}
    length = getattr(info, "length", pairs[0][0].shape[2])
    if getattr(info, "start", 0) or (
        length + 1 in windows and info is None and config.prefix_cache_length is None
    ):
        raise ValueError(
            "a sliding window may have dropped tokens from these keys and values; "
            "pass their cache as prefix_past_key_values, or the prefix_cache_length if none is missing"
        )
    if sharded is not None and info is not None:
        return _with_shards(sharded, pairs, info)
    whole = DynamicCache(pairs, config=model.config)
    return whole if sharded is None else _with_own_share(sharded, whole)


def _as_pairs(given: Any, layers: int) -> list[tuple[Tensor, Tensor]]:
    is_sound = isinstance(given, list | tuple) and all(
        isinstance(pair, list | tuple) and [getattr(each, "ndim", 0) for each in pair[:2]] == [4, 4]
        for pair in given
    )
    if not is_sound or len(given) != layers:
        raise ValueError(
            f"prefix_past_key_values is neither a Cache nor the keys and values of {layers} layers"
        )
    if len({(len(each), each.shape[2]) for pair in given for each in pair[:2]}) > 1:
        raise ValueError("the keys and values of prefix_past_key_values differ in their rows or lengths")
    return [(pair[0].detach(), pair[1].detach()) for pair in given]


def _with_shards(sharded: ContextParallelCache, pairs: list[tuple[Tensor, Tensor]], info: Any) -> Any:
    own = sharded.shard_info
    if (
        type(info) is not type(own)
        or replace(info, length=0) != own
        or len(info.positions) != pairs[0][0].shape[2]
    ):
        raise ValueError(
            f"prefix_sequence_shard_info={info!r} does not describe the {pairs[0][0].shape[2]} tokens "
            f"of rank {own.rank} of {own.world_size}"
        )
    for layer, (keys, values) in zip(sharded.layers, pairs, strict=True):
        layer.append(keys, values, info.length)
    return sharded


def _with_own_share(sharded: ContextParallelCache, whole: Any) -> Any:
    if [SHARDED_KINDS.get(type(layer)) for layer in whole.layers] != list(map(type, sharded.layers)):
        raise ValueError(
            f"prefix_past_key_values is no DynamicCache of this model's {len(sharded.layers)} layers"
        )
    for index, (layer, theirs) in enumerate(zip(sharded.layers, whole.layers, strict=True)):
        if isinstance(layer, CompressedShardLayer):
            layer.compressed_states = _copied(theirs.compressed_states)
            layer.compression_tails = _copied(theirs.compression_tails)
        if not isinstance(layer, ShardLayer):
            sharded.layers[index] = _copied(theirs)
        elif length := theirs.get_seq_length():
            start = length - theirs.keys.shape[2]  # a window has dropped those before
            layer.shard_info = replace(layer.shard_info, length=start, start=start)
            layer.update(theirs.keys.detach(), theirs.values.detach())
    return sharded


def _copied(value: Any) -> Any:
    """`deepcopy` refuses tensors with a graph, and process groups."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    if isinstance(value, Cache | cache_utils.CacheLayerMixin | cache_utils.LinearAttentionCacheLayerMixin):
        vars(twin := copy.copy(value)).update(_copied(vars(value)))
        return twin
    return value


def _cross_attention_layers(model: Any) -> list[int]:
    """Their caches hold the keys of images, not of tokens."""
    config = model.config.get_text_config()
    return [each for each in getattr(config, "cross_attention_layers", ()) if each < config.num_hidden_layers]


def _require_fit(model: Any, cache: Any, rows: int, config: GenerationConfig) -> int:
    """Returns the prefix's length."""
    attending: list[Any] = [
        layer
        for index, layer in enumerate(cache.layers)
        if isinstance(layer, cache_utils.CacheLayerMixin) and index not in _cross_attention_layers(model)
    ]
    lengths = {int(layer.get_seq_length()) for layer in attending} or {0}
    layers = len(DynamicCache(config=model.config).layers)
    if len(lengths) > 1 or (any(lengths) and len(cache.layers) != layers):
        raise ValueError(
            f"prefix_past_key_values has {len(cache.layers)} layers with lengths {sorted(lengths)}; "
            f"the model needs {layers} of one length"
        )
    if config.prefix_cache_length not in (None, length := lengths.pop()):
        raise ValueError(
            f"prefix_cache_length={config.prefix_cache_length}, but the prefix has {length} tokens"
        )
    for count in {len(layer.keys) for layer in attending if length} - {rows}:
        raise ValueError(f"prefix_past_key_values has {count} rows, but input_ids has {rows}")
    return length


def _require_no_harmful_gap(cache: Any, mask: Tensor, new_tokens: int) -> None:
    """Windows and convolutions count places, padded or not."""
    if not (gaps := (mask.diff(dim=1) < 0).any(1)).any():
        return
    for layer in cache.layers:
        window = getattr(layer, "window", getattr(layer, "sliding_window", None))
        is_plain = type(layer) is DynamicLayer or hasattr(layer, "window") or window is not None
        if not is_plain or (window is not None and mask.shape[1] + new_tokens > window):
            raise ValueError(
                f"rows {gaps.nonzero().flatten().tolist()} have padding between the prefix and input_ids, "
                "which this model's windows or recurrent layers would count; pad only in front of the prefix"
            )


def _require_one_rotary_table(model: Any, before: Tensor, mask: Tensor, new_tokens: int) -> None:
    """Some rotary tables change with the sequence's length. Then the prefix's keys are of another."""
    config = model.config.get_text_config()
    given = getattr(config, "rope_parameters", None) or {}
    prefix, prompt = int(before.sum(1).max()), int((before.sum(1) + mask.sum(1)).max())
    for rope in (given, *(each for each in given.values() if isinstance(each, dict))):
        kind = rope.get("rope_type", "")
        if kind == "longrope":
            limit = rope["original_max_position_embeddings"]
            changes = prefix <= limit < before.shape[1] + mask.shape[1] + new_tokens - 1
        else:
            changes = "dynamic" in kind and prompt > (limit := config.max_position_embeddings)
        if changes and prefix:
            raise ValueError(
                f"the {kind} rotary table changes after {limit} tokens, so a prefix of {prefix} tokens "
                "doesn't hold for this prompt and max_new_tokens; pass the whole prompt"
            )
