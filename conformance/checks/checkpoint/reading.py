"""How many of a folder's weights each rank reads, for a port that promises to read only its own.

A build also reads configs and source files, which outweigh a small model. So the port builds from the same
model in two dtypes, and only the difference counts.
"""

import shutil
from pathlib import Path
from typing import Any

import torch

from conformance.checks.checkpoint import folders, halving
from conformance.families.reference import build_reference
from conformance.findings import Failure, Refusal, name_ranks
from conformance.judge import shard_maps
from conformance.judge.trial import Trial
from conformance.plan.cases import Case

_COUNTERS = Path("/proc/self/io")
# A buffered read of a header may take in a block of what follows it.
_SPARE_BYTES = 8192


def judge(trial: Trial) -> None:
    if trial.case.subject.checkpoint or not _COUNTERS.exists():
        trial.notes.append("the bytes that a rank reads are counted only for a small config, on Linux")
        return
    held = shard_maps.build_and_map(trial)
    reference: Any = build_reference(trial.case.subject)
    wide = torch.promote_types(reference.dtype, torch.float32)
    narrow = torch.float32 if wide == torch.float64 else torch.bfloat16
    try:
        more, less = (_bytes_by_rank(trial, reference.to(dtype)) for dtype in (wide, narrow))
    except Refusal as refusal:
        trial.notes.append(f"no reads were counted, which takes folders in {wide} and {narrow}: {refusal}")
        return
    width = wide.itemsize - narrow.itemsize
    read = [(first - second) // width for first, second in zip(more, less, strict=True)]
    _require_equal(read, [held.count_on(rank) for rank in range(len(read))], _SPARE_BYTES // width)


def _require_equal(read: list[int], kept: list[int], spare: int) -> None:
    ranks = range(len(read))
    if wrong := [rank for rank in ranks if read[rank] > kept[rank] + spare]:
        what = "reads more than its own shards"
        cause = "a file's read-ahead counts too, unless it is opened with buffering=0"
    elif wrong := [rank for rank in ranks if read[rank] < kept[rank] - spare]:
        what = "keeps weights that it did not read"
        cause = "it seems to map the files, as safetensors does by default, and that can't be counted"
    else:
        return
    lines = [
        f"build_from_folder {what} on {name_ranks(wrong)}",
        f"rank {wrong[0]} took in {read[wrong[0]]:,} weights by read calls, and keeps {kept[wrong[0]]:,}",
        cause,
    ]
    raise Failure("structure", "build_from_folder", wrong, "\n".join(lines))


def _bytes_by_rank(trial: Trial, model: Any) -> list[int]:
    with halving.new_folder() as rehearsed, halving.new_folder() as counted:
        model.save_pretrained(rehearsed)
        shutil.copytree(rehearsed, counted, dirs_exist_ok=True)
        with halving.explained(f"while building from a folder in {model.dtype}, to count the reads"):
            return trial.pool.run(_bytes_read, trial.case, rehearsed, counted)


def _bytes_read(case: Case, rehearsed: Path, counted: Path) -> int:
    """A first build may import modules. It has another folder, since a port may remember one."""
    folders.built_from(case, rehearsed)
    before = _bytes_read_so_far()
    folders.built_from(case, counted)
    return _bytes_read_so_far() - before


def _bytes_read_so_far() -> int:
    return int(dict(line.split(": ") for line in _COUNTERS.read_text().splitlines())["rchar"])
