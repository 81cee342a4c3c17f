"""Deals a data loader's rows to the data-parallel replicas, so that together they get one process's batches.

One rank of each replica reads, and sends the others its batch. So they agree also where a collator draws.
"""

import copy
import functools
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderStateMixin, SeedableRandomSampler
from accelerate.state import GradientState
from accelerate.utils import DataLoaderConfiguration, send_to_device
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from hyper_parallel.core.cuts import cut_evenly
from hyper_parallel.core.mesh import AXES
from hyper_parallel.distributed.checkpoint.rank_errors import on_each_rank
from hyper_parallel.distributed.common.topology import DATA_AXES, MODEL_AXES, Topology

_KEPT_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("prefetch_factor", "persistent_workers"),
)


@dataclass(frozen=True)
class Deal:
    """Each replica's number of rows in a batch. One with none still runs a row, which counts for nothing."""

    rows: tuple[int, ...]
    is_short: bool = False


def replica_of(topology: Topology) -> int:
    return topology.rank("dp") * topology.size("fsdp") + topology.rank("fsdp")


class ReplicaLoader(DataLoaderStateMixin):
    """`announce` is told the deal of each batch as it is handed out, and None at the end."""

    def __init__(
        self,
        loader: DataLoader,
        topology: Topology,
        config: DataLoaderConfiguration,
        announce: Callable[[Deal | None], None],
    ) -> None:
        if loader.batch_sampler is None:
            raise ValueError("a DataLoader with batch_size=None can't be dealt to the replicas")
        self.dataset, self.batch_size, self.rows_seen = loader.dataset, loader.batch_size, 0
        self.gradient_state = GradientState()
        self._topology, self._announce, self._non_blocking = topology, announce, config.non_blocking
        self._replicas, self._skipped = topology.size(*DATA_AXES), 0
        options = {name: getattr(loader, name) for name in _KEPT_OPTIONS}
        self._sampler: _ReplicaSampler | None = None
        if isinstance(self.dataset, IterableDataset):
            # No two readers can be trusted to see the same stream, so the first rank reads for all.
            assert loader.batch_size
            self._axes: Sequence[str] = AXES
            rows = loader.batch_size * self._replicas
            collate = functools.partial(_collate_for_all, loader.collate_fn, self._replicas, rows)
            self._loader = DataLoader(
                self.dataset, rows, collate_fn=collate, drop_last=loader.drop_last, **options
            )
        else:
            self._axes, self._sampler = MODEL_AXES, _ReplicaSampler(loader.batch_sampler, topology, config)
            self._loader = DataLoader(
                self.dataset, batch_sampler=self._sampler, collate_fn=loader.collate_fn, **options
            )

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        for part in (self.dataset, *(self._sampler.parts if self._sampler is not None else ())):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def without_the_first(self, batches: int) -> "ReplicaLoader":
        resumed = copy.copy(self)
        resumed._skipped = batches
        return resumed

    def __iter__(self) -> Iterator[Any]:
        source = iter(()) if any(map(self._topology.rank, self._axes)) else self._read()
        self.rows_seen = 0
        self.begin()
        try:
            while message := _from_first(
                self._topology, on_each_rank(lambda: next(source, None)), self._axes
            ):
                batch, deal, self.end_of_dataloader, random_state = message
                if random_state is not None:
                    _set_random_state(random_state)
                self.rows_seen += sum(deal.rows)
                self._announce(deal)
                own = batch if self._sampler is not None else batch[replica_of(self._topology)]
                yield send_to_device(own, self._topology.device, non_blocking=self._non_blocking)
                if self.end_of_dataloader:
                    break
        finally:
            self._announce(None)
            self.end()

    def _read(self) -> Iterator[tuple[Any, Deal, bool, Any]]:
        """One batch ahead, to say which is the last.

        If reading has drawn random numbers, the other ranks move on too, or a loss that draws would differ.
        """
        before = _random_state()
        if (sampler := self._sampler) is not None:
            sampler.skipped = self._skipped
            dealt: Iterator[Any] = ((batch, sampler.deals.popleft()) for batch in self._loader)
        else:
            dealt = islice(self._loader, self._skipped, None)
        following = next(dealt, None)
        while following is not None:
            (batch, deal), following = following, next(dealt, None)
            yield batch, deal, following is None, None if (after := _random_state()) == before else after
            before = _random_state()


class _ReplicaSampler:
    """The indices of this replica's batches, in the order that the first replica has drawn."""

    def __init__(self, batches: Any, topology: Topology, config: DataLoaderConfiguration) -> None:
        self._batches, self._topology, self._replicas = (
            copy.copy(batches),
            topology,
            topology.size(*DATA_AXES),
        )
        sampler = getattr(batches, "sampler", None)
        if isinstance(sampler, RandomSampler) and config.use_seedable_sampler:  # as accelerate would
            sampler = self._batches.sampler = SeedableRandomSampler(
                sampler.data_source,
                sampler.replacement,
                sampler.num_samples,
                sampler.generator,
                data_seed=config.data_seed,
            )
        elif isinstance(sampler, LengthGroupedSampler):
            sampler = self._batches.sampler = copy.copy(sampler)
            sampler.batch_size *= self._replicas
        self.parts = (self._batches, sampler)
        self.deals: deque[Deal] = deque()
        self.skipped = 0

    def __len__(self) -> int:
        whole, left_over = divmod(len(self._batches), self._replicas)
        return whole + bool(left_over and not getattr(self._batches, "drop_last", False))

    def __iter__(self) -> Iterator[list[int]]:
        batches = _from_first(self._topology, [list(each) for each in self._batches], DATA_AXES)
        size = getattr(self._batches, "batch_size", None) or 0
        self.deals.clear()
        for number in range(self.skipped, len(self)):
            group = batches[number * self._replicas : (number + 1) * self._replicas]
            deal = Deal(tuple(map(len, group)))
            if len(group) < self._replicas or len(group[-1]) < size:
                group, deal = _dealt([row for batch in group for row in batch], self._replicas, is_short=True)
            self.deals.append(deal)
            yield group[replica_of(self._topology)]


def _dealt(rows: list[Any], replicas: int, *, is_short: bool) -> tuple[list[list[Any]], Deal]:
    parts = [rows[part.start : part.stop] for part in cut_evenly(range(len(rows)), replicas)]
    return [part or copy.deepcopy(rows[:1]) for part in parts], Deal(tuple(map(len, parts)), is_short)


def _collate_for_all(collate: Any, replicas: int, size: int, rows: list[Any]) -> tuple[list[Any], Deal]:
    parts, deal = _dealt(rows, replicas, is_short=len(rows) < size)
    return [collate(part) for part in parts], deal


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _set_random_state(state: bytes) -> None:
    of_python, of_numpy, of_torch = pickle.loads(state)
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    torch.set_rng_state(torch.from_numpy(of_torch))


def _from_first(topology: Topology, value: Any, axes: Sequence[str]) -> Any:
    box = [value]
    for group in topology.groups(*axes):
        dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]
