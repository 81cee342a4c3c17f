"""Shares a tower that takes a stack of images and treats each on its own. Needs no adapter."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hyper_parallel.core.collectives import fan_out, join_shards
from hyper_parallel.core.cuts import cut_evenly
from hyper_parallel.distributed.common.agreement import Claim, agree
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.distributed.common.wrapping import Forward, as_keywords, wrap_forward


def image_arguments(forward: Forward, call: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors that `forward` names, in its order. Models also pass the text's keywords to a tower."""
    named = inspect.signature(forward).parameters
    return {name: call[name] for name in named if isinstance(call.get(name), Tensor)}


@dataclass
class StackedImages:
    """Each tp rank runs the tower on a run of the images, and all get the whole output."""

    topology: Topology

    def attach(self, tower: nn.Module) -> None:
        wrap_forward(tower, self._run)

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        call = as_keywords(forward, args, kwargs)
        stacks = image_arguments(forward, call)
        count, _ = agree(self.topology, "the images", functools.partial(_checked, stacks), axes=("tp",))
        if not count:
            return forward(*args, **kwargs)
        (group,) = self.topology.groups("tp")
        shares = cut_evenly(range(count), group.size())
        own, sizes = shares[group.rank()], [len(share) for share in shares]
        # A rank without an image runs the first one for nothing, so that it joins the sums of the gradients.
        taken = own or range(1)
        parts = {name: fan_out(each, group)[taken.start : taken.stop] for name, each in stacks.items()}

        # Inside the agreement, since a rank's own images may make it fail alone.
        run = functools.partial(_run_part, forward, call | parts, len(taken))
        output, _ = agree(self.topology, "the shapes of the tower's outputs", run, axes=("tp",))
        join = functools.cache(lambda part: join_shards(part[: len(own)], 0, sizes, group))
        return tree_map_only(Tensor, join, output)


def _run_part(forward: Forward, call: dict[str, Any], count: int) -> tuple[Any, Claim]:
    output = forward(**call)
    tensors = [each for each in tree_leaves(output) if isinstance(each, Tensor)]
    for shape in (tuple(each.shape) for each in tensors if each.shape[:1] != (count,)):
        raise ValueError(f"a shared tower must return a row for each image, but gives {shape} for {count}")
    return output, Claim([{str(place): each[:0] for place, each in enumerate(tensors)}])


def _checked(stacks: dict[str, Tensor]) -> tuple[int, Claim]:
    if len(lengths := {each.shape[:1] for each in stacks.values()}) != 1 or () in lengths:
        shapes = {name: tuple(each.shape) for name, each in stacks.items()}
        raise ValueError(f"a shared tower's tensors must have a row for each image, but they are {shapes}")
    floats = [each for each in stacks.values() if each.is_floating_point()]
    return lengths.pop()[0], Claim([stacks], sketched=floats)
