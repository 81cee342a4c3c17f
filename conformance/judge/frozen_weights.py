"""A frozen weight must get no gradient. Even zeros would let weight decay move it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from conformance.findings import Failure, name_ranks
from conformance.judge.shard_maps import Holdings
from conformance.text import some_of


def require_no_gradients(holdings: Holdings, gradients: Sequence[Mapping[str, Tensor | None]]) -> None:
    parameters = dict(holdings.reference.named_parameters())
    # Where a port has fused a frozen weight with a trainable one, zeros are the best that it can do.
    mixed = {
        (piece.rank, piece.local_name)
        for name, parameter in parameters.items()
        if parameter.requires_grad
        for piece in holdings.pieces[name]
    }
    thawed = defaultdict(set)
    for name, parameter in parameters.items():
        for piece in () if parameter.requires_grad else holdings.pieces[name]:
            gradient = gradients[piece.rank].get(piece.local_name)
            if gradient is not None and (
                (piece.rank, piece.local_name) not in mixed or piece.of_local(gradient).any()
            ):
                thawed[name].add(piece.rank)
    for name, ranks in thawed.items():
        lines = [
            f"{name} is frozen, but gets a gradient on {name_ranks(ranks)}",
            "a new parameter needs the requires_grad of the one that it replaces",
            f"{len(thawed)} frozen weights get one: {some_of(thawed)}",
        ]
        raise Failure("structure", name, ranks, "\n".join(lines))
