"""Plans a model's split, style by style. The model is untouched until `attach`, so an error loses nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from hyper_parallel.core.cuts import chunk_ranges, chunk_sizes
from hyper_parallel.distributed.local_view import Use
from hyper_parallel.distributed.parameters import SHARED_WORK, WHOLE, Uses, split_use
from hyper_parallel.distributed.tensor_parallel.boundaries import (
    EnterBlock,
    JoinVocabulary,
    LookUpOwnRows,
    SumRows,
)
from hyper_parallel.distributed.tensor_parallel.heads import deal_heads
from hyper_parallel.distributed.tensor_parallel.regions import Region
from hyper_parallel.distributed.tensor_parallel.validation import validate_regions

Kind = TypeVar("Kind", bound=nn.Module)


class MlpParts(NamedTuple):
    """`shared` names the parts that act on each hidden unit alike."""

    inputs: Sequence[str]
    output: str
    shared: Sequence[str]


class TensorParallelPlan:
    """With `sp`, the tokens are cut over the ranks between the blocks."""

    def __init__(self, mesh: DeviceMesh, sp: bool = False) -> None:
        self._mesh, self._sp = mesh, sp
        self.joins: dict[nn.Module, JoinVocabulary] = {}
        self._rank = mesh.get_local_rank()
        self.uses: Uses = {}
        self._edits: list[Callable[[], None]] = []
        self._regions: list[Region] = []

    def split_attention(
        self, block: nn.Module, *, query: str, key: str, value: str, output: str, shared: Sequence[str]
    ) -> None:
        """By heads. `shared` names the parts that act on each head alike, such as q/k norms."""
        to_query, to_key, to_value, to_output = (
            _part(block, name, nn.Linear) for name in (query, key, value, output)
        )
        head_dim = getattr(block, "head_dim", None)
        if not isinstance(head_dim, int) or not hasattr(block, "num_key_value_groups"):
            raise ValueError(f"{type(block).__name__} lacks head_dim or num_key_value_groups")
        if (to_output.in_features, to_value.out_features) != (to_query.out_features, to_key.out_features):
            raise ValueError(f"the widths of {query} and {output}, or of {key} and {value}, differ")
        shares = deal_heads(
            to_query.out_features // head_dim, to_key.out_features // head_dim, self._mesh.size()
        )
        queries = [_rows_of(share.queries, head_dim) for share in shares]
        keys = [_rows_of(share.keys, head_dim) for share in shares]
        outputs = [(range(0),) if share.idle else rows for share, rows in zip(shares, queries, strict=True)]
        for linear, rows in ((to_query, queries), (to_key, keys), (to_value, keys)):
            self._use_all(linear, split_use(0, linear.out_features, rows, self._rank))
        own = shares[self._rank]
        self._end_block(to_output, split_use(1, to_output.in_features, outputs, self._rank), idle=own.idle)
        self._begin_block(block, shared, by_tokens=self._sp)
        self._edits.append(partial(setattr, block, "num_key_value_groups", own.group_size))
        self._declare(block, to_output, idle=own.idle, num_key_value_groups=own.group_size)

    def split_mlp(self, block: nn.Module, parts: MlpParts) -> None:
        """By hidden units."""
        inputs, output, shared = parts
        to_output = _part(block, output, nn.Linear)
        for name in inputs:
            linear = _part(block, name, nn.Linear)
            if linear.out_features != to_output.in_features:
                raise ValueError(
                    f"{name} gives {linear.out_features} features, but {output} takes {to_output.in_features}"
                )
            self._use_all(linear, Use(Shard(0)))
        self._end_block(to_output, Use(Shard(1)))
        self._begin_block(block, shared, by_tokens=self._sp)
        self._declare(block, to_output)

    def split_embedding(self, module: nn.Module) -> None:
        """By vocabulary."""
        embedding = _part(module, "", nn.Embedding)
        if embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse:
            raise NotImplementedError(
                "an embedding with max_norm, scale_grad_by_freq or sparse can't be split"
            )
        self._use_all(embedding, Use(Shard(0)))
        rows = chunk_ranges(embedding.num_embeddings, self._mesh.size())[self._rank]
        self._edits.append(partial(LookUpOwnRows(self._mesh, rows).attach, embedding))
        self._declare(embedding, summed=embedding)

    def split_head(self, module: nn.Module) -> None:
        """By vocabulary; the logits come out whole."""
        head = _part(module, "", nn.Linear)
        self._use_all(head, Use(Shard(0)))
        self._begin_block(head, shared=())
        self.joins[head] = JoinVocabulary(self._mesh, chunk_sizes(head.out_features, self._mesh.size()))
        self._edits.append(partial(self.joins[head].attach, head))
        self._declare(head, summed=None)

    def share_work(self, module: nn.Module) -> None:
        """Every rank holds all of `module` and runs it on other inputs."""
        self._use_all(module, SHARED_WORK)

    def keep_whole(self, module: nn.Module) -> None:
        """For a part of a layer: its parameters that have no other role are replicated."""
        for owner in module.modules():
            for name, _ in owner.named_parameters(recurse=False):
                self.uses.setdefault((owner, name), self._between_blocks)

    def validate(self, model: nn.Module) -> None:
        """Runs each split module under the layout rules. Takes the unsplit model."""
        validate_regions(model, self._regions, self._mesh)

    def attach(self) -> None:
        """Comes after the parameters are distributed by `uses`."""
        for edit in self._edits:
            edit()

    @property
    def _between_blocks(self) -> Use:
        return SHARED_WORK if self._sp else WHOLE

    def _declare(
        self, block: nn.Module, summed: nn.Module | None, idle: bool = False, **settings: Any
    ) -> None:
        owners = set(block.modules())
        uses = {(owner, name): use for (owner, name), use in self.uses.items() if owner in owners}
        self._regions.append(Region(block, summed, uses, settings, idle))

    def _use_all(self, module: nn.Module, use: Use) -> None:
        for owner in module.modules():
            for name, _ in owner.named_parameters(recurse=False):
                self._use(owner, name, use)

    def _use(self, owner: nn.Module, name: str, use: Use) -> None:
        if (owner, name) in self.uses:
            raise ValueError(f"the {name} of a {type(owner).__name__} is given two roles")
        self.uses[owner, name] = use

    def _begin_block(self, block: nn.Module, shared: Sequence[str], by_tokens: bool = False) -> None:
        for name in shared:
            self.share_work(_part(block, name, nn.Module))
        # Left as a plain replica, such a parameter would keep only this rank's part of its gradient.
        for fqn in dict(block.named_parameters()):
            owner, _, name = fqn.rpartition(".")
            if (block.get_submodule(owner), name) not in self.uses:
                raise ValueError(
                    f"{fqn} has no role; if it acts on every head or unit alike, list it under shared"
                )
        self._edits.append(partial(EnterBlock(self._mesh, by_tokens).attach, block))

    def _end_block(self, linear: nn.Linear, weight: Use, idle: bool = False) -> None:
        self._use(linear, "weight", weight)
        if linear.bias is not None:
            self._use(linear, "bias", self._between_blocks)
        self._edits.append(partial(SumRows(self._mesh, drop_input=idle, by_tokens=self._sp).attach, linear))


def _part(block: nn.Module, name: str, kind: type[Kind]) -> Kind:
    parts = dict(block.named_modules())
    if name not in parts:
        raise ValueError(f"it has no part {name!r}, only {', '.join(filter(None, parts))}")
    part = parts[name]
    if not isinstance(part, kind):
        raise ValueError(f"{name or 'it'} is a {type(part).__name__}, not a {kind.__name__}")
    return part


def _rows_of(heads: Sequence[int], head_dim: int) -> tuple[range, ...]:
    """The heads' rows in a projection, neighbours joined."""
    rows: list[range] = []
    for head in heads:
        start = rows.pop().start if rows and rows[-1].stop == head * head_dim else head * head_dim
        rows.append(range(start, (head + 1) * head_dim))
    return tuple(rows)
