"""Writes and reads parts through torch.distributed.checkpoint, at the offsets that `part_of` gives."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from hyper_parallel.distributed.checkpoint.rank_errors import world
from hyper_parallel.distributed.weights.boxes import Parts
from hyper_parallel.distributed.weights.dcp_items import chunk_of, write_item


def write_parts(folder: Path, parts: Parts) -> None:
    """Every rank calls this. A part that several hold is written by one."""
    with _plain_errors():
        dcp.save({}, storage_writer=_Writer(folder), planner=_SavePlanner(parts), no_dist=world()[1] == 1)


def read_parts(folder: Path, parts: Parts) -> None:
    """Needs no other rank."""
    with _plain_errors():
        dcp.load({}, storage_reader=dcp.FileSystemReader(folder), planner=_LoadPlanner(parts), no_dist=True)


def stored_dtypes(folder: Path) -> dict[str, torch.dtype]:
    stored: dict[str, Any] = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {name: each.properties.dtype for name, each in stored.items()}


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """A CheckpointException is no Exception, so callers' handlers would miss it."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as failed:
        rank, (error, _) = min(failed.failures.items())
        if not isinstance(error, Exception):
            raise error from None
        raise OSError(f"{type(error).__name__} on rank {rank}: {error}") from failed


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        """Without the folder, since a pickled Path doesn't open in every version of Python."""
        return StorageMeta()


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, parts: Parts) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._parts = {(name, part.box.offsets): part for name, part in parts}

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan([write_item(name, part) for (name, _), part in self._parts.items()])

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self._parts[index.fqn, tuple(index.offset or ())].values


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, parts: Parts) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._parts = {(name, part.box.offsets): part for name, part in parts}

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        stored: dict[str, Any] = self.metadata.state_dict_metadata
        items = []
        for (name, _), part in self._parts.items():
            items += create_read_items_for_chunk_list(name, stored[name], [chunk_of(part)])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._parts[index.fqn, tuple(index.offset or ())].values
