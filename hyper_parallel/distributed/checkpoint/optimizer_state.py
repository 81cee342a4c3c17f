"""An optimizer's state by the parameters' names, since their numbers differ from one pipeline to another."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hyper_parallel.distributed.checkpoint.weights import Weights
from hyper_parallel.distributed.split_model.factored_optimizers import steps_on_whole_weights
from hyper_parallel.distributed.weights.boxes import Parts

# These say how a step is computed, which is for the new job to choose.
_NOT_SAVED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")

# "kind", the class's name; "groups", each with "options" and "names"; and "state", which has for each name
# the keys that are "sharded" like the parameter and the values of the "small" others.
Record = dict[str, Any]


def describe(optimizer: Optimizer, weights: Weights) -> tuple[Record, Parts]:
    """This rank's record, and its parts of the sharded state."""
    parts: Parts = []
    state: dict[str, Any] = {}
    for members in _members(optimizer, weights):
        names = [name for name in members if name not in weights.copies]
        for name in names:
            weight = weights.tensors[name]
            if own := optimizer.state.get(weight):
                is_whole = steps_on_whole_weights(optimizer) and len(weights.blocks[name]) == 1
                sharded = [
                    key for key, value in own.items() if _is_sharded(name, key, value, weight, is_whole)
                ]
                small = {key: _on_cpu(value) for key, value in own.items() if key not in sharded}
                state |= {each: {"sharded": sharded, "small": small} for each in weights.stored_names(name)}
                parts += _parts(weights, name, {key: own[key] for key in sharded})
    return {"kind": type(optimizer).__name__, "groups": groups_of(optimizer, weights), "state": state}, parts


def groups_of(optimizer: Optimizer | None, weights: Weights) -> list[dict[str, Any]]:
    """As a record has them."""
    if optimizer is None:
        return []
    return [
        {
            "options": {key: _on_cpu(value) for key, value in group.items() if key not in _NOT_SAVED},
            "names": _as_stored([name for name in members if name not in weights.copies], weights),
        }
        for members, group in zip(_members(optimizer, weights), optimizer.param_groups, strict=True)
    ]


def merge(records: Iterable[Record]) -> Record | None:
    """The first rank's groups keep their places. Those of other stages follow."""
    merged: Record | None = None
    for record in records:
        if merged is None:
            merged = record
            continue
        known = {name for group in merged["groups"] for name in group["names"]}
        merged["groups"] += [group for group in record["groups"] if not known.issuperset(group["names"])]
        merged["state"] = record["state"] | merged["state"]
    return merged


def prepare(optimizer: Optimizer, weights: Weights, record: Record | None) -> tuple[dict[str, Any], Parts]:
    """A state dict for `optimizer`, and the parts of it that are still to be read. Changes nothing."""
    members = _members(optimizer, weights)
    if record is None:
        raise ValueError("it was saved without an optimizer; leave optimizer= out")
    if (kind := type(optimizer).__name__) != record["kind"]:
        raise ValueError(f"it holds the state of {record['kind']}, but optimizer={kind}")
    numbers = {name: number for number, name in enumerate(name for names in members for name in names)}
    untrained = _as_stored(weights.tensors.keys() - numbers.keys(), weights)
    if lost := sorted(record["state"].keys() & untrained):
        raise ValueError(f"it holds the optimizer's state of {lost[0]}, which optimizer={kind} lacks")
    groups = [
        {
            **group,
            **_saved_options(index, names, weights, record),
            "params": [numbers[name] for name in names],
        }
        for index, (group, names) in enumerate(zip(optimizer.param_groups, members, strict=True))
    ]
    parts: Parts = []
    state = {}
    for name, number in numbers.items():
        saved, *others = (record["state"].get(each) for each in weights.stored_names(name))
        if any(repr(other) != repr(saved) for other in others):
            raise ValueError(f"the weights that {name} fuses have taken different steps")
        if saved:
            sharded = {key: torch.zeros_like(weights.tensors[name]) for key in saved["sharded"]}
            state[number] = copy.deepcopy(saved["small"]) | sharded
            parts += _parts(weights, name, sharded)
    return {"state": state, "param_groups": groups}, parts


def require_no_group_divided(record: Record, groups_by_rank: list[list[dict[str, Any]]]) -> None:
    """Its pieces would all get the saved options. Only stages may share a group, and then with equal ones."""
    saved = {name: index for index, group in enumerate(record["groups"]) for name in group["names"]}
    anywhere: dict[int, tuple[str, Any]] = {}
    for groups in groups_by_rank:
        here: dict[int, tuple[str, Any]] = {}
        for group in groups:
            for name in filter(saved.__contains__, group["names"]):
                first, its_group = here.setdefault(saved[name], (name, group))
                if its_group is group:
                    first, its_group = anywhere.setdefault(saved[name], (name, group))
                    if its_group["options"] == group["options"]:
                        continue
                raise ValueError(
                    f"its optimizer had {first} and {name} in one group, and this one has them in two, whose "
                    "options it would overwrite; make the groups as they were, or leave optimizer= out"
                )


def _saved_options(index: int, names: list[str], weights: Weights, record: Record) -> dict[str, Any]:
    saved = {name: group["options"] for group in record["groups"] for name in group["names"]}
    for name in names:
        if weights.tensors[name].requires_grad and not saved.keys() >= set(weights.stored_names(name)):
            raise ValueError(f"its optimizer did not train {name}, and this one does")
    known, copies = (
        [name for name in _as_stored(names, weights) if name in saved],
        _as_stored(weights.copies, weights),
    )
    known = [name for name in known if name not in copies] or known
    if not known:  # a stage may have no member of a group
        return record["groups"][index]["options"] if not names and index < len(record["groups"]) else {}
    for name in known:
        if saved[name] != saved[known[0]]:
            raise ValueError(f"its optimizer had other options for {name} than for {known[0]}, now one group")
    return saved[known[0]]


def _members(optimizer: Optimizer, weights: Weights) -> list[list[str]]:
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"optimizer={type(optimizer).__name__} is no torch.optim.Optimizer")
    names = {tensor: name for name, tensor in weights.tensors.items()}
    if not all(each in names for group in optimizer.param_groups for each in group["params"]):
        raise ValueError(
            f"optimizer={type(optimizer).__name__} has parameters that are not the model's; "
            "make it after parallelize"
        )
    return [[names[each] for each in group["params"]] for group in optimizer.param_groups]


def _is_sharded(name: str, key: str, value: Any, weight: Tensor, is_whole: bool) -> bool:
    """`is_whole`: each rank has all of a plain tensor, and it is about one stored weight."""
    if isinstance(value, Tensor) and value.shape == weight.shape and key != "step":
        return True
    if (
        isinstance(weight, DTensor)
        and not is_whole
        and isinstance(value, Tensor)
        and (value.ndim or isinstance(value, DTensor))
    ):
        raise NotImplementedError(f"the optimizer's {key} of {name} is neither a number nor of its shape")
    return False


def _on_cpu(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, Tensor) else value


def _as_stored(names: Iterable[str], weights: Weights) -> list[str]:
    return [stored for name in names for stored in weights.stored_names(name)]


def _parts(weights: Weights, name: str, state: dict[str, Tensor]) -> Parts:
    return [
        (f"optimizer.{stored}.{key}", part)
        for key, tensor in state.items()
        for stored, part in weights.parts(name, tensor)
    ]
