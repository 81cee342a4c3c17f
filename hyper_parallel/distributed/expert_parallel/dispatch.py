"""Sends each token to the ranks of its experts, and brings the results back."""

from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core.collectives import exchange, join_shards, own_shard
from hyper_parallel.core.cuts import chunk_sizes
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.common.wrapping import Forward, as_keywords, changed, wrap_forward
from hyper_parallel.distributed.expert_parallel.archetypes import takes_blocks


@dataclass
class Dispatch:
    """`with_copies`: its tp ranks hold the same tokens, so each sends only a part of them."""

    mesh: DeviceMesh
    expert_count: int
    with_copies: Topology | None

    def attach(self, experts: nn.Module) -> None:
        wrap_forward(experts, partial(self._run_blocks if takes_blocks(experts) else self._run, experts))

    def _run(self, experts: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        tokens, choices, weights = as_keywords(forward, args, kwargs).values()
        # The choice after the last expert stands for none.
        weights, choices = weights * (choices < self.expert_count), choices.clamp(max=self.expert_count - 1)
        send = partial(self._dispatch, partial(self._compute, experts, forward))
        return self._send_own_part(send, tokens.flatten(0, -2), choices, weights).view(tokens.shape)

    def _run_blocks(self, experts: nn.Module, forward: Forward, blocks: Tensor, /) -> Tensor:
        """For experts that take equally many rows each. A token's rows travel together, so they stay so."""

        def in_blocks(rows: Tensor, choices: Tensor, _: Tensor) -> Tensor:
            order = choices.flatten().argsort(stable=True)
            return forward(rows[order])[order.argsort()]

        def send(by_token: Tensor) -> Tensor:
            choices = torch.arange(self.expert_count, device=blocks.device).repeat(len(by_token))[:, None]
            compute = partial(self._compute, experts, in_blocks)
            rows = self._dispatch(compute, by_token.flatten(0, 1), choices, blocks.new_ones(choices.shape))
            return rows.view(by_token.shape)

        by_token = blocks.view(self.expert_count, -1, blocks.shape[-1]).transpose(0, 1)
        return self._send_own_part(send, by_token).transpose(0, 1).flatten(0, 1)

    def _send_own_part(self, send: Forward, *by_token: Tensor) -> Tensor:
        if self.with_copies is None:
            return send(*by_token)
        group = self.with_copies.group("tp")
        sizes = chunk_sizes(len(by_token[0]), group.size())
        own = (own_shard(each, 0, sizes, group) for each in by_token)
        return join_shards(send(*own), 0, sizes, group)

    def _dispatch(self, compute: Forward, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        group, ranks = self.mesh.get_group(), self.mesh.size()
        most = chunk_sizes(self.expert_count, ranks)[0]
        order = choices.flatten().argsort(stable=True)
        leaving = torch.bincount(choices.flatten(), minlength=ranks * most).view(ranks, most)
        arriving = exchange(leaving, [1] * ranks, [1] * ranks, group)
        sent, received = torch.stack([leaving, arriving]).sum(2).tolist()
        origins = order // choices.shape[1]
        local_choices = torch.arange(most, device=tokens.device).repeat(ranks)
        results = compute(
            exchange(tokens.index_select(0, origins), sent, received, group),
            local_choices.repeat_interleave(arriving.flatten(), output_size=sum(received)),
        )
        returned = exchange(results, received, sent, group)
        in_order = returned.index_select(0, order.argsort()).view(*choices.shape, tokens.shape[1])
        return (in_order * weights.unsqueeze(-1)).sum(1).to(tokens.dtype)

    def _compute(self, experts: nn.Module, forward: Forward, tokens: Tensor, choices: Tensor) -> Tensor:
        own = [attrgetter(name)(experts) for name, _ in experts.named_parameters()]
        if not len(
            tokens
        ):  # all ranks must still meet in the backward pass, with a gradient for every weight
            return tokens + torch.cat([weight.flatten()[:0] for weight in own]).sum().to(tokens.dtype)
        count = chunk_sizes(self.expert_count, self.mesh.size())[self.mesh.get_local_rank()]
        with changed(experts, "num_experts", count):
            return forward(tokens, choices[:, None], tokens.new_ones(len(tokens), 1)).view(tokens.shape)
