"""A small config with the user's own switches and head counts.

Widths shrink by one factor, so that whatever the model derives of several still fits. Fields are known by
their names; one that is not stays as it is.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_HIDDEN = r"hidden_size|n_embd|d_model|(emb|embed|hidden)_dim|dim"
_HEADS = r"num_attention_heads|n_heads?|num_heads|(decoder_)?attention_heads"
_HEAD_WIDTH = r"\w*head_?dim|kv_channels|d_kv|\w*d_head|dim_head|rotary_dim"
_OTHER_WIDTH = (
    r"embedding_(size|dim)|\w+_rank|\w*state_size|\w*d_state|\w*d_ssm|lru_width|\w*hidden_size\w*"
    r"|word_embed_proj_dim|moe_latent_size|\w*embed(ding)?_(size|dim)"
)
_MLP_WIDTH = r"\w*intermediate_size\w*|n_inner|d_inner|d_?ff|dim_ff|\w*ffn_(dim|hidden_size)"
_DEPTH = r"num_hidden_layers|n_layers?|num_(decoder_)?layers|(de|en)coder_layers|num_blocks|depth"
_VOCABULARY = r"(unpadded_|decoder_)?vocab_size(_per_layer_input)?"
_AT_MOST = {
    r"(n|num|moe_num)_(local_|routed_)?experts": 16,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|zero_expert_num|n_group|num_expert_group": 4,
    r"topk_group|num_logits_to_keep": 2,
    # Beyond the small vocabulary, since some models count positions from the padding id on.
    r"max_position_embeddings": 256,
    r"n_positions|n_ctx|max_seq_len|context_length|max_target_positions": 64,
    r"ngram_vocab_size_base|\w+_vocab": 48,
    # Spans of the sequence. They must be shorter than the proof's rows, or a split could ignore them unseen.
    r"sliding_window(_size)?|\w*window_size|\w*chunk_size|floor_scale|index_topk|indexer_budget": 4,
    r"original_max_position_embeddings|log_scaling_n_floor|rel_extent": 8,
}
NOISE = re.compile(r"dropout|pdrop")
_LAYER_DROP = re.compile(r"layer_?drop")
SMALL_VOCABULARY, SHORT_SPAN = 96, 4


@dataclass(frozen=True)
class Shrinking:
    """`depths` maps a number of layers to a smaller one. Sizes keep their remainders over `ranks`."""

    factor: int
    depths: Mapping[int, int]
    ranks: int

    def apply(self, config: Any) -> Any:
        values = self._shrunk(config.to_dict(), self.factor)
        for name in ("quantization_config", "dtype", "torch_dtype"):
            values.pop(name, None)
        return type(config).from_dict(values)

    def _shrunk(self, values: dict[Any, Any], factor: int, vocabulary: int = 0) -> dict[Any, Any]:
        if factor > 1 and _field(values, _HEADS) and factor not in (own := factors(values)):
            factor = own[0]  # a tower with other heads
        vocabulary = (
            _field(values, _VOCABULARY) or vocabulary or _field(values.get("text_config"), _VOCABULARY)
        )
        depths = {
            value for name, value in values.items() if _is(name, _DEPTH, value) and value in self.depths
        }
        small = {}
        for name, value in values.items():
            if isinstance(value, list | tuple) and len(value) in depths:
                value = value[: self.depths[len(value)]]
            if name == "per_layer_config" and isinstance(value, dict) and depths:
                kept = self.depths[max(depths)]
                value = {layer: own for layer, own in value.items() if int(layer) < kept}
            small[name] = self._value(str(name), value, factor, vocabulary)
        return small

    def _value(self, name: str, value: Any, factor: int, vocabulary: int) -> Any:
        if isinstance(value, dict):
            return value if "label" in name else self._shrunk(value, factor, vocabulary)
        if isinstance(value, list | tuple):
            if name in ("short_factor", "long_factor"):
                return value[::factor]
            if name == "mrope_section":
                sizes = [size // factor for size in value]
                return [sum(value) // factor - sum(sizes[1:]), *sizes[1:]]
            if "suppress_tokens" in name:
                return None
            return [self._value(name, each, factor, vocabulary) for each in value]
        if isinstance(value, float) and value and NOISE.search(name):
            return 0.25  # only the proof's pass in training mode draws it
        if name == "output_router_logits":
            return False
        if type(value) is not int or value < 1:
            return 0.0 if isinstance(value, float) and _LAYER_DROP.search(name) else value
        if re.search(r"token_(id|index)s?$|(pad|bos|eos|unk|mask)_index$", name):
            size = self._like(vocabulary, SMALL_VOCABULARY)
            return value if value < size or not vocabulary else size - 1 - value % 31
        if re.fullmatch(_VOCABULARY, name):
            return self._like(value, SMALL_VOCABULARY)
        if re.fullmatch(_DEPTH, name):
            return min(value, self.depths.get(value, value))
        if re.fullmatch(_MLP_WIDTH, name):
            return self._like(value, 24)
        if re.fullmatch(f"{_HIDDEN}|{_HEAD_WIDTH}|{_OTHER_WIDTH}", name):
            return max(value // factor, min(value, 2))
        return min([value, *(most for pattern, most in _AT_MOST.items() if re.fullmatch(pattern, name))])

    def _like(self, size: int, least: int) -> int:
        """A small size that the ranks divide as evenly as `size`, and that is even if `size` is."""
        step = 2 * self.ranks
        return min(size, -(-least // step) * step + size % step)


def factors(values: Mapping[str, Any]) -> list[int]:
    """Those that leave every head, and its rotated part, an even width. The largest first."""
    hidden, heads = _field(values, _HIDDEN), _field(values, _HEADS)
    by_layer = (values.get("per_layer_config") or {}).values()
    widths = [
        value for own in (values, *by_layer) for name, value in own.items() if _is(name, _HEAD_WIDTH, value)
    ]
    if hidden and heads and not _field(values, r"head_dim|d_kv|v_head_dim") and hidden % heads == 0:
        widths.append(hidden // heads)
    rotated = [int(max(widths, default=0) * share) for share in _rotated_shares(values)]
    return [
        factor
        for factor in range(64, 1, -1)
        if hidden % factor == 0
        and hidden // factor >= 32
        and all(width % (2 * factor) == 0 for width in (*widths, *rotated))
        and all(width // factor >= 4 for width in widths)
    ] + [1]


def possible_spans(values: Mapping[str, Any], length: int) -> list[str]:
    """The fields that might count more tokens than `length`."""
    known = f"{_HIDDEN}|{_HEADS}|{_HEAD_WIDTH}|{_DEPTH}|{_VOCABULARY}|\\w*(heads|experts|_id|_index)"
    return [
        name
        for name, value in values.items()
        if type(value) is int and value >= length and not re.fullmatch(known, name)
    ]


def drops_layers(values: Mapping[str, Any]) -> bool:
    return any(
        drops_layers(value) if isinstance(value, dict) else bool(_LAYER_DROP.search(str(name)) and value)
        for name, value in values.items()
    )


def _rotated_shares(values: Mapping[str, Any]) -> list[float]:
    nested = [
        share for value in values.values() if isinstance(value, dict) for share in _rotated_shares(value)
    ]
    return nested + [values[name] for name in ("partial_rotary_factor", "rotary_pct") if values.get(name)]


def _is(name: Any, pattern: str, value: Any) -> bool:
    return type(value) is int and value > 0 and re.fullmatch(pattern, str(name)) is not None


def _field(values: Mapping[str, Any] | None, pattern: str) -> int:
    return next((value for name, value in (values or {}).items() if _is(name, pattern, value)), 0)
