"""Lets autograd see a change in place that DTensor's own dispatch makes, outside the block.

Such a change counts as a new version of the DTensor and not of its local tensor, and autograd knows no view
that a rule has wrapped. So the tensors here begin as aliases, for the version counter that those share,
and are then given other contents. Torch has no public way to do that.
"""

import torch
from torch import Tensor
from torch._C import _DisableTorchDispatch
from torch._C._autograd import CreationMeta, _set_creation_meta
from torch.distributed.tensor import DTensor

from hyper_parallel.core.shard.dtensors import Spec, shard_of, wrap, wrap_in


def watched_shard(tensor: DTensor) -> Tensor:
    """The local tensor, detached. An op that saves it for its gradient notices a change to `tensor`."""
    local = shard_of(tensor)
    if not _has_versions(tensor, local):
        return local.detach()
    with _DisableTorchDispatch():
        shard = Tensor._make_subclass(Tensor, tensor)
        shard.data = local
    return shard


def wrap_with_versions_of(source: Tensor, local: Tensor, spec: Spec) -> DTensor:
    """A change to the result counts as one to `source`, and the other way round."""
    if not _has_versions(source, local):
        return wrap(local, spec)
    with _DisableTorchDispatch():
        return wrap_in(Tensor._make_subclass(DTensor, source), local, spec)


def wrap_as_view_of(base: Tensor, local: Tensor, spec: Spec) -> DTensor:
    """Autograd refuses a change in place to either that the other's gradient would miss."""
    if not _has_versions(base, local):
        return wrap(local, spec)
    with _DisableTorchDispatch():
        view = wrap_in(base.as_subclass(DTensor), local, spec)
    if torch.is_grad_enabled():  # or else it would replay the alias as though that were the view
        _set_creation_meta(view, CreationMeta.IN_CUSTOM_FUNCTION)
    return view


def _has_versions(source: Tensor, local: Tensor) -> bool:
    """A subclass with a dispatch of its own, such as a collective's future result, has no plain contents."""
    return type(local) in (Tensor, torch.nn.Parameter) and not (
        torch.is_inference_mode_enabled() or source.is_inference() or local.is_inference()
    )
