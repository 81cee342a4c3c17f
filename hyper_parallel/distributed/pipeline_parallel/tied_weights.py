"""A weight that the first stage and the last both hold.

Each backward pass gives both copies the sum. The first stage's values count: the copy goes by another name,
so an optimizer may treat it otherwise.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel.distributed.common.anatomy import Anatomy
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.weights.parameters import local_part


class TiedWeights:
    """`origins` maps the name of each copy on the last stage to the name on the first."""

    def __init__(self, model: nn.Module, anatomy: Anatomy, topology: Topology) -> None:
        self._model, self._topology = model, topology
        self._is_first, self._is_last = (topology.rank("pp") == end for end in (0, topology.size("pp") - 1))
        names = {module: name for name, module in model.named_modules()}
        in_front, in_heads = (
            {weight: name for part in parts for name, weight in part.named_parameters(prefix=names[part])}
            for parts in (anatomy.before, anatomy.heads)
        )
        self.origins = {name: in_front[weight] for weight, name in in_heads.items() if weight in in_front}
        aliases = len(list(model.named_parameters(remove_duplicate=False))) - len(list(model.parameters()))
        if aliases != len(self.origins):
            raise NotImplementedError("pp can keep the embedding tied to the head, but no other weights tied")
        self._trains = [model.get_parameter(name).requires_grad for name in self.origins]
        self._at_rest: list[nn.Parameter] = []
        self._is_in_backward = False

    def copies(self) -> list[nn.Parameter]:
        """The ones that a norm must not count."""
        return [self._model.get_parameter(name) for name in self.origins] if self._is_last else []

    def own(self) -> list[nn.Parameter]:
        originals = [self._model.get_parameter(name) for name in self.origins.values() if self._is_first]
        return originals + self.copies()

    def unfinished(self) -> list[nn.Parameter]:
        return self._at_rest if self._is_in_backward else []

    def before_forward(self) -> None:
        """Runs before `fully_shard` puts gathered parameters in the place of those with the gradients."""
        self._at_rest, self._is_in_backward = self.own(), False
        for number, weight in enumerate(self._at_rest):
            self._agree_on_freezing(number, weight)
            self._take_the_firsts_values(local_part(weight.detach()))

    def before_backward(self) -> bool:
        """What has accumulated so far must enter the sum once. False if this pass has begun already."""
        if self._is_in_backward:
            return False
        self._is_in_backward = True
        for weight in self._at_rest if self._is_last else ():
            weight.grad = None
        return True

    def after_backward(self) -> None:
        self._is_in_backward = False
        for weight in (weight for weight in self._at_rest if weight.requires_grad):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            self._add_the_other(local_part(weight.grad))

    def _agree_on_freezing(self, number: int, weight: Tensor) -> None:
        """A change under either name holds for both."""
        changed = torch.tensor([weight.requires_grad != self._trains[number]], device=self._topology.device)
        self._trains[number] ^= bool(changed | self._the_others(changed))
        weight.requires_grad_(self._trains[number])

    def _take_the_firsts_values(self, values: Tensor) -> None:
        if not values.numel():
            return
        group = self._topology.group("pp")
        if self._is_first:
            dist.send(values.contiguous(), group=group, group_dst=group.size() - 1)
            return
        dist.recv(original := values.new_empty(values.shape), group=group, group_src=0)
        if not values.equal(original):  # a write would spoil the backward pass of an earlier call
            values.copy_(original)

    @torch.no_grad()
    def _add_the_other(self, gradient: Tensor) -> None:
        if gradient.numel():
            gradient += self._the_others(gradient)

    def _the_others(self, own: Tensor) -> Tensor:
        """In turn. To NCCL a batch of transfers is a collective, whose first the middle stages must join."""
        group, sent = self._topology.group("pp"), own.contiguous()
        other = torch.empty_like(sent)
        if self._is_first:
            dist.send(sent, group=group, group_dst=group.size() - 1)
            dist.recv(other, group=group, group_src=group.size() - 1)
        else:
            dist.recv(other, group=group, group_src=0)
            dist.send(sent, group=group, group_dst=0)
        return other
