"""What the judge asks of a port. Free of torch at run time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from conformance.findings import Skip

if TYPE_CHECKING:
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh


class Port:
    """A port that does more than a function `(model, mesh) -> module` can. Override only what you need."""

    def build(self, model: nn.Module, mesh: DeviceMesh) -> nn.Module:
        """Returns the parallel form of `model`, a private copy of the reference. Runs on every rank.

        `ep`, `sp` and `encoder_cp` come as keywords when the mesh sets them. NotImplementedError refuses
        the case.
        """
        raise TypeError(f"{type(self).__name__} must override build(model, mesh)")

    def generate(self, model: nn.Module, **arguments: Any) -> Any:
        """Takes the arguments of transformers' `generate`, and returns what that does, or only the tokens."""
        for owner in (model, getattr(model, "module", None)):
            if generate := getattr(owner, "generate", None):
                return generate(**arguments)
        raise Skip("the port's model has no generate method")
