"""Reads boxes out of safetensors files.

With plain reads, since the pages of a mapped file count as the reader's memory, and a shard of columns
touches all of them.
"""

import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from hyper_parallel.distributed.weights.boxes import Box

_BLOCK_BYTES = 1 << 20
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, from the byte `start` on."""

    path: Path
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read_into(self, target: Tensor, box: Box) -> None:
        for block in box.blocks(_BLOCK_BYTES // self.dtype.itemsize):
            block.within(box).of(target).copy_(self.read(block))

    def equals(self, other: "Stored", box: Box) -> bool:
        blocks = box.blocks(_BLOCK_BYTES // self.dtype.itemsize)
        return all(self.read(block).equal(other.read(block)) for block in blocks)

    def read(self, box: Box) -> Tensor:
        strides = [math.prod(self.shape[dim + 1 :]) * self.dtype.itemsize for dim in range(len(self.shape))]
        # From the innermost dimension that is cut, the bytes follow each other.
        cut = max((dim for dim, length in enumerate(box.shape) if length != self.shape[dim]), default=0)
        run = math.prod(box.shape[cut:]) * self.dtype.itemsize
        corner = self.start + sum(at * stride for at, stride in zip(box.offsets, strides, strict=True))
        steps = (range(0, box.shape[dim] * strides[dim], strides[dim]) for dim in range(cut))
        buffer = memoryview(bytearray(box.size * self.dtype.itemsize))
        with self.path.open("rb", buffering=0) as file:
            for number, step in enumerate(itertools.product(*steps)):
                file.seek(corner + sum(step))
                unread = buffer[number * run : (number + 1) * run]
                while unread:
                    if not (count := file.readinto(unread)):
                        raise ValueError(f"{self.path} is truncated")
                    unread = unread[count:]
        return torch.frombuffer(buffer, dtype=self.dtype).view(box.shape)


def tensors_in(path: Path) -> dict[str, Stored] | None:
    """None if the file has a packed dtype."""
    size = path.stat().st_size
    try:
        with path.open("rb", buffering=0) as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > size:
                raise ValueError("it ends before its header does")
            entries = json.loads(file.read(start - 8))
        entries.pop("__metadata__", None)
        needed = start + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        if needed != size:
            raise ValueError(f"it has {size} bytes, not {needed}")
        if any(entry["dtype"] not in _DTYPES for entry in entries.values()):
            return None
        return {
            key: Stored(path, start + entry["data_offsets"][0], _DTYPES[entry["dtype"]], (*entry["shape"],))
            for key, entry in entries.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is truncated, or no safetensors file: {error}") from None
