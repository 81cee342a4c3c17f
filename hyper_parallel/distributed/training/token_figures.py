"""Each token's log-probability, entropy and rank, from logits that may be split and are never joined."""

import torch
from torch import Tensor

from hyper_parallel.core.collectives import join_shards
from hyper_parallel.core.cuts import chunk_sizes
from hyper_parallel.distributed.common.input_checks import IGNORED, require_classes
from hyper_parallel.distributed.training.split_loss import own_range
from hyper_parallel.distributed.weights.parameters import local_part


def token_figures(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' log-probabilities, the entropies, and whether a target is the argmax. 0 where ignored.

    All are whole, of shape (rows, length), and the first two have gradients.
    """
    require_classes(targets, logits.shape[2])
    (tokens, sequence_group), (columns, vocabulary_group) = own_range(logits, 1), own_range(logits, 2)
    figures = _of_own_columns(local_part(logits), targets[:, tokens.start : tokens.stop], columns)[None]
    if vocabulary_group:
        figures = join_shards(figures, 0, [1] * vocabulary_group.size(), vocabulary_group)
    if sequence_group:
        figures = join_shards(figures, 3, chunk_sizes(logits.shape[1], sequence_group.size()), sequence_group)
    log_totals, means, of_targets, highest, is_best = figures.unbind(1)
    log_total, is_ignored = log_totals.logsumexp(0), targets == IGNORED
    entropy = log_total - ((log_totals - log_total).exp() * means).sum(0)
    is_top = is_best.gather(0, highest.argmax(0, keepdim=True))[0].bool()
    log_probs = of_targets.sum(0) - log_total
    return log_probs.masked_fill(is_ignored, 0), entropy.masked_fill(is_ignored, 0), is_top & ~is_ignored


def _of_own_columns(logits: Tensor, targets: Tensor, columns: range) -> Tensor:
    """For each token: log-sum-exp, expected logit, target's logit, highest, and if that is the target."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if not columns:
        zero = logits.sum(2)
        nothing = torch.full_like(zero, -torch.inf)
        return torch.stack([nothing, zero, zero, nothing, zero])
    places = targets.long() - columns.start
    is_own = (places >= 0) & (places < len(columns))
    of_target = logits.gather(2, places.clamp(0, len(columns) - 1)[..., None])[..., 0].where(is_own, 0)
    highest, best = logits.detach().max(2)
    mean = (logits.softmax(2) * logits).sum(2)
    return torch.stack([logits.logsumexp(2), mean, of_target, highest, (best == places).to(logits.dtype)])
