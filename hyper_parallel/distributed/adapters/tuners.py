"""Makes the methods of peft's `LoraModel` work on a split model, on all ranks together.

peft offers no hook. But torch reports each module that becomes another's child, and so the tuner that takes a
split model gets these methods before it has used any. peft's classes stay as they are.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook

from hyper_parallel.core.mesh import AXES
from hyper_parallel.distributed.adapters.configs import refusal, require_addable
from hyper_parallel.distributed.adapters.placing import Adapters
from hyper_parallel.distributed.adapters.plain_copies import whole_copy
from hyper_parallel.distributed.adapters.wrappers import is_adapted, is_saved, peft_classes
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.pipeline_parallel.stage import Elsewhere, stage_of
from hyper_parallel.distributed.weights.parameters import shadowed

# They change which adapters are on, which the other stages' modules must know too.
_SWITCHES = ("set_adapter", "set_requires_grad", "unmerge_adapter")
# By task: the heads that peft adds to `modules_to_save` only after the adapter has been injected, and split.
_LATE_HEADS = {"TOKEN_CLS": ("classifier", "score", "pre_classifier"), "QUESTION_ANS": ("qa_outputs",)}


@functools.cache
def watch_for_tuners() -> None:
    register_module_module_registration_hook(_on_new_child)
    register_module_module_registration_hook(_pass_over_placeholders)


def _pass_over_placeholders(parent: nn.Module, name: str, child: nn.Module | None) -> Any:
    """A classifier's `PeftModel` wraps `modules_to_save` once more, and meets other stages' stand-ins."""
    if isinstance(child, Elsewhere) and is_saved(parent):
        vars(child)["__deepcopy__"] = lambda memo: Elsewhere()  # a real copy would take the model along
    elif child is not None and is_saved(child) and isinstance(stand_in := child.original_module, Elsewhere):
        del vars(stand_in)["__deepcopy__"]
        return stand_in
    return None


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or not (kinds := peft_classes(parent)) or not state_of(child):
        return
    is_lora = [each for each in (parent, child) if type(each).__name__ == "LoraModel"]
    if not is_lora or kinds.isdisjoint({"LoraModel", "PeftModel"}):
        method = getattr(vars(parent).get("peft_type"), "value", type(parent).__name__.removesuffix("Model"))
        raise refusal(f"the method {method}")
    take_over(parent)


def take_over(wrapper: nn.Module) -> None:
    """`wrapper` is a `PeftModel`, or the `LoraModel` in it."""
    methods: dict[str, Callable[..., Any]] = {"get_model_status": _on_all_stages}
    if "PeftModel" in peft_classes(wrapper):
        methods["_get_base_model_class"] = _class_before_sharding
    else:
        methods = dict.fromkeys(_SWITCHES, _on_all_stages) | {
            "inject_adapter": _inject,
            "_cast_adapter_dtype": _cast,
            "_enable_adapter_layers": _enable,
            "delete_adapter": _delete,
            "merge_adapter": _merge,
            "_unload_and_optionally_merge": _unload,
            "add_weighted_adapter": _refuse_to_combine,
        }
    for name, method in methods.items():
        vars(wrapper)[name] = functools.partial(method, wrapper, getattr(wrapper, name))


def _adapters(wrapper: nn.Module) -> Adapters:
    state = state_of(wrapper)
    assert state
    return state.require(Adapters)


def _on_all_stages(wrapper: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _adapters(wrapper).other_stages.shown():
        return method(*args, **kwargs)


def _class_before_sharding(
    wrapper: nn.Module, method: Callable[..., type], /, *args: Any, **kwargs: Any
) -> type:
    """An adapter's config names it, and `AutoPeftModel` imports it."""
    return next(kind for kind in method(*args, **kwargs).__mro__ if not issubclass(kind, FSDPModule))


def _inject(
    tuner: Any, inject: Callable[..., None], /, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    adapters, topology = _adapters(tuner), _adapters(tuner).topology
    require_addable(config := tuner.peft_config[adapter_name], topology)
    if heads := _LATE_HEADS.get(config.task_type):
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *heads]))
    adapters.reshard()
    with ExitStack() as undo:
        with adapters.other_stages.shown():
            undo.callback(_restore, adapters, _structure_of(model))
            with _looking_plain(model), _drawing_as_the_first_rank(topology):
                inject(model, adapter_name, *args, **kwargs)
        if reason := next(filter(None, topology.gather(adapters.why_not(), *AXES)), None):
            raise NotImplementedError(reason)
        undo.pop_all()
    adapters.place_new()


def _structure_of(model: nn.Module) -> Any:
    tables = [(table, dict(table)) for each in model.modules() for table in (each._modules, each._parameters)]
    return tables, [(weight, weight.requires_grad) for weight in model.parameters()]


def _restore(adapters: Adapters, structure: Any) -> None:
    with adapters.other_stages.shown():
        for table, earlier in structure[0]:
            table.clear()
            table.update(earlier)
    for weight, requires_grad in structure[1]:
        weight.requires_grad_(requires_grad)


@contextmanager
def _looking_plain(model: nn.Module) -> Iterator[None]:
    """peft would size an adapter for this rank's shard, and copy a module with all that it refers to."""
    with ExitStack() as stack:
        for module in model.modules():
            shown: dict[str, Any] = {"__deepcopy__": functools.partial(whole_copy, module)}
            if isinstance(module, nn.Linear | nn.Embedding) and isinstance(weight := module.weight, DTensor):
                shown["weight"] = torch.empty((), dtype=weight.dtype, device=weight.device).expand(
                    weight.shape
                )
            stack.enter_context(shadowed(module, shown))
        yield


@contextmanager
def _drawing_as_the_first_rank(topology: Topology) -> Iterator[None]:
    """The adapters then start as in one process with the first rank's seed. Other seeds are left alone."""
    own = torch.get_rng_state()
    topology.take_from_first(first := own.to(topology.device, copy=True), *AXES)
    with torch.random.fork_rng(devices=[], enabled=not own.equal(first.cpu())):
        torch.set_rng_state(first.cpu())
        yield


def _cast(
    tuner: Any, cast: Callable[..., None], /, adapter_name: str, autocast_adapter_dtype: bool = True
) -> None:
    """peft puts float32 parameters in the place of narrow ones."""
    adapters = _adapters(tuner)
    own = (weight for name, weight in tuner.model.named_parameters() if _is_a_factor(name, adapter_name))
    is_due = autocast_adapter_dtype and any(weight.itemsize < 4 for weight in own)
    if is_due:
        adapters.make_whole(adapter_name)
        cast(adapter_name, autocast_adapter_dtype)
        adapters.place_new(are_equal=True)


def _is_a_factor(name: str, adapter: str) -> bool:
    return any(table.startswith("lora_") and key == adapter for table, key in pairwise(name.split(".")))


def _enable(tuner: Any, enable: Callable[..., None], /, enabled: bool = True) -> None:
    with _adapters(tuner).other_stages.shown():
        # peft would unmerge in the middle of a call, after the last stage has copied a tied embedding.
        if not enabled:
            _adapters(tuner).reshard()
            for layer in filter(is_adapted, tuner.modules()):
                if layer.merged:
                    layer.unmerge()
        enable(enabled)


def _delete(tuner: Any, delete: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    _adapters(tuner).reshard()
    _on_all_stages(tuner, delete, *args, **kwargs)
    _adapters(tuner).follow_the_model()


def _merge(tuner: Any, merge: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    _require_no_tied_head(tuner.model, _adapters(tuner))
    _adapters(tuner).reshard()
    _on_all_stages(tuner, merge, *args, **kwargs)
    _copy_tied_weights(tuner.model)


def _unload(tuner: Any, unload: Callable[..., nn.Module], /, merge: bool = True, **options: Any) -> nn.Module:
    adapters, model, stage = _adapters(tuner), tuner.model, stage_of(tuner)
    if merge:
        _require_no_tied_head(model, adapters)
    adapters.reshard()
    was_tied = getattr(model.config, "tie_word_embeddings", False)
    with adapters.other_stages.shown():
        ends = [getattr(each, "original_module", None) for each in _ends(model)] if was_tied else []
        unload(merge=merge, **options)
        # peft compares the weights' addresses, which shards and stages don't have in common.
        if was_tied:
            is_tied = all(old is None or old is new for old, new in zip(ends, _ends(model), strict=True))
            weights = {getattr(each, "weight", None) for each in _ends(model)}
            model.config.tie_word_embeddings = is_tied or len(weights) == 1
    if stage and was_tied and not model.config.tie_word_embeddings:
        stage.ties.origins = {}
    adapters.follow_the_model()
    _copy_tied_weights(model)
    return model


def _copy_tied_weights(model: nn.Module) -> None:
    if stage := stage_of(model):
        stage.ties.before_forward()


def _ends(model: Any) -> list[nn.Module]:
    return [
        each for each in (model.get_input_embeddings(), model.get_output_embeddings()) if each is not None
    ]


def _require_no_tied_head(model: Any, adapters: Adapters) -> None:
    if (stage := stage_of(model)) and stage.ties.origins:
        with adapters.other_stages.shown():
            if is_adapted(model.get_output_embeddings()):
                raise NotImplementedError(
                    "under pp an adapter on a head that is tied to the embedding can't be merged; "
                    "export it with save_pretrained, and merge it on another mesh"
                )


def _refuse_to_combine(*_: Any, **__: Any) -> None:
    raise NotImplementedError("add_weighted_adapter needs whole adapters; call it before parallelize")
