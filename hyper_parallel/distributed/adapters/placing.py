"""Splits the adapters that peft has made whole, as their base layers are split."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hyper_parallel.core.mesh import AXES
from hyper_parallel.distributed.adapters import lora_layers, merging, saved_modules, target_parameters
from hyper_parallel.distributed.adapters.lora_layers import NewWeight
from hyper_parallel.distributed.adapters.other_stages import OtherStages, Place
from hyper_parallel.distributed.adapters.wrappers import (
    Slot,
    base_of,
    is_adapted,
    is_saved,
    lineage,
    nested,
    peft_classes,
    wrapper_slots,
)
from hyper_parallel.distributed.common.plan import SplitPlan
from hyper_parallel.distributed.data_parallel.later_weights import LaterWeights
from hyper_parallel.distributed.data_parallel.policies import Sharder
from hyper_parallel.distributed.data_parallel.sharding import allowing_empty_shards
from hyper_parallel.distributed.pipeline_parallel.stage import Stage
from hyper_parallel.distributed.split_model.added_weights import AddedWeights
from hyper_parallel.distributed.split_model.broadcast import take_first_ranks_state
from hyper_parallel.distributed.split_model.embedding_calls import EmbeddingCalls
from hyper_parallel.distributed.split_model.optimizer_guards import guard_optimizers
from hyper_parallel.distributed.training.split_logits import SplitLogits
from hyper_parallel.distributed.weights.dtensor_methods import mend_weight_methods
from hyper_parallel.distributed.weights.fused_weights import mark_reordered_weights
from hyper_parallel.distributed.weights.local_view import forget_missing_weights, show_locally
from hyper_parallel.distributed.weights.parameters import distribute_state, whole_of
from hyper_parallel.distributed.weights.whole_tensors import accept_whole_tensors

_REPLICA_AXES = tuple(axis for axis in AXES if axis != "pp")


class Adapters:
    """Every rank calls each method. A model without adapters only keeps this."""

    def __init__(self, plan: SplitPlan, other_stages: OtherStages) -> None:
        self.model: Any = plan.model
        self.topology, self.other_stages = plan.topology, other_stages
        self._state, self._tp_mesh, self._streams = plan.state, plan.tp_mesh, plan.streams
        self._tp_regions = set(plan.tp_regions).intersection(plan.model.modules())
        self._unenclosed = unenclosed_units(plan)
        self._sharded = LaterWeights()
        self._placed: set[Place] = set()
        # Each wrapper with the adapters for which it has its collectives.
        self._attached: set[tuple[nn.Module, str]] = set()

    def why_not(self) -> str | None:
        """The reason for which this rank can't split one of its adapters."""
        for slot in wrapper_slots(self.model):
            around = lineage(self.model, slot.path)
            for wrapper in nested(slot.module):
                if reason := why_not(wrapper, around, self._unenclosed):
                    return f"a split model can't take an adapter on {slot.path}: {reason}"
                for new in (new for name in _adapters_of(wrapper) for new in _weights_of(wrapper, name)):
                    if getattr(new.owner, new.name).is_meta and not getattr(*new.beside).is_meta:
                        return "a split model can't take an adapter with low_cpu_mem_usage=True"
        return None

    def place_new(self, *, are_equal: bool = False) -> None:
        """`are_equal`: the ranks hold the same values already."""
        slots = list(wrapper_slots(self.model))
        # Weights that come and go together, and that one unit gathers together.
        groups: dict[tuple[str, bool], list[tuple[NewWeight, list[nn.Module]]]] = defaultdict(list)
        for slot, wrapper, adapter in _each_adapter(slots):
            callers = _callers(wrapper, lineage(self.model, slot.path))
            for new in _weights_of(wrapper, adapter):
                if (new.owner, new.name) not in self._placed:
                    self._placed.add((new.owner, new.name))
                    groups[adapter, is_saved(wrapper)].append((new, callers))
        for group in groups.values():
            self._place(group, are_equal)
        for slot, wrapper, adapter in _each_adapter(slots):
            if (wrapper, adapter) not in self._attached:
                self._attached.add((wrapper, adapter))
                self._attach(wrapper, adapter, lineage(self.model, slot.path))
        for module in filter(is_adapted, self.other_stages.modules()):
            merging.attach(module)
        mend_weight_methods(self.model)
        self.follow_the_model()

    def make_whole(self, adapter: str) -> None:
        """Undoes `place_new` for the factors of `adapter`."""
        self.reshard()
        for _, wrapper, name in _each_adapter(list(wrapper_slots(self.model))):
            for new in _weights_of(wrapper, name) if name == adapter and not is_saved(wrapper) else ():
                weight = getattr(new.owner, new.name)
                setattr(new.owner, new.name, nn.Parameter(whole_of(weight).clone(), weight.requires_grad))
                self._placed.discard((new.owner, new.name))
        self._sharded.drop_the_removed(self.model)

    def follow_the_model(self) -> None:
        """After wrappers have come or gone."""
        model = self.model
        present = {
            (each, name) for each in model.modules() for name, _ in each.named_parameters(recurse=False)
        }
        self._placed &= present
        self._attached &= {each[1:] for each in _each_adapter(list(wrapper_slots(model)))}
        self._sharded.drop_the_removed(model)
        forget_missing_weights(model)
        self._state.require(AddedWeights).note_as_split(self._placed)
        self._state.require(EmbeddingCalls).attach()
        if logits := self._state.get(SplitLogits):
            head = model.get_output_embeddings()
            logits.use_adapted_head(head if is_adapted(head) else None)
        if stage := self._state.get(Stage):
            with self.other_stages.shown():
                origins = stage.ties.origins.items()
                renamed = {self._base_name(copy): self._base_name(origin) for copy, origin in origins}
            stage.ties.origins = renamed

    def reshard(self) -> None:
        for unit in (module for module in self.model.modules() if isinstance(module, FSDPModule)):
            unit.reshard()

    def _base_name(self, name: str) -> str:
        """What a weight of the model's own is called now."""
        *path, leaf = (each for each in name.split(".") if each not in ("base_layer", "original_module"))
        module = self.model.get_submodule(".".join(path))
        while is_saved(module) or is_adapted(module):
            path.append("original_module" if is_saved(module) else "base_layer")
            module = getattr(module, path[-1])
        return ".".join([*path, leaf])

    def _place(self, group: list[tuple[NewWeight, list[nn.Module]]], are_equal: bool) -> None:
        holder, uses = nn.Module(), {}
        for number, (new, _) in enumerate(group):
            holder.register_parameter(str(number), getattr(new.owner, new.name))
            uses[holder, str(number)] = new.use
        if not are_equal:
            take_first_ranks_state(holder, self.topology, _REPLICA_AXES)
        guard_optimizers(holder)
        distribute_state(holder, self._tp_mesh, uses, self.topology.device, {})
        self._state.require(Sharder).place(holder)
        for number, (new, _) in enumerate(group):
            setattr(new.owner, new.name, weight := holder.get_parameter(str(number)))
            if isinstance(weight, DTensor):
                show_locally(new.owner, new.name, new.use, new.readers)
        places = {(new.owner, new.name) for new, _ in group}
        with allowing_empty_shards(self.model, places):
            self._sharded.add([((new.owner, new.name), new.beside, callers) for new, callers in group])
        owners = nn.ModuleList(dict.fromkeys(new.owner for new, _ in group))
        mark_reordered_weights(owners)
        accept_whole_tensors(owners)

    def _attach(self, wrapper: Any, adapter: str, around: list[nn.Module]) -> None:
        if is_saved(wrapper):
            saved_modules.attach(wrapper, adapter)
            return
        merging.attach(wrapper)
        if _is_for_a_parameter(wrapper):
            target_parameters.attach(wrapper)
            return
        lora_layers.attach_boundaries(wrapper, adapter)
        if isinstance(dropout := wrapper.lora_dropout[adapter], nn.Dropout) and self.topology.mesh.size() > 1:
            is_in_a_block = self.topology.size("tp") > 1 and not self._tp_regions.isdisjoint(around)
            is_split = lora_layers.reads_a_slice(wrapper)
            self._streams.attach_later(
                dropout, around, apart=["tp"] * is_split, alike=["tp"] * (is_in_a_block and not is_split)
            )


def unenclosed_units(plan: SplitPlan) -> set[nn.Module]:
    """The ends of a model without a head. `fully_shard` gathers each alone, and nothing around it."""
    if plan.data_mesh and plan.fsdp_units is None and plan.model is plan.anatomy.decoder:
        return {*plan.anatomy.before, *plan.anatomy.after}
    return set()


def why_not(wrapper: Any, around: list[nn.Module], unenclosed: set[nn.Module]) -> str | None:
    if base_of(wrapper) in unenclosed:
        return "under dp, fsdp and cp that needs a model with a head"
    if is_saved(wrapper):
        return saved_modules.why_not(wrapper.original_module, around)
    reason = lora_layers.why_not(wrapper)
    return reason or (target_parameters.why_not(wrapper) if _is_for_a_parameter(wrapper) else None)


def _is_for_a_parameter(wrapper: nn.Module) -> bool:
    return "ParamWrapper" in peft_classes(wrapper)


def _adapters_of(wrapper: Any) -> list[str]:
    return (
        list(wrapper.modules_to_save) if is_saved(wrapper) else [*wrapper.lora_A, *wrapper.lora_embedding_A]
    )


def _each_adapter(slots: list[Slot]) -> Iterator[tuple[Slot, Any, str]]:
    for slot in slots:
        for wrapper in nested(slot.module):
            yield from ((slot, wrapper, adapter) for adapter in _adapters_of(wrapper))


def _weights_of(wrapper: Any, adapter: str) -> Iterator[NewWeight]:
    if is_saved(wrapper):
        return saved_modules.weights_of(wrapper, adapter)
    return (target_parameters if _is_for_a_parameter(wrapper) else lora_layers).factors_of(wrapper, adapter)


def _callers(wrapper: Any, around: list[nn.Module]) -> list[nn.Module]:
    """The modules that are running when the adapter computes, the outermost first."""
    return [*around, base_of(wrapper)] if _is_for_a_parameter(wrapper) else around
