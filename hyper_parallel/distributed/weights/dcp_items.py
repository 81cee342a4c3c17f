"""A part of a tensor, as torch.distributed.checkpoint describes it."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from hyper_parallel.distributed.weights.boxes import Part


def chunk_of(part: Part) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(part.box.offsets), torch.Size(part.box.shape))


def write_item(name: str, part: Part) -> dcp.WriteItem:
    data = TensorWriteData(chunk_of(part), TensorProperties(part.values.dtype), torch.Size(part.shape))
    return dcp.WriteItem(MetadataIndex(name, part.box.offsets), WriteItemType.SHARD, tensor_data=data)
