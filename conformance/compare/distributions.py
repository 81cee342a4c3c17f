"""Whether drawn tokens, and the scores that they were drawn from, fit the reference's distribution."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.compare.bounds import Expected

# How often a right port may fail by chance, for each token that it can draw.
_BAD_LUCK = 1e-10


@dataclass(frozen=True)
class Filters:
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self).items())


def distribution_problem(
    logits: Expected, prompt: Tensor, filters: Filters, drawn: Tensor, scores: Tensor | None
) -> str | None:
    """For one prompt's `logits`, and many tokens drawn after it. `scores` are the port's, if any."""
    least, most = _probability_range(logits, prompt, filters)
    if ((drawn < 0) | (drawn >= len(most))).any():
        return "it draws a token outside the vocabulary"
    if scores is not None and scores.shape == most.shape:
        found = scores.double().softmax(0)
        for token in (~((least <= found) & (found <= most))).nonzero().flatten().tolist():
            return f"its scores give token {token} a probability of {found[token]:.4g}, not {most[token]:.4g}"
    shares = torch.bincount(drawn, minlength=len(most)).double() / len(drawn)
    nearest = shares.clamp(least, most)
    # Chernoff's bound on a binomial count.
    surprise = len(drawn) * sum(
        torch.xlogy(seen, seen) - torch.xlogy(seen, due)
        for seen, due in ((shares, nearest), (1 - shares, 1 - nearest))
    )
    for token in torch.as_tensor(surprise > math.log(2 / _BAD_LUCK)).nonzero().flatten().tolist():
        count = round(float(shares[token]) * len(drawn))
        return f"it draws {token} {count} times in {len(drawn)}, at a probability of {nearest[token]:.3g}"
    return None


def _probability_range(logits: Expected, prompt: Tensor, filters: Filters) -> tuple[Tensor, Tensor]:
    """What a right port may give each token. At the edge of a filter, rounding may let one in or not."""
    scores, seen = logits.value.flatten().clone(), prompt.flatten().unique()
    penalty = filters.repetition_penalty
    scores[seen] = torch.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    scores /= filters.temperature
    # Of the difference of two scores. They are filtered in float32.
    slack = 2 * logits.bound * penalty / filters.temperature + 64 * torch.finfo(torch.float32).eps
    factor, top = math.exp(min(slack, 100)), scores.topk(filters.top_k + 1).values
    (candidates,) = (scores >= top[-2] - slack).nonzero(as_tuple=True)
    own = scores[candidates]
    weights, is_sure = (own - top[0]).exp(), own > top[-1] + slack
    surely_ahead = ((own > own[:, None] + slack) * weights).sum(1) / weights.sum() / factor
    maybe_ahead = ((own >= own[:, None] - slack) * weights).sum(1) - weights
    may_stay = surely_ahead < filters.top_p
    stays = is_sure & (maybe_ahead * factor < filters.top_p * weights[is_sure].sum())
    least, most = torch.zeros_like(scores), torch.zeros_like(scores)
    least[candidates] = stays * weights / weights[may_stay].sum() / factor
    most[candidates] = (may_stay * weights / (weights[stays].sum() + ~stays * weights) * factor).clamp(max=1)
    return least, most
