"""RMSNorm through torch's own op."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.Module):
    """For a source that multiplies by its weight, or by 1 plus that. `eps` is by default the source's."""

    def __init__(self, module: Any, eps: float | None = None) -> None:
        super().__init__()
        own_eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if [name for name, _ in module.named_parameters()] != ["weight"] or not isinstance(own_eps, float):
            raise ValueError(f"{type(module).__name__} is no RMSNorm with an epsilon and a weight alone")
        if eps is not None and (type(eps) not in (int, float) or not eps >= 0):
            raise ValueError(f"eps={eps!r} is no number of 0 or more")
        self.weight, self.eps = module.weight, own_eps if eps is None else eps
        self.offset = _offset_of(module, own_eps)

    def forward(self, hidden_states: Tensor) -> Tensor:
        wide = torch.promote_types(hidden_states.dtype, torch.float32)
        weight = self.weight.to(wide) + self.offset if self.offset else self.weight.to(wide)
        return F.rms_norm(hidden_states.to(wide), weight.shape, weight, self.eps).to(hidden_states.dtype)


@torch.no_grad()
def _offset_of(module: Any, eps: float) -> float:
    """By running the source on numbers of our own, which works on the meta device too."""
    size = module.weight.shape[-1]
    weight = torch.linspace(0.5, 2, size, dtype=torch.float32, device="cpu")
    inputs = torch.stack([weight.flip(0), weight.square()])
    try:
        found = torch.func.functional_call(module, {"weight": weight}, (inputs,))
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{type(module).__name__} is no RMSNorm of one input: {error}") from None
    for offset in (0.0, 1.0):
        if found.allclose(F.rms_norm(inputs, (size,), weight + offset, eps), 1e-4):
            return offset
    raise ValueError(f"{type(module).__name__} computes something else than RMSNorm over its last dimension")
