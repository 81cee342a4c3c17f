"""Lets `model.get_input_embeddings()` be called on ids outside the model's own call, on every mesh."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from hyper_parallel.core.collectives import fan_out, own_shard
from hyper_parallel.core.cuts import chunk_sizes
from hyper_parallel.distributed.common.topology import DATA_AXES, Topology
from hyper_parallel.distributed.pipeline_parallel.stage import Elsewhere
from hyper_parallel.distributed.split_model.call_guard import CallGuard
from hyper_parallel.distributed.weights.local_view import lending, use_of


class EmbeddingCalls:
    def __init__(self, model: Any, topology: Topology, guard: CallGuard) -> None:
        self._model, self._topology, self._guard = model, topology, guard
        self._embedding: nn.Module | None = None
        self._hooks: list[Any] = []
        self._lent: list[ExitStack] = []

    def attach(self) -> None:
        """Again whenever another module has become the embedding."""
        embedding = None
        if hasattr(self._model, "get_input_embeddings"):
            with suppress(NotImplementedError):  # it embeds no tokens
                embedding = self._model.get_input_embeddings()
        if embedding is self._embedding or not isinstance(embedding, nn.Module):
            return
        self._embedding = embedding
        while self._hooks:
            self._hooks.pop().remove()
        if isinstance(embedding, Elsewhere):
            assert embedding.hand_over
            embedding.hand_over = partial(self._receive, embedding.hand_over)
            return
        if any(map(_is_sharded, embedding.parameters())) and not isinstance(embedding, FSDPModule):
            self._hooks.append(embedding.register_forward_pre_hook(self._gather, prepend=True))
            self._hooks.append(embedding.register_forward_hook(self._release, always_call=True))
        if self._topology.size("pp") > 1:
            self._hooks.append(embedding.register_forward_hook(self._send))

    def _gather(self, embedding: nn.Module, args: Any) -> None:
        """`fully_shard` gathers the embedding only for the model's call."""
        self._lent.append(stack := ExitStack())
        for part in embedding.modules():
            sharded = {name: each for name, each in part.named_parameters(recurse=False) if _is_sharded(each)}
            if sharded:
                local = {name: self._local(part, name, each) for name, each in sharded.items()}
                stack.enter_context(lending(part, local))

    def _release(self, *_: Any) -> None:
        while self._lent:
            self._lent.pop().close()

    def _local(self, owner: nn.Module, name: str, weight: Any) -> Tensor:
        whole, use = weight.to(self._topology.device).full_tensor(), use_of(owner, name)
        if whole.requires_grad:
            whole.register_hook(self._average)
        if isinstance(use.placement, Shard):
            sizes = chunk_sizes(whole.shape[use.placement.dim], self._topology.size("tp"))
            return own_shard(whole, use.placement.dim, sizes, self._topology.group("tp"))
        return fan_out(whole, self._topology.group("tp")) if use.partial_gradient else whole

    def _average(self, gradient: Tensor) -> Tensor:
        mean = gradient.contiguous() / self._topology.size(*DATA_AXES, "cp")
        for group in self._topology.groups(*DATA_AXES, "cp"):
            dist.all_reduce(mean, group=group)
        return mean

    def _send(self, embedding: nn.Module, args: Any, vectors: Tensor) -> None:
        if not self._guard.is_in_a_call:
            group = self._topology.group("pp")
            dist.broadcast_object_list([(vectors.shape, vectors.dtype)], group=group, group_src=0)
            dist.broadcast(vectors.detach().contiguous(), group=group, group_src=0)

    def _receive(self, within_a_call: Callable[[], Tensor]) -> Tensor:
        """Only the first stage's vectors lead back to the weight, as only it reads `inputs_embeds`."""
        if self._guard.is_in_a_call:
            return within_a_call()
        group = self._topology.group("pp")
        box: list[Any] = [None]
        dist.broadcast_object_list(box, group=group, group_src=0)
        vectors = torch.empty(box[0][0], dtype=box[0][1], device=self._topology.device)
        dist.broadcast(vectors, group=group, group_src=0)
        return vectors


def _is_sharded(weight: Tensor) -> bool:
    return isinstance(weight, DTensor) and "fsdp" in (weight.device_mesh.mesh_dim_names or ())
