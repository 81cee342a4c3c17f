"""A weight that the first stage and the last both hold. Each backward pass gives both copies the sum."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hyper_parallel.distributed.anatomy import Anatomy
from hyper_parallel.distributed.topology import Topology


class TiedWeights:
    """`origins` maps the name of each copy on the last stage to the name on the first."""

    def __init__(self, model: nn.Module, anatomy: Anatomy, topology: Topology) -> None:
        self._model, self._topology = model, topology
        names = {module: name for name, module in model.named_modules()}

        def weights(parts: list[nn.Module]) -> list[tuple[str, nn.Parameter]]:
            return [pair for part in parts for pair in part.named_parameters(prefix=names[part])]

        on_first = {weight: name for name, weight in weights(anatomy.before)}
        self.origins = {
            name: on_first[weight] for name, weight in weights(anatomy.heads) if weight in on_first
        }
        distinct = len(list(model.parameters()))
        if len(list(model.named_parameters(remove_duplicate=False))) != distinct + len(self.origins):
            raise NotImplementedError("pp can keep the embedding tied to the head, but no other weights tied")
        self._is_open = False

    def copies(self) -> list[nn.Parameter]:
        """The ones that a norm must not count."""
        return [self._model.get_parameter(name) for name in self.origins] if self._is_last else []

    def before_backward(self) -> bool:
        """What has accumulated so far must enter the sum once. False if this pass has begun already."""
        if self._is_open:
            return False
        self._is_open = True
        for weight in self.copies():
            weight.grad = None
        return True

    def after_backward(self) -> None:
        self._is_open = False
        own = [self._model.get_parameter(name) for name in self.origins.values()] if self._is_first else []
        for weight in own or self.copies():
            if weight.requires_grad:
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
                self._add_the_other(
                    weight.grad.to_local() if isinstance(weight.grad, DTensor) else weight.grad
                )

    @torch.no_grad()
    def _add_the_other(self, gradient: Tensor) -> None:
        if not gradient.numel():
            return
        group, sent = self._topology.group("pp"), gradient.contiguous()
        other, peer = torch.empty_like(sent), 0 if self._is_last else group.size() - 1
        moves = [(dist.isend, sent), (dist.irecv, other)]
        for transfer in dist.batch_isend_irecv(
            [dist.P2POp(*move, group=group, group_peer=peer) for move in moves]
        ):
            transfer.wait()
        gradient += other

    @property
    def _is_first(self) -> bool:
        return self._topology.rank("pp") == 0

    @property
    def _is_last(self) -> bool:
        return self._topology.rank("pp") == self._topology.size("pp") - 1
