"""Gives weights to a unit that `fully_shard` has made already.

torch has no public way. But a unit keeps a list of groups, each gathered and reduced in one collective, and
this file adds to that list. So the weights get the unit's mesh, precision and offload.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from hyper_parallel.distributed.data_parallel.skipped_modules import forget_removed_weights, skip_along

Place = tuple[nn.Module, str]


class LaterWeights:
    def __init__(self) -> None:
        self._added: list[tuple[Any, Any]] = []

    def add(self, weights: Iterable[tuple[Place, Place, Sequence[nn.Module]]]) -> None:
        """Each with the weight that it is sharded like, and the modules that run around its use."""
        groups: dict[tuple[Any, Any, Any], list[Place]] = defaultdict(list)
        for place, beside, callers in weights:
            if like := _group_of(beside, [*callers, beside[0]]):
                unit = [each for each in callers if isinstance(each, FSDPModule)][-1]
                groups[unit, like, getattr(*place).dtype].append(place)
                skip_along(unit, place, beside[0])
        for (unit, like, _), places in groups.items():
            self._add_group(unit, like, places)

    def drop_the_removed(self, model: nn.Module) -> None:
        """Comes while the weights are sharded."""
        forget_removed_weights(model)
        present = set(model.parameters())
        for state, group in list(self._added):
            if present.isdisjoint(each.sharded_param for each in group.fsdp_params):
                self._added.remove((state, group))
                state._fsdp_param_groups.remove(group)
                _number(state)

    def _add_group(self, unit: Any, like: Any, places: list[Place]) -> None:
        state = unit._get_fsdp_state()
        weights = list(dict.fromkeys(getattr(*place) for place in places))
        owners = tuple(dict.fromkeys(owner for owner, _ in places))
        meshes = like.mesh_info, like.post_forward_mesh_info
        group = FSDPParamGroup(
            weights, owners, *meshes, like.device, None, state._mp_policy, like.offload_policy
        )
        group.modules = state._modules  # an adapter of experts lies beside them, and not in their unit
        group._all_gather_comm, group._reduce_scatter_comm = like._all_gather_comm, like._reduce_scatter_comm
        state._fsdp_param_groups.append(group)
        self._added.append((state, group))
        _number(state)
        if state._is_root is not None:  # the model has run, and sets its groups up only once
            group.comm_ctx = state._comm_ctx
            group.lazy_init()


def _number(state: Any) -> None:
    for index, group in enumerate(state._fsdp_param_groups):
        group._param_group_index, group._num_param_groups = index, len(state._fsdp_param_groups)


def _group_of(place: Place, around: Sequence[nn.Module]) -> Any:
    weight = place[0]._parameters[place[1]]
    holders = (
        group for group in _groups(around) if any(each.sharded_param is weight for each in group.fsdp_params)
    )
    return next(holders, None)


def _groups(modules: Sequence[nn.Module]) -> Iterator[Any]:
    for unit in modules:
        if isinstance(unit, FSDPModule):
            yield from unit._get_fsdp_state()._fsdp_param_groups
