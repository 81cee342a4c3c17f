"""Carries out a recipe on a model."""

from dataclasses import asdict
from fnmatch import fnmatchcase
from pkgutil import resolve_name

from torch import nn

from hyper_parallel.distributed.assembly import Assembly
from hyper_parallel.distributed.encoder_parallel.contracts import EncoderParallelAdapterSpec
from hyper_parallel.distributed.encoder_parallel.runtime import EncoderRuntime
from hyper_parallel.distributed.expert_parallel.archetypes import recognise
from hyper_parallel.distributed.options import Options
from hyper_parallel.distributed.tensor_parallel.plan import MlpParts
from hyper_parallel.distributed.whole_model import share_dropout_masks
from hyper_parallel.recipes.matching import match_entries
from hyper_parallel.recipes.schema import Attention, Embedding, Head, Mlp, Override, Recipe


def apply_recipe(
    model: nn.Module, assembly: Assembly, recipe: Recipe, options: Options, *, from_first_rank: bool
) -> None:
    """A ValueError or NotImplementedError leaves the model unchanged."""
    modules = dict(model.named_modules())
    adapter = None
    if recipe.encoder and not assembly.is_only_tp:
        raise NotImplementedError("a model with a vision tower can be split by tp only, and without sp")
    if recipe.encoder and assembly.tensors:
        spec = _encoder_spec(recipe.encoder)
        adapter = spec.bind(model)
        adapter.validate_training(asdict(options))
        for name, module in list(modules.items()):
            if any(fnmatchcase(name, subtree) for subtree in spec.isolated_subtrees):
                assembly.tensors.share_work(module)
                for inner_name, _ in module.named_modules(prefix=name):
                    del modules[inner_name]
    for name, (entry, override) in match_entries(recipe, modules).items():
        try:
            _plan_module(assembly, modules[name], override)
        except ValueError as error:
            raise ValueError(f"{entry} can't split {name}: {error}") from None
    assembly.apply(from_first_rank=from_first_rank)
    share_dropout_masks(model, modules.values())
    if adapter and assembly.tp_mesh:
        adapter.route(EncoderRuntime(adapter, assembly.tp_mesh).encode)


def _plan_module(assembly: Assembly, module: nn.Module, override: Override) -> None:
    plan = assembly.tensors
    match override:
        case Attention(query=query, key=key, value=value, output=output, shared=shared):
            assembly.attentions.append(module)
            if plan:
                plan.split_attention(module, query=query, key=key, value=value, output=output, shared=shared)
        case Mlp(style=style, inputs=inputs, output=output, shared=shared):
            mixture, parts = recognise(module) if style == "moe" else None, MlpParts(inputs, output, shared)
            assembly.feed_forwards[module] = mixture.count if mixture else 0
            if mixture:
                resolve_name(mixture.archetype.compute_factory)(mixture, assembly.experts, plan, parts)
            elif plan:
                plan.split_mlp(module, parts)
        case Embedding() if plan:
            plan.split_embedding(module)
        case Head() if plan:
            plan.split_head(module)


def _encoder_spec(path: str) -> EncoderParallelAdapterSpec:
    try:
        spec = resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"encoder={path!r} can't be imported: {error}") from None
    if not isinstance(spec, EncoderParallelAdapterSpec):
        raise ValueError(f"encoder={path!r} is no EncoderParallelAdapterSpec")
    return spec
