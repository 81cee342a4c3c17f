"""A first recipe for a model, from the shapes of its modules."""

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from hyper_parallel.components import ReplacementContext, fused_qkv_attention
from hyper_parallel.distributed.expert_parallel.archetypes import recognise
from hyper_parallel.recipes.matching import for_every_layer
from hyper_parallel.recipes.schema import STYLES

Entry = dict[str, Any]
_NO_STYLE = "It is no attention, MLP or mixture that a style describes"
_QKV = ("query", "key", "value")


@dataclass(frozen=True)
class Scaffold:
    """`left_whole` says why each other part with a matrix has no entry."""

    entries: list[Entry]
    left_whole: dict[str, str]

    def as_yaml(self) -> str:
        # JSON is YAML, and quotes whatever a name holds.
        lines = ["version: 1", "plan_overrides:" if self.entries else "plan_overrides: []"]
        for entry in self.entries:
            lines.append(
                f"  - {{{', '.join(f'{key}: {json.dumps(value)}' for key, value in entry.items())}}}"
            )
        lines += [f"# Left whole: {json.dumps(name)}. {why}" for name, why in self.left_whole.items()]
        return "\n".join(lines) + "\n"


def scaffold(model: Any) -> Scaffold:
    names = {module: name for name, module in model.named_modules()}
    decoder = model.get_decoder()
    layers = [layer for part in decoder.children() if isinstance(part, nn.ModuleList) for layer in part]
    entries = _ends(model, names)
    covered = [entry["match"] for entry in entries]
    rules: dict[str, dict[str, Entry]] = defaultdict(dict)  # by glob and name
    left_whole = {}
    for block in (block for layer in layers for block in layer.children() if _has_a_matrix(block)):
        covered.append(names[block])
        try:
            rules[for_every_layer(names[block])][names[block]] = _rule(block)
        except NotImplementedError as reason:
            left_whole[for_every_layer(names[block])] = str(reason)
    for glob, by_name in rules.items():
        matched = [name for name in names.values() if fnmatchcase(name, glob)]
        common = _common(list(by_name.values())) if matched == list(by_name) else None
        entries += [
            {"match": match, **rule} for match, rule in ({glob: common} if common else by_name).items()
        ]
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.startswith(tuple(f"{prefix}." for prefix in covered)):
            owner = for_every_layer(name.rpartition(".")[0]).partition(".*")[0]
            left_whole.setdefault(owner, "It is no block of the decoder's layers, or no plain end of it")
    return Scaffold(entries, left_whole)


def _ends(model: Any, names: dict[nn.Module, str]) -> list[Entry]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = [(embedding, "embedding")] * (
        isinstance(embedding, nn.Embedding) and len(_weights(embedding)) == 1
    )
    ends += [(head, "head")] * (type(head) is nn.Linear)
    holders = [module for module in names if _weights(module) & _weights(embedding)]
    if not set(holders) <= {module for module, _ in ends}:  # tied weights are split together or not at all
        ends = [(module, style) for module, style in ends if module not in holders]
    return [{"match": names[module], "style": style} for module, style in ends]


def _common(rules: list[Entry]) -> Entry | None:
    """One rule for all. `moe` serves the dense layers too, which another config may place otherwise."""
    if any(rule["style"] == "moe" for rule in rules):
        rules = [rule | {"style": "moe"} if rule["style"] == "mlp" else rule for rule in rules]
        rules = [{key: value for key, value in rule.items() if key != "module_type"} for rule in rules]
    return rules[0] if all(rule == rules[0] for rule in rules) else None


def _rule(block: nn.Module) -> Entry:
    try:
        mixture = recognise(block)
    except NotImplementedError:
        raise NotImplementedError(_NO_STYLE) from None
    if mixture:
        keys = _mlp(mixture.shared_expert) if mixture.shared_expert else {}
        style = "moe"
    elif hasattr(block, "num_key_value_groups"):
        style, keys = "attention", _attention(block)
    else:
        style, keys = "mlp", _mlp(block)
    defaults = {name: field.default for name, field in STYLES[style].model_fields.items()}
    unusual = {key: value for key, value in keys.items() if value != defaults[key]}
    return {"module_type": type(block).__name__, "style": style, **unusual}


def _attention(block: nn.Module) -> Entry:
    linears, head_dim = _linears(block), getattr(block, "head_dim", None)
    if list(linears) in (["qkv_proj", "o_proj"], ["o_proj", "qkv_proj"]) and isinstance(head_dim, int):
        try:
            fused_qkv_attention(module=block, module_fqn="", context=ReplacementContext(None, {}))
        except (ValueError, AttributeError, KeyError) as error:
            raise NotImplementedError(f"Its fused projection fits no component: {error}") from None
        replacement = {"_target_": "hyper_parallel.components.fused_qkv_attention"}
        return {"shared": _shared(block, linears, (1, head_dim)), "replace_module": replacement}
    # Keys and values have one shape, so only their names tell them apart.
    roles = {role: [name for name in linears if name.removeprefix("w")[0] == role[0]] for role in _QKV}
    roles["output"] = [name for name in linears if [name] not in roles.values()]
    if not isinstance(head_dim, int) or any(len(found) != 1 for found in roles.values()):
        raise NotImplementedError("It has other projections than one each for query, key, value and output")
    parts = {role: found[0] for role, found in roles.items()}
    query, key, value, output = (linears[name] for name in parts.values())
    gated = query.out_features == 2 * output.in_features
    if (output.in_features * (1 + gated), value.out_features) != (query.out_features, key.out_features):
        raise NotImplementedError("Its heads have other sizes in some projections")
    heads = (output.in_features // head_dim,)
    per_head = tuple(name for name, weight in block.named_parameters(recurse=False) if weight.shape == heads)
    shared = _shared(block, [*linears, *per_head], (1, head_dim))
    return parts | {"shared": shared, "per_head": per_head, "gated": gated}


def _mlp(block: nn.Module) -> Entry:
    linears = _linears(block)
    for output, last in list(linears.items())[:0:-1]:
        inputs = {name: linear for name, linear in linears.items() if name != output}
        shapes = {(linear.out_features, linear.in_features) for linear in inputs.values()}
        if shapes == {(last.in_features, last.out_features)} and len(inputs) <= 2:
            return {"inputs": tuple(inputs), "output": output, "shared": _shared(block, linears, (1,))}
        if shapes == {(2 * last.in_features, last.out_features)} and len(inputs) == 1:
            return {"fused": next(iter(inputs)), "output": output, "shared": _shared(block, linears, (1,))}
    raise NotImplementedError(_NO_STYLE)


def _shared(block: nn.Module, linears: Collection[str], sizes: tuple[int, ...]) -> tuple[str, ...]:
    """The other parts, each of which must act on every head or unit alike."""
    shared = []
    for name, weight in block.named_parameters():
        part, dot, _ = name.partition(".")
        if part not in linears and (not dot or weight.numel() not in sizes):
            raise NotImplementedError(f"Its {name} doesn't act on every head or unit alike")
        shared += [part] * (part not in linears)
    return tuple(dict.fromkeys(shared))


def _linears(block: nn.Module) -> dict[str, nn.Linear]:
    return {name: part for name, part in block.named_children() if isinstance(part, nn.Linear)}


def _weights(module: nn.Module) -> set[nn.Parameter]:
    return set(module.parameters(recurse=False))


def _has_a_matrix(module: nn.Module) -> bool:
    return any(weight.ndim > 1 for weight in module.parameters())
