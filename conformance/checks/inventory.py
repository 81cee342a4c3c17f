"""Every reference weight is held, replicas agree, ties and buffers survive, and nothing is on meta."""

from collections import defaultdict
from itertools import combinations
from typing import Any

import torch
import torch.distributed as dist

from conformance.compare.bounds import Expected, distance
from conformance.compare.shard_map import in_short
from conformance.families.reference import build_reference
from conformance.families.subject import Subject
from conformance.families.weights import weights_of
from conformance.findings import Failure, name_ranks
from conformance.judge import added_weights
from conformance.judge.shard_maps import Holdings, build_and_map
from conformance.judge.trial import Trial
from conformance.ports.hyper_parallel.tools import build_model_inventory, diff_inventories
from conformance.reference.precision import in_float32
from conformance.worker import on_rank


def run(trial: Trial) -> dict[str, Any]:
    holdings = build_and_map(trial)
    _check_no_strange_values(holdings)
    _check_declared_replicas(holdings)
    _check_ties(holdings)
    _check_other_buffers(holdings, trial.case.subject, trial.pool.run(_module_types))
    added_weights.judge_start(trial, holdings)
    may_gather = "weights" in trial.hooks
    if trial.case.mesh.size("pp", "fsdp", "tp") > 1 and not may_gather and _nothing_is_split(holdings):
        trial.notes.append("every rank holds all of the weights: the port splits nothing")
    candidate = trial.pool.run(_first_ranks_inventory)[0]
    trial.pool.run(on_rank.offer, False)
    differences = diff_inventories(build_model_inventory(holdings.reference), candidate)
    changes = {
        difference.path: f"{difference.category.value}: {_change(difference.reference, difference.candidate)}"
        for difference in differences
    }
    weights = weights_of(holdings.reference)
    shards = {name: in_short(pieces, weights[name].shape) for name, pieces in holdings.pieces.items()}
    return {"differences": changes, "shards": shards}


def _nothing_is_split(holdings: Holdings) -> bool:
    held = sum(len(piece.reference_index) for pieces in holdings.pieces.values() for piece in pieces)
    return held >= len(holdings.by_rank) * sum(
        weight.numel() for weight in weights_of(holdings.reference).values()
    )


def _first_ranks_inventory() -> Any:
    return build_model_inventory(on_rank.built().model) if dist.get_rank() == 0 else None


def _module_types() -> dict[str, str]:
    return {name: type(module).__name__ for name, module in on_rank.built().model.named_modules()}


def _check_no_strange_values(holdings: Holdings) -> None:
    """A tensor that holds reference elements on one rank holds only such, or zero padding, on all."""
    weights = weights_of(holdings.reference)
    origins, masks = {}, defaultdict(list)
    for reference_name, pieces in holdings.pieces.items():
        for piece in pieces:
            origins[piece.local_name] = reference_name
            masks[piece.rank, piece.local_name].append(piece.local_mask)
    for name, origin in origins.items():
        wrong = {}
        for rank, tensors in enumerate(holdings.by_rank):
            values = tensors[name].values if name in tensors else None
            if values is None:
                continue
            may_be_padded = values.shape != weights[origin].shape
            strange = values.flatten() != 0 if may_be_padded else torch.ones(values.numel(), dtype=torch.bool)
            for mask in masks[rank, name]:
                strange &= ~mask
            if strange.any():
                wrong[rank] = int(strange.sum())
        if wrong:
            message = (
                f"replicas disagree: on {name_ranks(wrong)}, {max(wrong.values())} elements of {name} "
                f"are neither the reference's nor zero padding"
            )
            raise Failure("value", origin, wrong, message)


def _check_declared_replicas(holdings: Holdings) -> None:
    for rank, tensors in enumerate(holdings.by_rank):
        for name, local in tensors.items():
            first_rank = local.replica_key[0] if local.replica_key else rank
            first = holdings.by_rank[first_rank].get(name, local)
            if first is not local and not _same(first.values, local.values):
                message = f"replicas disagree: {name} differs between ranks {first_rank} and {rank}"
                raise Failure("value", name, [first_rank, rank], message)


def _check_ties(holdings: Holdings) -> None:
    """Two copies of a tied weight on one rank get different gradients, and drift apart."""
    aliases = defaultdict(list)
    for name, parameter in holdings.reference.named_parameters(remove_duplicate=False):
        aliases[parameter].append(name)
    for names in (names for names in aliases.values() if len(names) > 1):
        pairs = [(a, b) for a, b in combinations(holdings.pieces[names[0]], 2) if a.rank == b.rank]
        if pairs:
            ranks = {a.rank for a, _ in pairs}
            message = (
                f"the reference ties {' and '.join(names)}, but {pairs[0][0].local_name} and "
                f"{pairs[0][1].local_name} are separate tensors on {name_ranks(ranks)}"
            )
            raise Failure("structure", names[-1], ranks, message)


def _check_other_buffers(holdings: Holdings, subject: Subject, module_types: list[dict[str, str]]) -> None:
    """Those that are no weights, such as rotary tables. One may go only together with its module."""
    weights = weights_of(holdings.reference)
    for name, buffer in holdings.reference.named_buffers():
        if name in weights:
            continue
        owner, _, leaf = name.rpartition(".")
        owner_type = type(holdings.reference.get_submodule(owner)).__name__
        lost, changed = [], []
        for rank, types in enumerate(module_types):
            for module in (module for module in types if f".{module}".endswith(f".{owner}")):
                local = holdings.by_rank[rank].get(f"{module}.{leaf}".lstrip("."))
                if local is None and types[module] == owner_type:
                    lost.append(rank)
                elif local is not None and local.values is not None:
                    changed += [] if _is_the_buffer(local.values, buffer, name, subject) else [rank]
        if lost:
            raise Failure("structure", name, lost, f"the buffer {name} is gone on {name_ranks(lost)}")
        if changed:
            raise Failure(
                "value", name, changed, f"the buffer {name} is not the reference's on {name_ranks(changed)}"
            )


def _is_the_buffer(found: torch.Tensor, buffer: torch.Tensor, name: str, subject: Subject) -> bool:
    if found.shape != buffer.shape:
        return bool(torch.isin(found, buffer).all())
    if _same(found, buffer) or not buffer.is_floating_point():
        return _same(found, buffer)
    # transformers computes such a table in float32 or float64, depending on how the model is loaded.
    expected = Expected(buffer.double(), torch.float32)
    expected.add_probe(build_reference(in_float32(subject)).get_buffer(name))
    return distance(found, buffer) <= expected.bound


def _same(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    return a is not None and b is not None and a.shape == b.shape and bool((a == b).all())


def _change(before: Any, after: Any) -> str:
    if before is None or after is None:
        return "added" if before is None else "removed"
    if not isinstance(before, dict) or not isinstance(after, dict):
        return f"{before} -> {after}"
    changed = [key for key in sorted({*before, *after}) if before.get(key) != after.get(key)]
    return "; ".join(
        f"{key} {_short(key, before.get(key))} -> {_short(key, after.get(key))}" for key in changed
    )


def _short(key: str, value: Any) -> str:
    if key == "layout" and value:
        axes = value["mesh_dim_names"] or range(len(value["placements"]))
        return " ".join(
            f"{axis}:{placement}" for axis, placement in zip(axes, value["placements"], strict=True)
        )
    return str(value)
