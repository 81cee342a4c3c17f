"""Stands in for the GPU under Megatron-Core. Its layers, schedules and reductions are its own."""

import contextlib
import functools
import warnings

import torch


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, device=None, **options):
        return factory(*args, device="cpu" if device == "cuda" else device, **options)

    return make


for name in ("tensor", "zeros", "ones"):
    setattr(torch, name, _on_cpu(getattr(torch, name)))
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda device=None: None
torch.Tensor.cuda = lambda self: self

# Its clipping asserts the name of a gradient's type.
_type = torch.Tensor.type
torch.Tensor.type = lambda self, *to: _type(self, *to) if to else _type(self).replace("torch.", "torch.cuda.")

# Its fused functions run as they are written, with no compiler.
torch.compiler.set_stance("force_eager")

with warnings.catch_warnings(action="ignore"):  # that Transformer Engine and Apex are missing
    from megatron.core.models.gpt import gpt_layer_specs  # noqa: F401
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

# The tracker keeps CUDA's random states apart, for dropout.
random.CudaRNGStatesTracker.fork = lambda self, name=None: contextlib.nullcontext()


def _norm(cls, config, hidden_size, eps):
    """As Transformer Engine's, it marks its weight for a sum over tp. The fallback refuses sp."""
    norm = torch.nn.RMSNorm(hidden_size, eps, dtype=config.params_dtype)
    norm.weight.sequence_parallel = config.sequence_parallel
    return norm


WrappedTorchNorm.__new__ = _norm
