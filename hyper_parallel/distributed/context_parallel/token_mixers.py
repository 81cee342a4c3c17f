"""Finds the parts of the layers that mix tokens, by their structure.

One that mixed tokens unbeknown to us would see only a rank's own, and give no error. So it is refused.
"""

import inspect
from dataclasses import dataclass, field

from torch import nn

from hyper_parallel.distributed.common.anatomy import is_token_wise, names_in_forward
from hyper_parallel.distributed.common.plan import SplitPlan
from hyper_parallel.distributed.context_parallel.halo import reach_of
from hyper_parallel.distributed.context_parallel.linear_attention import LinearAttention

_CACHES = {"cache", "cache_params", "past_key_values"}
_ABOUT_OTHER_TOKENS = {"attention_mask", *_CACHES}


@dataclass
class TokenMixers:
    """`attentions` has the names of each one's indexers, and `reaches` how far each part looks back."""

    attentions: dict[nn.Module, list[str]] = field(default_factory=dict)
    linear: dict[nn.Module, LinearAttention] = field(default_factory=dict)
    reaches: dict[nn.Module, int] = field(default_factory=dict)
    whole: list[nn.Module] = field(default_factory=list)


def find_token_mixers(plan: SplitPlan) -> TokenMixers:
    mixers, has_cp = TokenMixers(), plan.topology.size("cp") > 1
    names = {module: name for name, module in plan.model.named_modules()}
    mixers.whole = [] if plan.sp else plan.whole_sequence
    for part in (part for part in mixers.whole if _arguments_of(part)[:1] != ["hidden_states"]):
        raise NotImplementedError(f"cp joins the sequence for {names[part]}, but it takes no hidden_states")
    attentions, headed = (
        [each for each in kind if each not in mixers.whole] for kind in (plan.attentions, plan.headed)
    )
    latent = [block for block in headed if takes_any_attention(block)]
    for block in (*attentions, *latent):
        mixers.attentions[block] = _indexers_in(block, names[block]) if has_cp else []
    for block in (block for block in headed if block not in latent):
        if _arguments_of(block)[0] != "hidden_states":
            raise NotImplementedError(
                f"cp and sp cut the sequence, but {names[block]} takes no hidden_states"
            )
        mixers.linear[block] = LinearAttention(block, plan.headed[block])
        for name in mixers.linear[block].other_matrices() if has_cp else ():
            raise NotImplementedError(f"cp trades the heads of {names[block]}, but {name} belongs to no head")
    known = {*mixers.attentions, *mixers.linear, *mixers.whole}
    known |= {block for block in plan.feed_forwards if not keeps_a_state(block)}
    for part in (part for layer in plan.anatomy.layers for part in layer.children()):
        if part in known or all(weight.ndim < 2 for weight in part.parameters()) or is_token_wise(part):
            continue
        if not (reach := reach_of(part)) or _arguments_of(part)[:2] != ["hidden_states", "input_ids"]:
            raise NotImplementedError(
                f"cp and sp cut the sequence, but the recipe calls {names[part]} no attention, MLP or mixture"
            )
        mixers.reaches[part] = reach
    return mixers


def takes_any_attention(block: nn.Module) -> bool:
    """Whether it looks its attention up in transformers' registry, where cp has its own."""
    return "ALL_ATTENTION_FUNCTIONS" in names_in_forward(block)


def keeps_a_state(part: nn.Module) -> bool:
    """In a decoder, whatever reads earlier tokens needs the cache."""
    return bool(_CACHES.intersection(_arguments_of(part)))


def _indexers_in(attention: nn.Module, name: str) -> list[str]:
    indexers = []
    for leaf, part in attention.named_children():
        if "select_compression_indices" in names_in_forward(part) and _takes_a_plain_call(part):
            indexers.append(leaf)
        elif isinstance(part, nn.Conv1d) or _ABOUT_OTHER_TOKENS.intersection(_arguments_of(part)):
            raise NotImplementedError(f"{name}.{leaf} reads other tokens in a way that cp doesn't know")
    return indexers


def _takes_a_plain_call(indexer: nn.Module) -> bool:
    return _arguments_of(indexer)[:4] == ["hidden_states", "position_embeddings", "attention_mask", "cache"]


def _arguments_of(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)
