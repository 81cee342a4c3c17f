"""Carries out a recipe on a model."""

from collections.abc import Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pkgutil import resolve_name

from torch import nn

from hyper_parallel.distributed.common.plan import HeadNames, SplitPlan
from hyper_parallel.distributed.common.replacement import ReplacementContext
from hyper_parallel.distributed.encoder_parallel.contracts import EncoderParallelAdapterSpec
from hyper_parallel.distributed.encoder_parallel.steps import EncoderParallel
from hyper_parallel.distributed.expert_parallel.archetypes import (
    archetype_for_factory,
    count_experts,
    recognise,
)
from hyper_parallel.distributed.expert_parallel.steps import ExpertParallel
from hyper_parallel.distributed.tensor_parallel.blocks import MlpParts, attention_parts, headed_parts
from hyper_parallel.distributed.tensor_parallel.slices import SlicedParts
from hyper_parallel.distributed.tensor_parallel.steps import TensorParallel
from hyper_parallel.recipes.matching import match_entries, matching_names
from hyper_parallel.recipes.replacing import replace_modules
from hyper_parallel.recipes.schema import (
    Attention,
    Columns,
    Embedding,
    Entry,
    Experts,
    Head,
    Heads,
    LaidOut,
    Mlp,
    Recipe,
    Sliced,
)
from hyper_parallel.recipes.spelling import nearest
from hyper_parallel.recipes.targets import imported


def apply_recipe(plan: SplitPlan, recipe: Recipe) -> None:
    """A ValueError or NotImplementedError leaves the model unchanged."""
    model = plan.model
    sizes = plan.options.sizes(plan.topology)
    for axis in (axis for axis in recipe.refuses if sizes[axis] > 1):
        raise NotImplementedError(f"the recipe refuses {axis}: {recipe.refuses[axis]}")
    context = ReplacementContext(getattr(model, "config", None), sizes)
    spec, towers = encoder_of(recipe, model)
    stacked = matching_names("shared_towers", recipe.shared_towers, dict(model.named_modules()))
    matches = match_entries(recipe, dict(model.named_modules()), context, [*towers, *stacked])
    with ExitStack() as undo:
        modules = replace_modules(model, matches, context, undo)
        if spec:
            plan.step(EncoderParallel).share_towers(
                plan, spec, [model.get_submodule(name) for name in towers]
            )
        plan.step(EncoderParallel).share_stacks(plan, [model.get_submodule(name) for name in stacked])
        for name, (title, entry) in matches.items():
            try:
                _plan_module(plan, modules[name], entry, context)
            except ValueError as error:
                raise ValueError(f"{title} can't split {name}: {error}") from None
        _plan_the_whole(plan, recipe)
        plan.check()
        undo.pop_all()
    plan.apply()


def encoder_of(recipe: Recipe, model: nn.Module) -> tuple[EncoderParallelAdapterSpec | None, list[str]]:
    """The spec and the names of its subtrees. None for a model without them, such as a text model."""
    if not recipe.encoder:
        return None, []
    if not isinstance(spec := imported(recipe.encoder), EncoderParallelAdapterSpec):
        raise ValueError(f"encoder={recipe.encoder!r} is no EncoderParallelAdapterSpec")
    towers = [
        name
        for name, _ in model.named_modules()
        if any(fnmatchcase(name, subtree) for subtree in spec.isolated_subtrees)
    ]
    return spec if towers else None, towers


def _plan_the_whole(plan: SplitPlan, recipe: Recipe) -> None:
    modules = dict(plan.model.named_modules())
    plan.loss, plan.layer_outputs = recipe.loss, recipe.layer_outputs
    if recipe.fsdp_units is not None:
        plan.fsdp_units = [modules[name] for name in matching_names("fsdp_units", recipe.fsdp_units, modules)]
    plan.whole_sequence = [
        modules[name] for name in matching_names("whole_sequence", recipe.whole_sequence, modules)
    ]
    conditional = matching_names("conditional", recipe.conditional, modules)
    plan.conditional = [modules[name] for name in conditional]
    # Nobody has seen who reads the weights in a conditional module, and most often it is their parent.
    inside = tuple(f"{name}." for name in conditional)
    levels = {name: 1 for name in modules if name.startswith(inside)}
    for glob, level in recipe.read_from_above.items():
        levels |= dict.fromkeys(matching_names("read_from_above", [glob], modules), level)
    for name, level in levels.items():
        path = name.split(".")
        lengths = range(max(len(path) - level, 0), len(path) + 1)
        plan.readers[modules[name]] = [modules[".".join(path[:length])] for length in lengths]


def _plan_module(plan: SplitPlan, module: nn.Module, entry: Entry, context: ReplacementContext) -> None:
    tensors = plan.step(TensorParallel).tensors
    named = entry.local_compute_fn and context.has(entry.when) and entry.local_compute_fn.path
    if archetype := archetype_for_factory(named or None):
        if (found := recognise(module)) is None or found.archetype != archetype:
            kind = f"of the archetype {found.archetype.name}" if found else "no mixture of experts"
            raise ValueError(f"{named} is for the archetype {archetype.name}, but it is {kind}")
        entry = (entry if isinstance(entry, Mlp) else Mlp(match="", style="moe")).model_copy(
            update={"style": "moe"}
        )
    match entry:
        case Attention():
            plan.attentions.append(module)
            if tensors:
                keys = entry.model_dump(include={"fused", "output", "shared", "per_head", "gated"})
                projections = (entry.query, entry.key, entry.value)
                tensors.split_heads(module, attention_parts(module, projections=projections, **keys))
        case Heads():
            keys = entry.model_dump(include={"by_query", "by_key", "fused", "output", "shared"})
            counts = (entry.query_heads, entry.key_heads or entry.query_heads)
            plan.headed[module] = HeadNames(counts, **keys)
            if tensors:
                tensors.split_heads(module, headed_parts(module, counts=counts, **keys))
        case Mlp():
            mixture = recognise(module) if entry.style == "moe" else None
            parts = MlpParts(entry.inputs, entry.output, entry.shared, entry.fused)
            plan.feed_forwards[module] = mixture.count if mixture else 0
            if mixture:
                experts = plan.step(ExpertParallel).experts
                resolve_name(mixture.archetype.compute_factory)(mixture, experts, tensors, parts)
            elif tensors:
                tensors.split_mlp(module, parts)
        case Sliced():
            if entry.heads:
                plan.attentions.append(module)
            else:
                plan.feed_forwards.setdefault(module, 0)
            if tensors:
                keys = entry.model_dump(exclude={"style", *Entry.model_fields})
                tensors.split_sliced(module, SlicedParts(**keys))
        case Columns() if tensors:
            tensors.split_columns(module)
        case Experts():
            if not (count := count_experts(module)):
                raise ValueError("it holds no batched experts that are called in a known way")
            plan.feed_forwards[next(each for each in plan.model.modules() if module in each.children())] = (
                count
            )
            plan.step(ExpertParallel).experts.deal(module, count)
        case LaidOut():
            dims = _cut_dimensions(module, entry.layouts)
            if tensors:
                tensors.split_as_laid_out(module, dims)
        case Embedding() if tensors:
            tensors.split_embedding(module)
        case Head() if tensors:
            tensors.split_head(module)
            tensors.share_with_the_head(plan.model, module)


def _cut_dimensions(
    module: nn.Module, layouts: Mapping[str, tuple[str | None, ...]]
) -> dict[str, int | None]:
    parameters = dict(module.named_parameters())
    for name, layout in layouts.items():
        if name not in parameters:
            raise ValueError(f"it has no parameter {name!r}{nearest(name, parameters)}")
        if len(layout) != parameters[name].ndim or layout.count("tp") > 1:
            raise ValueError(
                f"{name} has {parameters[name].ndim} dimensions; "
                "write tp for at most one, and None for the rest"
            )
    return {name: layout.index("tp") if "tp" in layout else None for name, layout in layouts.items()}
