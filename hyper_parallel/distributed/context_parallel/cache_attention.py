"""All ranks ask the same queries of their own share of a cache, and merge the answers exactly."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.direct import from_each_rank
from hyper_parallel.distributed.context_parallel.cache import SequenceShardInfo
from hyper_parallel.distributed.context_parallel.masks import Mask

# Scores exist for this many queries at a time.
_TILE = 256


def attend_to_shards(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    info: SequenceShardInfo,
    group: ProcessGroup | None,
    *,
    scaling: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Tensors are (batch, heads, tokens, head size). The queries are the sequence's last tokens."""
    dtype, held = torch.promote_types(query.dtype, torch.float32), info.positions
    key, value = (each[:, :, None, : len(held)].to(dtype) for each in (key, value))
    grouped, answers = query.unflatten(1, (key.shape[1], -1)).to(dtype), []
    with torch.autocast(query.device.type, enabled=False):
        for start in range(0, query.shape[2], _TILE):
            tile = range(query.shape[2])[start : start + _TILE]
            # Heads that share keys are one long run of queries, so that no key is copied.
            asking = grouped[..., tile.start : tile.stop, :]
            scores = (asking.flatten(2, 3) @ key[:, :, 0].mT).mul_(scaling).unflatten(2, asking.shape[2:4])
            if softcap is not None:
                scores = (scores / softcap).tanh() * softcap
            scores += mask.of_new(tile, range(info.length), dtype)[:, None, ..., held.start :: held.step]
            log_total = scores.logsumexp(-1, keepdim=True)  # minus infinity where this rank has no key to see
            weights = (scores - log_total.clamp(min=torch.finfo(dtype).min)).exp_()
            output = (weights.flatten(2, 3) @ value[:, :, 0]).unflatten(2, asking.shape[2:4])
            answers.append(torch.cat([output, log_total], -1).flatten(1, 2))
        own = torch.cat(answers, 2)
        outputs, log_totals = torch.stack(from_each_rank(own, group) if group else [own]).tensor_split(
            [-1], -1
        )
        log_total = log_totals.logsumexp(0).clamp(min=torch.finfo(dtype).min)
        if sinks is not None:
            log_total = log_total.logaddexp(sinks.to(dtype)[:, None, None])
        return (outputs * (log_totals - log_total).exp()).sum(0).to(query.dtype)
