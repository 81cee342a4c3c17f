"""One small collective by which all ranks learn of a bad input on any, before one could wait for another."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel.core.mesh import AXES
from hyper_parallel.distributed.common.topology import Topology

Result = TypeVar("Result")
_SKETCH, _SAMPLES = 8, 512


@dataclass(frozen=True)
class Claim:
    """Ranks of one data-parallel replica must have the same `inputs`. `figures` are for all ranks to know.

    Float tensors are compared by shape. Those in `sketched` are also compared by a sample of their values.
    """

    inputs: Sequence[Mapping[str, Any]]
    figures: Sequence[int] = ()
    sketched: Sequence[Tensor] = ()


def agree(
    topology: Topology,
    what: str,
    check: Callable[[], tuple[Result, Claim]],
    figures: int = 0,
    axes: Sequence[str] = AXES,
) -> tuple[Result, list[list[int]]]:
    """This rank's result, and each data shard's largest `figures`.

    An error in `check` is raised on its own rank, and as a ValueError on the others.
    """
    try:
        result, claim = check()
    except Exception as error:
        _gathered(topology, [1.0] * (2 + _SKETCH + figures), axes)
        topology.gather((dist.get_rank(), str(error)), *axes)
        raise
    rows = _gathered(
        topology, [0, _fingerprint(claim.inputs), *_sketch(claim.sketched), *claim.figures], axes
    )
    if rows[..., 0].any():
        problems: list[Any] = topology.gather(None, *axes)
        rank, problem = next(filter(None, problems))
        raise ValueError(problem if f"on rank {rank}" in problem else f"{problem} (on rank {rank})")
    prints, sketches = rows[..., 1], rows[..., 2 : 2 + _SKETCH]
    if (prints != prints[:, :1]).any() or not sketches.allclose(sketches[:, :1], 1e-2, 1e-4, equal_nan=True):
        raise ValueError(
            f"{what} differ between ranks of one data-parallel replica; all ranks of a tp, cp or pp group "
            "must get the same rows, and only ranks that differ on dp or fsdp may get others"
        )
    return result, rows[..., 2 + _SKETCH :].amax(1).long().tolist()


def first_ranks_number(topology: Topology, number: int, axes: Sequence[str]) -> int:
    """That of the first of the ranks that differ only on `axes`."""
    return int(_gathered(topology, [number], axes)[0, 0, 0]) if topology.size(*axes) > 1 else number


@contextmanager
def failing_together_before(topology: Topology, module: nn.Module, axes: Sequence[str]) -> Iterator[None]:
    """An error that keeps one rank from entering `module`, and its collectives, is raised on all."""
    has_met = False

    def meet(error: Exception | None) -> None:
        nonlocal has_met

        def check() -> tuple[None, Claim]:
            if error is not None:
                raise ValueError(str(error))
            return None, Claim([])

        if not has_met:
            has_met = True
            agree(topology, "the calls", check, axes=axes)

    try:
        with module.register_forward_pre_hook(lambda *_: meet(None), prepend=True):
            yield
    except Exception as error:
        with suppress(ValueError):
            meet(error)
        raise


def _gathered(topology: Topology, values: Sequence[float], axes: Sequence[str]) -> Tensor:
    """By data shard, then by the ranks that share its rows."""
    rows = torch.tensor(values, dtype=torch.float64, device=topology.device)
    for axis in ("tp", "cp", "pp", "fsdp", "dp"):
        for group in topology.groups(axis) if axis in axes else ():
            gathered = [torch.empty_like(rows) for _ in range(group.size())]
            dist.all_gather(gathered, rows, group=group)
            rows = torch.stack(gathered)
    return rows.cpu().view(-1, topology.size(*{"pp", "cp", "tp"}.intersection(axes)), len(values))


def _fingerprint(calls: Iterable[Mapping[str, Any]]) -> int:
    crc = 0
    for call in calls:
        for name in sorted(name for name, each in call.items() if isinstance(each, Tensor)):
            crc = zlib.crc32(f"{name}{tuple(call[name].shape)}".encode(), crc)
            if not call[name].is_floating_point():
                crc = zlib.crc32(call[name].cpu().numpy().tobytes(), crc)
    return crc


def _sketch(tensors: Iterable[Tensor]) -> list[float]:
    """Means of samples, since machines may round a preprocessing step differently."""
    total = torch.zeros(_SKETCH, dtype=torch.float64)
    for flat in (tensor.detach().flatten() for tensor in tensors if tensor.numel()):
        places = torch.arange(_SKETCH * _SAMPLES, device=flat.device) * len(flat) // (_SKETCH * _SAMPLES)
        total += flat[places].cpu().double().view(_SKETCH, -1).mean(1)
    return total.tolist()
