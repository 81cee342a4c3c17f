"""Tensors that a port adds, such as adapters. No reference has their values, but replicas must agree."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from torch import Tensor, nn

from conformance.compare.copies import are_equal
from conformance.families.reference import build_reference
from conformance.findings import Failure, Refusal, Skip
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial
from conformance.plan.cases import Case
from conformance.plan.meshes import parse_mesh
from conformance.reference.expectations import remembered
from conformance.text import some_of
from conformance.worker import local_state, on_rank

ByRank = Sequence[Mapping[str, Tensor | None]]
_AT_THE_START = "as soon as the port is built"


class NoisyReplicas(Failure):
    """Replicas that have parted in a port with dropout of its own. It may need one seed on all ranks."""


def judge_start(trial: Trial, holdings: Holdings) -> None:
    if not holdings.added:
        return
    values = [{name: local.values for name, local in own.items()} for own in holdings.by_rank]
    require_equal_replicas(trial, holdings, holdings.added, values, _AT_THE_START)
    trial.notes.append(f"the port adds weights, for which there is no reference: {some_of(holdings.added)}")
    if frozen := holdings.frozen_by_the_port:
        trial.notes.append(
            f"the port freezes these, so no gradient of them was judged: {some_of(sorted(frozen))}"
        )


def judge_gradients(trial: Trial, holdings: Holdings, gradients: ByRank, during: str) -> None:
    for name in (name for name in holdings.added if _is_switched_off(holdings, name)):
        for rank, own in enumerate(gradients):
            if (gradient := own.get(name)) is not None and gradient.any():
                message = f"{name} gets a gradient on rank {rank}, but the reference's config leaves it out"
                raise Failure("structure", name, [rank], message)
    require_equal_replicas(trial, holdings, holdings.added, gradients, f"in their gradients, for {during}")


def require_equal_replicas(
    trial: Trial, holdings: Holdings, names: Iterable[str], by_rank: ByRank, when: str
) -> None:
    for name in names:
        found = {rank: tensor for rank, own in enumerate(by_rank) if (tensor := own.get(name)) is not None}
        for first, second in combinations(found, 2):
            if not are_equal(found[first], found[second]) and _are_replicas(
                trial, holdings, name, first, second
            ):
                message = f"replicas of {name}, which the port adds, differ on ranks {first} and {second}"
                is_noisy = when != _AT_THE_START and any(trial.pool.run(_has_live_dropout))
                raise (NoisyReplicas if is_noisy else Failure)(
                    "value", name, [first, second], f"{message}\n{when}"
                )


def _has_live_dropout() -> bool:
    return any(isinstance(each, nn.Dropout) and each.p for each in on_rank.built().model.modules())


def _is_switched_off(holdings: Holdings, name: str) -> bool:
    """Such as the bias of a layer that has none. With it, this is another model."""
    owner, _, leaf = name.rpartition(".")
    return getattr(dict(holdings.reference.named_modules()).get(owner), leaf, ...) is None


def _are_replicas(trial: Trial, holdings: Holdings, name: str, first: int, second: int) -> bool:
    local = holdings.by_rank[first][name]
    if second in (local.replica_key or ()):
        return True
    if any({first, second} <= set(line) for line in trial.case.mesh.lines_along("dp")):
        return holdings.hold_the_same(first, second)
    if _weights_around(holdings, name, first) != _weights_around(holdings, name, second):
        return False  # stages may number their layers, and ranks their experts, from 0
    return local.values is not None and _whole_shapes(trial).get(name) == tuple(local.values.shape)


def _weights_around(holdings: Holdings, name: str, rank: int) -> set[str]:
    """The reference's weights in the innermost module around `name` that has any."""
    own = [piece for pieces in holdings.pieces.values() for piece in pieces if piece.rank == rank]
    while name := name.rpartition(".")[0]:
        if found := {piece.reference_name for piece in own if piece.local_name.startswith(f"{name}.")}:
            return found
    return set()


def _whole_shapes(trial: Trial) -> dict[str, tuple[int, ...]]:
    """Shards and replicas look alike. A tensor is a replica if it is as large as when one rank has it all."""
    case = trial.case

    def on_one_rank() -> dict[str, tuple[int, ...]]:
        alone = replace(case, mesh=parse_mesh(",".join(f"{axis}=1" for axis, _ in case.mesh.axes)))
        try:
            return trial.pool_for(alone).run(_shapes, alone)[0]
        except (Failure, Refusal, Skip):
            return {}

    if not (shapes := remembered(case.subject, ("whole shapes", case.port, case.mesh), on_one_rank)):
        trial.notes.append("the port can't be built on one rank, so its added tensors were taken for shards")
    return shapes


def _shapes(case: Case) -> dict[str, tuple[int, ...]]:
    tensors = local_state.local_tensors(on_rank.port_of(case, build_reference(case.subject)))
    return {name: tuple(local.values.shape) for name, local in tensors.items() if local.values is not None}
