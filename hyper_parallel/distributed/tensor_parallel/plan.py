"""Plans a model's split, style by style. The model is untouched until `attach`, so an error loses nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from hyper_parallel.core.cuts import chunk_ranges, chunk_sizes
from hyper_parallel.distributed.tensor_parallel.blocks import (
    HeadedBlock,
    MlpParts,
    parameters_at,
    part_of,
    rows_by_rank,
)
from hyper_parallel.distributed.tensor_parallel.boundaries import (
    EnterBlock,
    JoinAttentionWeights,
    JoinVocabulary,
    LookUpOwnRows,
    SumRows,
)
from hyper_parallel.distributed.tensor_parallel.heads import deal_heads
from hyper_parallel.distributed.tensor_parallel.linears import (
    input_width,
    is_conv1d,
    is_linear,
    output_dim,
    output_width,
)
from hyper_parallel.distributed.tensor_parallel.regions import Region
from hyper_parallel.distributed.tensor_parallel.slice_boundaries import (
    AcrossHeads,
    EnterLinears,
    ExchangeRows,
    SliceHeadInputs,
)
from hyper_parallel.distributed.tensor_parallel.slices import Ranges, SlicedParts, Slices, linear_of
from hyper_parallel.distributed.tensor_parallel.validation import validate_regions
from hyper_parallel.distributed.weights.local_view import Use
from hyper_parallel.distributed.weights.parameters import SHARED_WORK, WHOLE, Uses, split_use


class TensorParallelPlan:
    """With `sp`, the tokens are cut over the ranks between the blocks. `sums` has the blocks' ends."""

    def __init__(self, mesh: DeviceMesh, sp: bool = False) -> None:
        self._mesh, self._sp = mesh, sp
        self.joins: dict[nn.Module, JoinVocabulary] = {}
        self.sums: dict[nn.Module, nn.Linear] = {}
        # For blocks whose split part begins later than their call: the linears at which it does.
        self.starts: dict[nn.Module, list[nn.Module]] = {}
        # Parts inside a block that join all heads' features: the forward collective, and the width.
        self.exchanges: dict[nn.Module, tuple[str, int]] = {}
        self.look_ups: list[nn.Embedding] = []
        self._rank = mesh.get_local_rank()
        self.uses: Uses = {}
        self._edits: list[Callable[[], None]] = []
        self._regions: list[Region] = []
        self._beyond_rules: str | None = None

    def split_heads(self, block: nn.Module, parts: HeadedBlock) -> None:
        shares = deal_heads(parts.query_heads, parts.key_heads, self._mesh.size())
        own, heads = shares[self._rank], {"query": parts.query_heads, "key": parts.key_heads}
        for name, runs in parts.rows.items():
            rows, length = rows_by_rank(runs, heads, shares), sum(length for _, length in runs)
            for owner, leaf in parameters_at(block, name):
                self._use(owner, leaf, split_use(0, length, rows, self._rank))
        to_output = part_of(block, parts.output, nn.Linear)
        columns = rows_by_rank([("query", to_output.in_features)], heads, shares)
        columns = [(range(0),) if share.idle else each for share, each in zip(shares, columns, strict=True)]
        self._end_block(block, to_output, split_use(1, to_output.in_features, columns, self._rank), own.idle)
        own_heads = [0 if share.idle else len(share.queries) for share in shares]
        self._edits.append(partial(JoinAttentionWeights(self._mesh, own_heads).attach, block))
        self._begin_block(block, parts.shared, by_tokens=self._sp)
        counts = {"query": len(own.queries), "key": len(own.keys)}
        settings = {
            name: getattr(block, name) * counts[kind] // heads[kind] for name, kind in parts.sizes.items()
        }
        if hasattr(block, "num_key_value_groups"):
            settings["num_key_value_groups"] = own.group_size
        self._edits += [partial(setattr, block, name, value) for name, value in settings.items()]
        self._declare(block, to_output, idle=own.idle, by_values=not parts.is_plain, **settings)

    def split_mlp(self, block: nn.Module, parts: MlpParts) -> None:
        """By hidden units."""
        to_output = part_of(block, parts.output, nn.Linear)
        units, children = to_output.in_features, dict(block.named_modules())
        is_fused = parts.fused in children and not any(name in children for name in parts.inputs)
        for name in [parts.fused] if is_fused else parts.inputs:
            width = (linear := part_of(block, name, nn.Linear)).out_features
            if width % units if is_fused else width != units:
                raise ValueError(f"{name} gives {width} features, but {parts.output} takes {units}")
            rows = [
                tuple(range(start + own.start, start + own.stop) for start in range(0, width, units))
                for own in chunk_ranges(units, self._mesh.size())
            ]
            self._use_all(linear, split_use(0, width, rows, self._rank))
        self._end_block(block, to_output, Use(Shard(1)))
        self._begin_block(block, parts.shared, by_tokens=self._sp)
        self._declare(block, to_output, by_values=is_fused)

    def split_sliced(self, block: nn.Module, parts: SlicedParts) -> None:
        """Its edges are at its linears, so the rest of the block may compute on whole tensors."""
        self._use_plain_style("sliced")
        slices = Slices(block, parts, self._mesh.size())
        own = slices.shares[self._rank]
        for part in parts.rows:
            rows = [slices.rows(part, share) for share in slices.shares]
            if part in parts.across:
                self.share_work(norm := part_of(block, part, nn.Module))
                self.exchanges[norm] = "all_reduce", slices.length(part)
                self._edits.append(partial(AcrossHeads(self._mesh, rows, slices.length(part)).attach, norm))
            else:
                self._slice_rows(slices, part, rows, {kind for kind, _ in parts.rows[part]} == {"key"})
        for part in parts.shared:
            for place in parameters_at(block, part):
                self._use(*place, SHARED_WORK)
        for name, linear in zip(parts.inputs, slices.inputs, strict=True):
            if (linear, "weight") not in self.uses:
                raise ValueError(f"{name} has no role; list it under rows or shared")
        output: Any = slices.output
        columns = [(range(0),) if share.idle else slices.columns(share) for share in slices.shares]
        use = split_use(1 - output_dim(output, "weight"), input_width(output), columns, self._rank)
        self._end_block(block, output, use, own.idle)
        self.starts[block] = slices.inputs
        self._edits.append(partial(EnterLinears(self._mesh).attach, slices.inputs, output))
        self._edits += [partial(setattr, *place, value) for place, value in slices.settings(own).items()]
        if parts.head_inputs:
            boundary = SliceHeadInputs(self._mesh, parts.head_inputs, slices.queries, own.queries)
            self._edits.append(partial(boundary.attach, block))
        if parts.heads:
            joining = JoinAttentionWeights(
                self._mesh, [len(each.queries) * (not each.idle) for each in slices.shares]
            )
            # transformers records the weights where they are made, which may be a part of the block.
            for owner in dict.fromkeys([parts.inputs[0].rpartition(".")[0], ""]):
                self._edits.append(partial(joining.attach, block.get_submodule(owner)))

    def split_columns(self, module: nn.Module) -> None:
        """A linear or an embedding by its output features, which come out whole."""
        self._use_plain_style("columns")
        width = output_width(module if isinstance(module, nn.Embedding) else linear_of(module, ""))
        self._shard_outputs(module)
        self._join(module, width)

    def share_with_the_head(self, model: nn.Module, head: nn.Module) -> None:
        """Some models keep the head's bias on its parent too."""
        for owner in model.modules():
            for name, weight in owner.named_parameters(recurse=False):
                if weight is head.bias and head in owner.children():
                    self.uses.setdefault((owner, name), Use(Shard(0)))

    def split_as_laid_out(self, block: nn.Module, dims: dict[str, int | None]) -> None:
        """`dims` has the dimension that is cut of each parameter, or None where all ranks use all of it."""
        parameters = dict(block.named_parameters())
        places = {name: parameters_at(block, name)[0] for name in dims}
        by_columns = [
            owner for name, (owner, _) in places.items() if dims[name] == 1 and isinstance(owner, nn.Linear)
        ]
        if len(by_columns) > 1:
            raise ValueError("several linears are cut by columns, but only one can end the block with a sum")
        summed = next(iter(by_columns), None)
        for name, dim in dims.items():
            if places[name][0] is not summed:
                self._use(*places[name], SHARED_WORK if dim is None else Use(Shard(dim)))
            elif places[name][1] == "bias" and dim is not None:
                raise ValueError(f"{name} is added after the sum, so it can't be cut")
        if self._sp and summed in (None, block):
            raise NotImplementedError("with sp, layouts must describe a block that ends in a sum")
        if summed is block:
            self._end_block(block, summed, Use(Shard(1)), cuts_input=True)
        elif summed is not None:
            self._end_block(block, summed, Use(Shard(1)))
            self._begin_block(block, (), by_tokens=self._sp)
            self._declare(block, summed)
        elif (
            len(widths := {parameters[name].shape[dim] for name, dim in dims.items() if dim is not None}) == 1
        ):
            self._join(block, widths.pop())
        else:
            raise ValueError("without a linear cut by columns, the cut dimensions must be the output's last")

    def split_embedding(self, module: nn.Module) -> None:
        """By vocabulary."""
        embedding = part_of(module, "", nn.Embedding)
        if embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse:
            raise NotImplementedError(
                "an embedding with max_norm, scale_grad_by_freq or sparse can't be split"
            )
        for owner, name in parameters_at(embedding, ""):  # it may have a norm for the rows that it finds
            self._use(owner, name, Use(Shard(0)) if owner is embedding else SHARED_WORK)
        rows = chunk_ranges(embedding.num_embeddings, self._mesh.size())[self._rank]
        self._edits.append(partial(LookUpOwnRows(self._mesh, rows).attach, embedding))
        self.look_ups.append(embedding)
        self._declare(embedding, summed=embedding)

    def split_head(self, module: nn.Module) -> None:
        """By vocabulary; the logits come out whole."""
        head = part_of(module, "", nn.Linear)
        self._use_all(head, Use(Shard(0)))
        self._join(head, head.out_features)

    def share_work(self, module: nn.Module) -> None:
        """Every rank holds all of `module` and runs it on other inputs."""
        self._use_all(module, SHARED_WORK)

    def keep_whole(self, module: nn.Module) -> None:
        """For a part of a layer: its parameters that have no other role are replicated."""
        for place in parameters_at(module, ""):
            self.uses.setdefault(place, self._between_blocks)

    def validate(self, model: nn.Module) -> None:
        """Runs each split module under the layout rules. Takes the unsplit model."""
        if self._beyond_rules:
            raise NotImplementedError(f"validate can't follow the style {self._beyond_rules}")
        validate_regions(model, self._regions, self._mesh)

    def attach(self) -> None:
        """Comes after the parameters are distributed by `uses`."""
        for edit in self._edits:
            edit()

    @property
    def _between_blocks(self) -> Use:
        return SHARED_WORK if self._sp else WHOLE

    def _use_plain_style(self, style: str) -> None:
        """For those that know neither sp nor the layout rules."""
        if self._sp:
            raise NotImplementedError(f"sp can't cut the sequence around the style {style}")
        self._beyond_rules = style

    def _slice_rows(self, slices: Slices, part: str, rows: list[Ranges], is_small: bool) -> None:
        cuts = list(slices.cuts(part))
        uses = [split_use(cut.dim, cut.length, rows, self._rank) for cut in cuts]
        module, length = cuts[0].owner, slices.length(part)
        # Rather than stay whole on every rank, a large linear is cut evenly and its products are exchanged.
        if is_linear(module) and not is_small and any(use.ranges for use in uses):
            self._shard_outputs(module)
            self.exchanges[module] = "all_gather", length
            exchange = ExchangeRows(self._mesh, chunk_sizes(length, self._mesh.size()), rows[self._rank])
            self._edits.append(partial(exchange.attach, module))
            return
        for cut, use in zip(cuts, uses, strict=True):
            self._use(cut.owner, cut.name, use)
        if is_conv1d(module):
            self._edits.append(partial(setattr, module, "nf", sum(map(len, rows[self._rank]))))

    def _shard_outputs(self, module: nn.Module) -> None:
        for owner, name in parameters_at(module, ""):
            self._use(owner, name, Use(Shard(output_dim(owner, name))))
        if is_conv1d(module):
            own = chunk_sizes(output_width(module), self._mesh.size())[self._rank]
            self._edits.append(partial(setattr, module, "nf", own))

    def _declare(
        self,
        block: nn.Module,
        summed: nn.Module | None,
        idle: bool = False,
        by_values: bool = False,
        **settings: Any,
    ) -> None:
        uses = {place: self.uses[place] for place in parameters_at(block, "")}
        self._regions.append(Region(block, summed, uses, settings, idle, by_values))

    def _use_all(self, module: nn.Module, use: Use) -> None:
        for owner, name in parameters_at(module, ""):
            self._use(owner, name, use)

    def _use(self, owner: nn.Module, name: str, use: Use) -> None:
        if (owner, name) in self.uses:
            raise ValueError(f"the {name} of a {type(owner).__name__} is given two roles")
        self.uses[owner, name] = use

    def _join(self, module: nn.Module, width: int) -> None:
        self._begin_block(module, shared=())
        self.joins[module] = JoinVocabulary(self._mesh, chunk_sizes(width, self._mesh.size()))
        self._edits.append(partial(self.joins[module].attach, module))
        self._declare(module, summed=None)

    def _begin_block(self, block: nn.Module, shared: Sequence[str], by_tokens: bool = False) -> None:
        for name in shared:
            for place in parameters_at(block, name):
                self._use(*place, SHARED_WORK)
        # Left as a plain replica, such a parameter would keep only this rank's part of its gradient.
        for fqn in dict(block.named_parameters()):
            owner, _, name = fqn.rpartition(".")
            if (block.get_submodule(owner), name) not in self.uses:
                raise ValueError(
                    f"{fqn} has no role; if it acts on every head or unit alike, list it under shared"
                )
        self._edits.append(partial(EnterBlock(self._mesh, by_tokens).attach, block))

    def _end_block(
        self, block: nn.Module, linear: nn.Linear, weight: Use, idle: bool = False, cuts_input: bool = False
    ) -> None:
        self._use(linear, "weight", weight)
        if linear.bias is not None:
            self._use(linear, "bias", self._between_blocks)
        self.sums[block] = linear
        boundary = SumRows(self._mesh, drop_input=idle, by_tokens=self._sp, cuts_input=cuts_input)
        self._edits.append(partial(boundary.attach, block, linear))
