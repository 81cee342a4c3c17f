"""Cross-entropy of logits that are split by vocabulary and by sequence, without joining them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Shard

from hyper_parallel.core.collectives import join_shards, sum_over_group
from hyper_parallel.core.cuts import chunk_ranges
from hyper_parallel.distributed.common.input_checks import IGNORED, require_classes
from hyper_parallel.distributed.weights.parameters import local_part


def targets_of(labels: Tensor | None, shift_labels: Tensor | None, ignore_index: int = IGNORED) -> Tensor:
    """What each position must predict."""
    if shift_labels is not None:
        return shift_labels
    assert labels is not None
    return F.pad(labels[..., 1:], (0, 1), value=ignore_index)


@torch.compiler.disable
def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | float | None = None,
    ignore_index: int = IGNORED,
    shift_labels: Tensor | None = None,
    *,
    smoothing: float = 0.0,
    **_: Any,
) -> Tensor:
    """transformers' causal-LM loss, for plain logits or a DTensor split on its last two dimensions."""
    targets = targets_of(labels, shift_labels, ignore_index).to(logits.device)
    if targets.shape != logits.shape[:-1]:
        raise ValueError(f"labels has shape {tuple(targets.shape)}, but the logits {tuple(logits.shape)}")
    require_classes(targets, vocab_size, ignore_index)
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    (rows, sequence_group), (columns, vocabulary_group) = own_range(logits, 1), own_range(logits, 2)
    targets = targets[:, rows.start : rows.stop].flatten()
    total = _CrossEntropy.apply(
        local_part(logits).flatten(0, 1),
        targets,
        targets != ignore_index,
        columns,
        vocab_size,
        smoothing,
        vocabulary_group,
    )
    if sequence_group:
        total = sum_over_group(total, sequence_group)
    return (total / torch.as_tensor(count, device=total.device)).float()


def own_range(logits: Tensor, dim: int) -> tuple[range, ProcessGroup | None]:
    if not isinstance(logits, DTensor) or Shard(dim) not in logits.placements:
        return range(logits.shape[dim]), None
    group = logits.device_mesh.get_group(logits.placements.index(Shard(dim)))
    return chunk_ranges(logits.shape[dim], group.size())[group.rank()], group


class _CrossEntropy(torch.autograd.Function):
    """Forward: the counted tokens' sum, from three numbers a token and rank. Backward: no communication."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor,
        counted: Tensor,
        columns: range,
        vocab_size: int,
        smoothing: float,
        group: ProcessGroup | None,
    ) -> Tensor:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        own_softmax = logits.softmax(1, dtype=dtype)
        (tokens,) = (counted & (targets >= columns.start) & (targets < columns.stop)).nonzero(as_tuple=True)
        hits = (tokens, targets[tokens] - columns.start)
        figures = own_softmax.new_zeros(3, len(logits))
        figures[0] = logits.amax(1) - own_softmax.amax(1).log() if columns else -torch.inf
        figures[1, tokens] = logits[hits].to(dtype)
        if smoothing:
            figures[2] = logits.sum(1, dtype=dtype)
        by_rank = join_shards(figures[None], 0, [1] * group.size(), group) if group else figures[None]
        log_total = by_rank[:, 0].logsumexp(0)
        wanted = (1 - smoothing) * by_rank[:, 1].sum(0) + smoothing / vocab_size * by_rank[:, 2].sum(0)
        ctx.save_for_backward(own_softmax, (figures[0] - log_total).exp(), counted, *hits)
        ctx.shares, ctx.dtype = (1 - smoothing, smoothing / vocab_size), logits.dtype
        return (log_total - wanted)[counted].sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        own_softmax, own_mass, counted, *hits = ctx.saved_tensors
        of_target, of_each = ctx.shares
        of_logits = own_softmax * (own_mass * gradient)[:, None]
        if of_each:
            of_logits -= of_each * gradient
        of_logits[tuple(hits)] -= of_target * gradient
        of_logits[~counted] = 0
        return of_logits.to(ctx.dtype), *[None] * 6
