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
from hyper_parallel.distributed.expert_parallel.archetypes import call_of


@dataclass
class Dispatch:
    """`with_copies`: its tp ranks hold the same tokens, so each sends only a part of them."""

    mesh: DeviceMesh
    expert_count: int
    with_copies: Topology | None

    def attach(self, experts: nn.Module) -> None:
        runs: dict[str | None, Forward] = {
            "blocks": self._run_blocks,
            "runs": self._run_sorted,
            "choices": self._run,
            "look_up": self._look_up,
        }
        wrap_forward(experts, partial(runs[call_of(experts)], experts))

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

    def _run_sorted(self, experts: Any, forward: Forward, rows: Tensor, counts: list[int], /) -> Tensor:
        """For one linear of all experts, whose output has another width than its input."""

        def compute(arrived: Tensor, choices: Tensor) -> Tensor:
            if not self._own_count:
                return _no_rows(experts, arrived, experts.weight.shape[1])
            order = choices.argsort(stable=True)
            with changed(experts, "num_experts", self._own_count):
                output = forward(arrived[order], choices.bincount(minlength=self._own_count).tolist())
            return output[order.argsort()]

        choices = torch.repeat_interleave(torch.tensor(counts, device=rows.device))[:, None]
        send = partial(self._dispatch, compute)
        return self._send_own_part(send, rows, choices, rows.new_ones(choices.shape))

    def _look_up(self, table: Any, forward: Forward, choices: Tensor, /) -> Tensor:
        flat = choices.reshape(-1, 1)
        ones = table.weight.new_ones(flat.shape)  # they stand for the tokens, of which a table reads nothing
        send = partial(self._dispatch, lambda _, own: forward(own))
        return self._send_own_part(send, ones, flat, ones).unflatten(0, choices.shape)

    @torch.compiler.disable  # its shapes follow the routing, and differ between ranks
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
        in_order = returned.index_select(0, order.argsort()).view(*choices.shape, returned.shape[1])
        return (in_order * weights.unsqueeze(-1)).sum(1).to(tokens.dtype)

    def _compute(self, experts: nn.Module, forward: Forward, tokens: Tensor, choices: Tensor) -> Tensor:
        if not len(tokens):
            return _no_rows(experts, tokens, tokens.shape[1])
        with changed(experts, "num_experts", self._own_count):
            return forward(tokens, choices[:, None], tokens.new_ones(len(tokens), 1)).view(tokens.shape)

    @property
    def _own_count(self) -> int:
        return chunk_sizes(self.expert_count, self.mesh.size())[self.mesh.get_local_rank()]


def _no_rows(experts: nn.Module, tokens: Tensor, width: int) -> Tensor:
    """All ranks must still meet in the backward pass, with a gradient for every weight."""
    own = [attrgetter(name)(experts) for name, _ in experts.named_parameters()]
    nothing = torch.cat([weight.flatten()[:0] for weight in own]).sum().to(tokens.dtype)
    return tokens[:, :1].expand(0, width) + nothing
