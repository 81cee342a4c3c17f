"""Hooks at the edges of a split module: where whole activations become parts, and whole again."""

import inspect
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core.collectives import (
    fan_out,
    join_shards,
    own_shard,
    share_shards,
    sum_over_group,
    sum_to_shards,
)
from hyper_parallel.core.cuts import chunk_sizes, padded
from hyper_parallel.distributed.common.input_checks import require_known_ids
from hyper_parallel.distributed.common.wrapping import (
    COMPUTES_OTHERWISE,
    Forward,
    as_keywords,
    wrap_forward,
)
from hyper_parallel.distributed.tensor_parallel.linears import is_conv1d

_WRITTEN_ENTRY, _WRITTEN_SUM = "_hyper_parallel_entry", "_hyper_parallel_sum"
_BOUNDARIES = "_hyper_parallel_boundaries"
Boundary = TypeVar("Boundary")


def note_boundary(module: nn.Module, boundary: object) -> None:
    """An adapter on the module will need the same."""
    vars(module).setdefault(_BOUNDARIES, {})[type(boundary)] = boundary


def boundary_of(module: nn.Module, kind: type[Boundary]) -> Boundary | None:
    return vars(module).get(_BOUNDARIES, {}).get(kind)


def share_boundaries(module: nn.Module, stand_in: nn.Module) -> None:
    """For a module that computes by calling `module`."""
    vars(stand_in)[_BOUNDARIES] = vars(module).get(_BOUNDARIES, {})


@dataclass
class EnterBlock:
    """Every rank reads the block's whole inputs, for a part of the work.

    With `by_tokens`, the first input arrives cut by tokens.
    """

    mesh: DeviceMesh
    by_tokens: bool = False

    def attach(self, module: nn.Module) -> None:
        note_boundary(module, self)
        # Cut tokens are joined outside, since cp's wrapper of an attention block must see them joined.
        if (
            getattr(module, "enters_tp", False)
            and not self.by_tokens
            and not hasattr(module, COMPUTES_OTHERWISE)
        ):
            vars(module)[_WRITTEN_ENTRY] = self
            return
        # Not a hook: one that the user adds later would run after it, and get a part of its gradient.
        wrap_forward(module, self._enter)

    def _enter(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self.by_tokens:
            return forward(*self._shared(args), **{name: self._shared(each) for name, each in kwargs.items()})
        first = next(iter(inspect.signature(forward).parameters))
        others = as_keywords(forward, args, kwargs)
        tokens = share_shards(others.pop(first), -2, self.mesh.get_group())
        return forward(tokens, **{name: self._shared(each) for name, each in others.items()})

    def _shared(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._shared, value))
        is_tracked = isinstance(value, Tensor) and value.requires_grad
        return fan_out(value, self.mesh.get_group()) if is_tracked else value


@dataclass
class SumRows:
    """Ends a block: sums the ranks' products, then adds the bias, once. `by_tokens` cuts the sum."""

    mesh: DeviceMesh
    drop_input: bool = False
    by_tokens: bool = False
    # For a linear that is a block of its own, and so gets its input whole.
    cuts_input: bool = False
    _bias: list[Tensor | None] = field(default_factory=list)
    _has_run: bool = False

    def attach(self, block: nn.Module, linear: nn.Module) -> None:
        note_boundary(linear, self)
        linear.register_forward_pre_hook(self._before)
        is_written = any(getattr(block, name, None) is linear for name in getattr(block, "sums_over_tp", ()))
        if is_written and not hasattr(block, COMPUTES_OTHERWISE):
            vars(linear)[_WRITTEN_SUM] = self
        else:
            linear.register_forward_hook(self._after, prepend=True)
        if hasattr(block, COMPUTES_OTHERWISE) and block is not linear:
            wrap_forward(block, partial(self._require_the_sum, type(block).__name__))

    def sum_in_the_call(self, linear: nn.Module) -> None:
        """Once a wrapper hides `linear`, a generated class would no longer find its sum."""
        if vars(linear).pop(_WRITTEN_SUM, None):
            linear.register_forward_hook(self._after, prepend=True)

    def _require_the_sum(self, block: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self._has_run = False
        output = forward(*args, **kwargs)
        if not self._has_run:
            raise RuntimeError(
                f"the local_compute_fn of a {block} never called its output linear, which sums over tp; "
                "call the module's parts, and don't compute with their weights"
            )
        return output

    def _before(self, linear: nn.Linear, args: tuple[Tensor]) -> tuple[Tensor]:
        self._has_run = True
        self._bias[:] = [linear.bias]
        if linear.bias is not None:
            # The local view, which ends with this call. Conv1D can't do without a bias.
            vars(linear)["bias"] = torch.zeros_like(linear.bias) if is_conv1d(linear) else None
        if self.cuts_input:
            sizes = chunk_sizes(linear.in_features, self.mesh.size())
            return (own_shard(args[0], -1, sizes, self.mesh.get_group()),)
        return (args[0][..., :0],) if self.drop_input else args

    def _after(self, linear: nn.Linear, args: Any, part: Tensor) -> Tensor:
        group, bias = self.mesh.get_group(), self._bias.pop()
        if self.by_tokens:
            length = part.shape[-2] + -part.shape[-2] % group.size()
            total = sum_to_shards(padded(part, length, -2), -2, group)
        else:
            total = sum_over_group(part, group)
        return total if bias is None else total + bias.to(total.dtype)


def enter_tp(block: nn.Module, *inputs: Any) -> Any:
    """`EnterBlock`, for a generated class with `enters_tp`. Forward: nothing. Backward: an all-reduce."""
    boundary = vars(block).get(_WRITTEN_ENTRY)
    shared = boundary._shared(inputs) if boundary else inputs
    return shared if len(shared) > 1 else shared[0]


def sum_over_tp(linear: nn.Linear, inputs: Tensor) -> Tensor:
    """`SumRows`, for a linear that a generated class lists in `sums_over_tp`. Forward: an all-reduce."""
    boundary, product = getattr(linear, _WRITTEN_SUM, None), linear(inputs)
    return boundary._after(linear, inputs, product) if boundary else product


@dataclass
class JoinVocabulary:
    """Makes whole logits of the ranks' slices."""

    mesh: DeviceMesh
    sizes: list[int]
    is_on: bool = True

    def attach(self, head: nn.Module) -> None:
        note_boundary(head, self)
        head.register_forward_hook(self._after, prepend=True)

    def _after(self, head: nn.Module, args: Any, logits: Tensor) -> Tensor:
        return join_shards(logits, -1, self.sizes, self.mesh.get_group()) if self.is_on else logits


@dataclass
class JoinAttentionWeights:
    """For `output_attentions`. `heads` are the ranks' counts, with 0 for an idle one."""

    mesh: DeviceMesh
    heads: list[int]

    def attach(self, block: nn.Module) -> None:
        wrap_forward(block, partial(self._run, getattr(block, "config", None)))

    def _run(self, config: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        is_asked = kwargs.get("output_attentions", getattr(config, "output_attentions", False))
        if not is_asked or not isinstance(output, tuple) or getattr(output[-1], "ndim", 0) != 4:
            return output
        if output[-1].shape[1] != max(self.heads[self.mesh.get_local_rank()], 1):  # a part has joined them
            return output
        own = output[-1][:, : self.heads[self.mesh.get_local_rank()]]
        return *output[:-1], join_shards(own, 1, self.heads, self.mesh.get_group())


@dataclass
class LookUpOwnRows:
    """Each rank embeds the ids in its own rows and gives zeros for the others; the sum is the embedding."""

    mesh: DeviceMesh
    rows: range
    _foreign: list[Tensor] = field(default_factory=list)

    def attach(self, embedding: nn.Embedding) -> None:
        note_boundary(embedding, self)
        padding = embedding.padding_idx
        embedding.padding_idx = (
            self.rows.index(padding) if padding is not None and padding in self.rows else None
        )
        embedding.register_forward_pre_hook(self._before)
        embedding.register_forward_hook(self._after, prepend=True)

    def _before(self, embedding: nn.Embedding, args: tuple[Tensor]) -> tuple[Tensor]:
        (ids,) = args
        require_known_ids(ids, embedding.num_embeddings)
        if not self.rows:  # a row to look up, which keeps the empty shard in the graph
            vars(embedding)["weight"] = embedding.weight.sum(0, keepdim=True)
        foreign = (ids < self.rows.start) | (ids >= self.rows.stop)
        self._foreign[:] = [foreign]
        return ((ids - self.rows.start).masked_fill(foreign, 0),)

    def _after(self, embedding: nn.Embedding, args: Any, vectors: Tensor) -> Tensor:
        own = vectors.masked_fill(self._foreign.pop().unsqueeze(-1), 0)
        return sum_over_group(own, self.mesh.get_group())
