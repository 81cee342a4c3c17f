"""Carries out a recipe on a model."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pkgutil import resolve_name
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.distributed.encoder_parallel.contracts import EncoderParallelAdapterSpec
from hyper_parallel.distributed.encoder_parallel.runtime import EncoderRuntime
from hyper_parallel.distributed.tensor_parallel.plan import TensorParallelPlan
from hyper_parallel.distributed.whole_model import share_dropout_masks
from hyper_parallel.recipes.schema import Attention, Embedding, Head, Mlp, Override, Recipe


def apply_recipe(
    model: nn.Module, mesh: DeviceMesh, recipe: Recipe, options: Mapping[str, Any], *, from_first_rank: bool
) -> None:
    """Splits `model` over the one-axis `mesh`. A ValueError leaves it unchanged."""
    plan = TensorParallelPlan(mesh)
    modules = dict(model.named_modules())
    adapter = None
    if recipe.encoder:
        spec = _encoder_spec(recipe.encoder)
        adapter = spec.bind(model)
        adapter.validate_training(options)
        for name, module in list(modules.items()):
            if any(fnmatchcase(name, subtree) for subtree in spec.isolated_subtrees):
                plan.share_work(module)
                for inner_name, _ in module.named_modules(prefix=name):
                    del modules[inner_name]
    for index, override in enumerate(recipe.plan_overrides):
        entry = f"plan_overrides.{index} ({override.match!r})"
        matched = [name for name in modules if fnmatchcase(name, override.match)]
        if not matched and not override.optional:
            raise ValueError(f"{entry} matches no module of {type(model).__name__}")
        for name in matched:
            try:
                _plan_module(plan, modules[name], override)
            except ValueError as error:
                raise ValueError(f"{entry} can't split {name}: {error}") from None
    if options.get("validate"):
        plan.validate(model)
    plan.apply(model, from_first_rank=from_first_rank)
    share_dropout_masks(model, modules.values())
    if adapter:
        adapter.route(EncoderRuntime(adapter, mesh).encode)


def _plan_module(plan: TensorParallelPlan, module: nn.Module, override: Override) -> None:
    match override:
        case Attention(query=query, key=key, value=value, output=output, shared=shared):
            plan.split_attention(module, query=query, key=key, value=value, output=output, shared=shared)
        case Mlp(inputs=inputs, output=output, shared=shared):
            plan.split_mlp(module, inputs=inputs, output=output, shared=shared)
        case Embedding():
            plan.split_embedding(module)
        case Head():
            plan.split_head(module)


def _encoder_spec(path: str) -> EncoderParallelAdapterSpec:
    try:
        spec = resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"encoder={path!r} can't be imported: {error}") from None
    if not isinstance(spec, EncoderParallelAdapterSpec):
        raise ValueError(f"encoder={path!r} is no EncoderParallelAdapterSpec")
    return spec
