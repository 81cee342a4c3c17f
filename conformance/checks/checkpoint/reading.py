"""How many of a folder's weights each rank reads, for a port that promises to read only its own.

A build also reads configs and source files, which outweigh a small model. So the port builds from the same
model in two dtypes, and only the difference counts.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from conformance.cases import Case
from conformance.checks.checkpoint import folders, halving
from conformance.driving import local_state
from conformance.driving.trial import Trial
from conformance.families.reference import build_reference
from conformance.findings import Failure, name_ranks

_COUNTERS = Path("/proc/self/io")
# A buffered read of a header may take in a block of what follows it.
_SPARE_BYTES = 8192


class _Reading(NamedTuple):
    bytes_read: int
    elements_kept: int


def judge(trial: Trial) -> None:
    if trial.case.subject.checkpoint or not _COUNTERS.exists():
        trial.notes.append("the bytes that a rank reads are counted only for a small config, on Linux")
        return
    reference: Any = build_reference(trial.case.subject)
    wide_dtype = torch.promote_types(reference.dtype, torch.float32)
    narrow_dtype = torch.float32 if wide_dtype == torch.float64 else torch.bfloat16
    wide, narrow = (_readings(trial, reference.to(dtype)) for dtype in (wide_dtype, narrow_dtype))
    width = wide_dtype.itemsize - narrow_dtype.itemsize
    read = [(more.bytes_read - less.bytes_read) // width for more, less in zip(wide, narrow, strict=True)]
    kept = [reading.elements_kept for reading in wide]

    ranks, whole = range(len(read)), sum(weight.numel() for weight in reference.parameters())
    if greedy := [rank for rank in ranks if read[rank] > kept[rank] + _SPARE_BYTES // width]:
        first = greedy[0]
        message = (
            f"build_from_folder reads more than its own shards on {name_ranks(greedy)}\n"
            f"rank {first} read {read[first]:,} of the {whole:,} weights, and keeps {kept[first]:,}"
        )
        raise Failure("structure", "build_from_folder", greedy, message)
    if sum(read) < whole / 2:
        message = (
            f"the ranks together took less than half of the {whole:,} weights by read calls\n"
            "build_from_folder seems to map the files, as transformers' own loading does, and then nothing "
            'shows that "reads_own_shards" holds'
        )
        raise Failure("structure", "build_from_folder", ranks, message)


def _readings(trial: Trial, model: Any) -> list[_Reading]:
    with halving.new_folder() as folder:
        model.save_pretrained(folder)
        with halving.explained(f"while building from a folder in {model.dtype}"):
            return trial.pool.run(_read, trial.case, folder)


def _read(case: Case, folder: Path) -> _Reading:
    folders.built_from(case, folder)  # a first build may import modules, and others in each dtype
    before = _bytes_read_so_far()
    built = folders.built_from(case, folder)
    count = _bytes_read_so_far() - before
    tensors = local_state.local_tensors(built).values()
    return _Reading(count, sum(each.values.numel() for each in tensors if each.values is not None))


def _bytes_read_so_far() -> int:
    return int(dict(line.split(": ") for line in _COUNTERS.read_text().splitlines())["rchar"])
