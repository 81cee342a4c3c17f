"""A model is split without its adapters. They are then put back, and split as later ones are."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hyper_parallel.distributed.adapters import configs, tuners
from hyper_parallel.distributed.adapters.other_stages import OtherStages
from hyper_parallel.distributed.adapters.placing import Adapters, unenclosed_units, why_not
from hyper_parallel.distributed.adapters.wrappers import (
    Slot,
    base_of,
    lineage,
    nested,
    peft_classes,
    wrapper_slots,
)
from hyper_parallel.distributed.common.plan import SplitPlan, Step
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.split_model.broadcast import take_first_ranks_state
from hyper_parallel.distributed.weights.local_view import assuming_uses


@dataclass
class SetAside:
    """`model` is the transformers model, and `slots` has the wrappers that were taken out of it."""

    model: Any
    slots: list[Slot] = field(default_factory=list)


@contextmanager
def adapters_set_aside(outermost: Any, topology: Topology) -> Iterator[SetAside]:
    """`outermost` is any model, or peft's wrapper around one. An error puts the adapters back."""
    by_name = getattr(outermost, "peft_config", None) or {}
    refused = [what for config in by_name.values() if (what := configs.unsupported(config, topology))]
    if refused and not all(configs.runs_on_whole_layers(config, topology) for config in by_name.values()):
        raise configs.refusal(refused[0])
    if "PeftMixedModel" in peft_classes(outermost):
        raise configs.refusal("mixed=True")
    aside = SetAside(outermost.get_base_model() if "PeftModel" in peft_classes(outermost) else outermost)
    slots = aside.slots = list(wrapper_slots(aside.model)) if by_name and not refused else []
    for slot in slots:
        setattr(slot.parent, slot.name, base_of(slot.module))
    try:
        yield aside
    except Exception:
        for slot in slots:
            setattr(slot.parent, slot.name, slot.module)
        raise


class SplitAdapters(Step):
    """Also prepares the model for adapters that peft adds later."""

    def __init__(self, plan: SplitPlan) -> None:
        self.slots: list[Slot] = []

    def check(self, plan: SplitPlan) -> None:
        self._other_stages = OtherStages(plan.model)
        modules = dict(plan.model.named_modules(remove_duplicate=False))
        for slot in self.slots:
            if modules.get(slot.path) is not base_of(slot.module):
                raise NotImplementedError(f"{slot.path} has an adapter, but the recipe replaces it")
            around = lineage(plan.model, slot.path)
            with assuming_uses(base_of(slot.module), plan.uses):
                reasons = [why_not(each, around, unenclosed_units(plan)) for each in nested(slot.module)]
            if reason := next(filter(None, reasons), None):
                raise NotImplementedError(f"a split model can't take an adapter on {slot.path}: {reason}")

    def apply(self, plan: SplitPlan) -> None:
        self._other_stages.keep_the_dropped()
        plan.state.add(adapters := Adapters(plan, self._other_stages))
        tuners.watch_for_tuners()
        if not self.slots:
            return
        take_first_ranks_state(_only_the_adapters(self.slots), plan.topology)
        with self._other_stages.shown():
            for slot in self.slots:
                plan.model.set_submodule(slot.path, slot.module)
        adapters.place_new(are_equal=True)
        for wrapper in _wrappers_around(plan.model):
            tuners.take_over(wrapper)


def _only_the_adapters(slots: list[Slot]) -> nn.Module:
    wrappers = [wrapper for slot in slots for wrapper in nested(slot.module)]
    return nn.ModuleList(getattr(each, name) for each in wrappers for name in each.adapter_layer_names)


def _wrappers_around(model: nn.Module) -> list[nn.Module]:
    """A module has no link to its parents."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    wrappers = [each for each in modules if not peft_classes(each).isdisjoint({"PeftModel", "LoraModel"})]
    return [each for each in wrappers if model in each.modules()]
