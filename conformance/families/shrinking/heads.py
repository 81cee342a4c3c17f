"""Few and narrow heads in the original's ratios, and the hidden size that goes with them."""

import itertools
import math

from conformance.families.discovery.config_fields import Values
from conformance.families.shrinking import rotary
from conformance.families.shrinking.counts import ALIGNED, counts_named, divided_alike, first_count

_HEADS = (r"num_attention_heads", r"(n|num)_(attn_|q_|query_)?heads?|heads|decoder_attention_heads")
_KV_HEADS = r"(n|num)_(global_)?(key_value|kv)_heads?|n_head_kv|multi_query_group_num|num_query_groups"
_HEAD_SIZE = r"head_dim|head_size|kv_channels|dim_head|attention_head_dim"
_ANY_HEAD_SIZE = rf"{_HEAD_SIZE}|(swa_|global_)?((qk_rope|qk_nope|qk|v)_)?head_dim"
# The groups of further heads, and the heads in them.
_GROUPED = {
    "linear_num_key_heads": "linear_num_value_heads",
    "swa_num_key_value_heads": "swa_num_attention_heads",
}
_STEP = 8


def hidden_size_field(values: Values) -> str | None:
    """Where a tower has both, its `hidden_size` is that of its output."""
    return first_count(values, "embed_dim", "hidden_size", r"n_embd|d_model|emb_dim|model_dim|dim")


def small_heads(values: Values, is_tower: bool) -> Values:
    least_heads, least_hidden = (4, 32) if is_tower else (8, 64)
    hidden, heads = hidden_size_field(values), first_count(values, *_HEADS)
    small: Values = {}
    for groups, members in _GROUPED.items():
        if first_count(values, groups) and first_count(values, members):
            small |= _in_ratio(values, members, [groups], least_heads)
    if not hidden:
        return small
    if heads and "state_size" not in values:  # Mamba's heads fill a multiple of the hidden size
        small |= _in_ratio(values, heads, counts_named(values, _KV_HEADS), least_heads)
        small |= _head_and_hidden_sizes(values, hidden, values[heads], small[heads], least_hidden)
    else:
        small[hidden] = divided_alike(values[hidden], least_hidden, ALIGNED)
    return small | _state_space_heads(values, values[hidden], small[hidden])


def _in_ratio(values: Values, heads: str, groups: list[str], least: int) -> Values:
    names = [heads, *groups]
    common = math.gcd(*(values[name] for name in names))
    # A single key/value head is another design than several.
    fewer = divided_alike(common, max(2, math.ceil(least * common / values[heads])))
    return {name: values[name] // common * fewer for name in names}


def _head_and_hidden_sizes(values: Values, hidden: str, heads: int, few: int, least_hidden: int) -> Values:
    declared = first_count(values, _HEAD_SIZE)
    size = values[declared] if declared else max(1, values[hidden] // heads)
    rotated = values.get("qk_rope_head_dim") or size
    names = counts_named(values, _ANY_HEAD_SIZE)
    # Equal sizes stay equal, and a larger one stays larger.
    originals = sorted({values[name] for name in names} | (set() if "kv_lora_rank" in values else {size}))
    least = rotary.least_head_size(values, rotated)
    narrow = {each: min(each, least + _STEP * place) for place, each in enumerate(originals)}
    small = {name: narrow[values[name]] for name in names}
    for prefix in ("", "swa_"):
        parts = [f"{prefix}qk_rope_head_dim", f"{prefix}qk_nope_head_dim"]
        for name in names if all(part in small for part in parts) else ():
            if values[name] == sum(values[part] for part in parts) and not name.endswith("v_head_dim"):
                small[name] = sum(small[part] for part in parts)
    small_size = small[declared] if declared else narrow.get(size, least)
    if heads * size == values[hidden]:
        small[hidden] = few * small_size
    else:
        small[hidden] = _hidden_apart_from_heads(values[hidden], heads, few, small_size, least_hidden)
    if scalar := values.get("query_pre_attn_scalar"):
        small["query_pre_attn_scalar"] = small_size if scalar == size else min(scalar, small_size + 4)
    return small | rotary.small_rotary(values, rotated, narrow.get(rotated, least))


def _hidden_apart_from_heads(hidden: int, heads: int, few: int, size: int, least: int) -> int:
    """Some configs want the heads to divide it all the same."""
    step = math.lcm(few if hidden % heads == 0 else 1, math.gcd(hidden, ALIGNED))
    candidates = itertools.count(math.ceil(least / step) * step, step)
    return min(hidden, next(each for each in candidates if each not in (few, few * size)))


def _state_space_heads(values: Values, hidden: int, small_hidden: int) -> Values:
    heads = first_count(values, r"mamba_(n|num)_heads|n_mamba_heads", "num_heads")
    size = first_count(values, r"mamba_d_head|mamba_head_?dim", "head_dim")
    groups = counts_named(values, r"(mamba_)?n_?groups")
    if not (heads and size and groups):
        return {}
    few_groups = math.gcd(values[groups[0]], 4)
    few = max(few_groups, math.gcd(values[heads], 8))
    expansion, rest = divmod(values[heads] * values[size], hidden)
    inner = 16 * few if rest or expansion * small_hidden % few else expansion * small_hidden
    small = {heads: few, size: inner // few, groups[0]: few_groups}
    return small | dict.fromkeys(counts_named(values, "mamba_d_ssm"), inner)
