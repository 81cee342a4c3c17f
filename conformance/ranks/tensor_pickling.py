"""Tensors cross between the judge and the ranks as plain bytes, which is faster than torch's own pickling."""

import pickle
from typing import Any

import torch

from conformance.ranks.worker import REDUCERS


def use_for_messages() -> None:
    REDUCERS[torch.Tensor] = _reduce


def _reduce(tensor: torch.Tensor) -> Any:
    if not tensor.is_cpu and not tensor.is_meta:  # the judge has no such device
        tensor = tensor.detach().cpu()
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous()
    if not is_plain or tensor.is_quantized or tensor.requires_grad or not tensor.numel() or vars(tensor):
        return tensor.__reduce_ex__(2)
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return _rebuild, (
        pickle.PickleBuffer(flat.view(torch.uint8).numpy().data),
        tensor.dtype,
        tuple(tensor.shape),
    )


def _rebuild(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()  # into torch's own alignment
