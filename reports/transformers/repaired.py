"""transformers' port with one fault repaired, to show what that fault hides.

`backward` ends at its first wrong gradients. With a `replicated_with_grad_allreduce` rule those are always
the accumulated ones, so another wrong gradient, and the whole call with `labels=`, would go unseen.
"""

import functools
from unittest.mock import patch

import torch.distributed as dist
from transformers.distributed.tensor_parallel import ReplicatedWithGradAllReduce

from conformance.ports.transformers.port import TransformersPort


class SumsEachBatchOnce(TransformersPort):
    def build(self, model, mesh, ep=1):
        partial = {}

        def note(style, module, tp_mesh, **unused):
            partial[module] = tp_mesh.get_group()

        with patch.object(ReplicatedWithGradAllReduce, "install_forward", note):
            loaded = super().build(model, mesh, ep)
        for module, group in partial.items():
            for parameter in (each for each in module.parameters(recurse=False) if each.requires_grad):
                parameter.register_hook(functools.partial(_summed, group))
        return loaded


def _summed(group, gradient):
    gradient = gradient.clone()
    dist.all_reduce(gradient, group=group)
    return gradient
