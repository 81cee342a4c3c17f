"""Parameters that the user adds after `parallelize`. They stay the same objects, whole on every rank.

So an optimizer that was made before their first call holds the right ones. At that call they take the first
rank's values, and from then on their gradients are reduced.
"""

import functools
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook

from hyper_parallel.distributed.common.plan import SplitPlan
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.common.topology import DATA_AXES, Topology
from hyper_parallel.distributed.pipeline_parallel.stage import Elsewhere, Stage

_AVERAGED = (*DATA_AXES, "cp")
# Rounding stays far below this share of a gradient, and ranks that do different work far above it.
_MOST_DEVIATION = 0.05
# Each model with the modules that hold it.
_wrappers: "weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[nn.Module]]" = weakref.WeakKeyDictionary()


class _Replica(nn.Parameter):
    """For a class that it doesn't know, an optimizer won't put DTensors and plain tensors in one kernel."""


class AddedWeights:
    def __init__(self, plan: SplitPlan) -> None:
        model, self._topology = plan.model, plan.topology
        self._model, self._modules = model, dict(model.named_modules())
        self._places = {(owner, name) for _, owner, name, _ in _parameters(model)} - plan.whole_scalars
        self._replicas = [axis for axis in (*_AVERAGED, "tp") if self._topology.size(axis) > 1]
        self._stage = plan.state.get(Stage)
        cut = [plan.anatomy.layers, *plan.anatomy.after] if plan.sp else []
        # In these, each tp rank has other tokens or images.
        self._summed = self._prefixes([*cut, *plan.towers])
        self._blocks, self._experts = self._prefixes(plan.tp_regions), self._prefixes(plan.dealt_experts)
        self._absent = self._prefixes([each for each in model.modules() if isinstance(each, Elsewhere)])
        self._staged: tuple[str, ...] = ()
        if self._stage:
            anatomy = plan.anatomy
            ends = [*anatomy.before, *anatomy.after, *anatomy.heads, *plan.towers]
            self._staged = self._prefixes([*anatomy.layers, *ends])
        self._equal: dict[Tensor, set[str]] = {}
        self._hooks: dict[Tensor, Any] = {}
        _watch_for_wrappers()

    def note_as_split(self, places: Iterable[tuple[nn.Module, str]]) -> None:
        self._places.update(places)

    def make_equal(self) -> None:
        """For a call without gradients, which one data-parallel replica may make on its own."""
        for name, owner, leaf, weight in _parameters(self._model):
            if (owner, leaf) not in self._places and not self._why_not(name, owner, leaf, weight):
                self._take_the_firsts(weight, ["cp", "tp"])

    def adopt(self, outermost: nn.Module) -> None:
        """`outermost` is the model, or a wrapper around it. Raises ValueError before any collective."""
        if self._topology.mesh.size() == 1:
            return
        if any(self._added(outermost)):
            for unit in (module for module in self._model.modules() if isinstance(module, FSDPModule)):
                unit.reshard()  # a gathered parameter is no DTensor either
        accepted = []
        for name, owner, leaf, weight in list(self._added(outermost)):
            if name.startswith(self._absent):  # a loop over the layers has met another stage's placeholder
                setattr(owner, leaf, None)
            elif not (reason := self._why_not(name, owner, leaf, weight)):
                accepted.append((name, weight))
            elif weight.requires_grad:
                raise ValueError(
                    f"{name.lstrip('.')} was added or replaced after parallelize, {reason}; "
                    "make it part of the model before parallelize, or freeze it"
                )
        for name, weight in accepted:
            self._take_the_firsts(weight, self._replicas)
            if weight.requires_grad and self._replicas:
                self._reduce_gradients(name, weight)

    def _added(self, outermost: nn.Module) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
        """A name that begins with a dot is one in a wrapper."""
        for name, owner, leaf, weight in _parameters(self._model):
            if (owner, leaf) not in self._places or (self._replicas and not isinstance(weight, DTensor)):
                yield name, owner, leaf, weight
        # In one order on all ranks.
        around = sorted({outermost, *_wrappers.get(self._model, ())} - {self._model}, key=_class_name)
        inside = set(self._model.modules()) if around else set()
        for name, owner, leaf, weight in (each for wrapper in around for each in _parameters(wrapper)):
            if owner not in inside and weight.requires_grad and not isinstance(weight, DTensor):
                yield f".{name}", owner, leaf, weight

    def _why_not(self, name: str, owner: nn.Module, leaf: str, weight: Tensor) -> str | None:
        path = name.rpartition(".")[0]
        while path and path not in self._modules:
            path = path.rpartition(".")[0]
        # A head may be exchanged, unless another stage holds its tied weight.
        is_fixed = "." in path or (self._stage and self._stage.ties.origins)
        if (
            (owner, leaf) in self._places
            or isinstance(weight, DTensor)
            or (is_fixed and self._modules[path] not in self._model.modules() and self._replicas)
            or (is_fixed and "." not in path and self._modules[path] not in self._model.modules())
        ):
            return "in the place of what was split"
        if name.startswith(self._experts) or any(path.startswith(block) for block in self._blocks):
            return "inside a block that tp or ep splits, where only peft's LoRA can be added later"
        if self._stage and not name.startswith(self._staged):
            return "to a module that every stage of pp holds, and not to one stage's layer, norm or head"
        return None

    def _take_the_firsts(self, weight: Tensor, axes: Collection[str]) -> None:
        done = self._equal.setdefault(weight, set())
        if due := [axis for axis in axes if axis not in done]:
            weight.data = weight.data.to(self._topology.device).contiguous()
            self._topology.take_from_first(weight.data, *due)
            done.update(due)

    def _reduce_gradients(self, name: str, weight: Tensor) -> None:
        """Anew for each call, because `module.to` and `deepcopy` drop a parameter's hooks."""
        if weight in self._hooks:
            self._hooks.pop(weight).remove()
        if type(weight) is nn.Parameter:
            weight.__class__ = _Replica
        self._hooks[weight] = weight.register_hook(
            _Reduce(self._topology, name, name.startswith(self._summed))
        )

    def _prefixes(self, modules: Collection[nn.Module]) -> tuple[str, ...]:
        wanted = set(modules)
        return tuple(f"{name}." for name, module in self._modules.items() if module in wanted)


class _Reduce:
    """The mean over the data shards. Over tp a sum if `is_summed`, and else the gradient that all have."""

    def __init__(self, topology: Topology, name: str, is_summed: bool) -> None:
        self._topology, self._name, self._is_summed = topology, name.lstrip("."), is_summed

    def __call__(self, gradient: Tensor) -> Tensor:
        topology = self._topology
        total = gradient.clone(memory_format=torch.contiguous_format)
        for group in topology.groups(*_AVERAGED):
            dist.all_reduce(total, group=group)
        total /= topology.size(*_AVERAGED)
        for group in topology.groups("tp"):
            own = total.clone()
            dist.all_reduce(total, group=group)
            if not self._is_summed:
                total /= group.size()
                dist.all_reduce(deviation := (own - total).float().norm(), dist.ReduceOp.MAX, group)
                if deviation > _MOST_DEVIATION * total.float().norm():
                    raise RuntimeError(
                        f"the tp ranks have different gradients for {self._name}, which was added after "
                        "parallelize; use it on whole activations, or under sp add it to its layer"
                    )
        return total


def _parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
    for prefix, owner in model.named_modules():
        for leaf, weight in owner.named_parameters(recurse=False):
            yield f"{prefix}.{leaf}".lstrip("."), owner, leaf, weight


def _class_name(module: nn.Module) -> str:
    return type(module).__qualname__


@functools.cache
def _watch_for_wrappers() -> None:
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A list or a dict of models is no wrapper: its other members are models of their own."""
    is_container = isinstance(parent, nn.ModuleList | nn.ModuleDict)
    if child is not None and not is_container and (state := state_of(child)):
        _wrappers.setdefault(state.require(AddedWeights)._model, weakref.WeakSet()).add(parent)
