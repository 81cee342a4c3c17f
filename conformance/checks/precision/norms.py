"""Finds a norm that computes its statistics in bfloat16. That adds less than a rounding step to an element.

But it adds the same relative error to a whole row, where rounding the results gives each element its own.
"""

import torch
from torch import Tensor

# Independent errors give 1, give or take 0.25 at our fewest rows. Shared ones give about half a row's length.
MOST_SHARED = 4
# A norm that stays in float32 has common factors too. One rounding to bfloat16 makes them three times this.
_NEGLIGIBLE = torch.finfo(torch.bfloat16).eps / 16


def shared_error(found: Tensor, exact: Tensor) -> float:
    """The variance of the rows' common factors, over what the scatter within the rows would explain."""
    exact = exact.double().reshape(-1, width := exact.shape[-1])
    errors, sizes = (found.double().reshape(exact.shape) - exact) * exact.sign(), exact.abs()
    totals = sizes.sum(1).clamp(min=1e-300)
    factors = errors.sum(1) / totals
    scatter = (errors - factors[:, None] * sizes).square().sum(1) / totals**2 * width / max(1, width - 1)
    is_negligible = factors.square().mean().sqrt() < _NEGLIGIBLE
    return 0.0 if is_negligible else float(factors.square().sum() / scatter.sum())
