"""Stands in for the GPU under torchtitan. None of its parallel plans or converters is changed."""

import functools
import sys
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

torch.compile(abs)  # imports the compiler, which would take the stand-in below for a real triton

# Its packages import these, but no model calls them.
_UNUSED = [
    "triton",
    "triton.language",
    "torch.utils.tensorboard",
    "datasets",
    "datasets.distributed",
    "torchdata",
    "torchdata.stateful_dataloader",
]
for name in _UNUSED:
    sys.modules[name] = mock.MagicMock(StatefulDataLoader=type("StatefulDataLoader", (), {}))
from torchtitan.distributed import parallel_dims  # noqa: E402
from torchtitan.models import attention, llama3, qwen3  # noqa: E402, F401
from torchtitan.models.moe import moe, utils  # noqa: E402

for name in _UNUSED:
    del sys.modules[name]

parallel_dims.device_type = "cpu"
utils.generate_permute_indices = functools.partial(utils.generate_permute_indices, use_cpu=True)

# The grouped kernel always computes in bfloat16.
moe._run_experts_grouped_mm = moe._run_experts_for_loop

_set_divide_factor = FSDPModule.set_gradient_divide_factor


def _divide_after_the_sum(self, factor):
    """gloo has no reduction that multiplies as it sums."""
    _set_divide_factor(self, factor)
    self.set_force_sum_reduction_for_comms(True)


FSDPModule.set_gradient_divide_factor = _divide_after_the_sum

_histc = torch.histc
torch.histc = lambda indices, **options: _histc(indices.double(), **options).to(indices.dtype)

_attend = attention.ScaledDotProductAttentionWrapper.forward


def _attend_to_local_heads(self, query, key, value, **options):
    """DTensor has no rule for the CPU's attention kernel."""
    if not isinstance(query, DTensor):
        return _attend(self, query, key, value, **options)
    heads = _attend(self, query.to_local(), key.to_local(), value.to_local(), **options)
    return DTensor.from_local(heads, query.device_mesh, query.placements)


attention.ScaledDotProductAttentionWrapper.forward = _attend_to_local_heads
