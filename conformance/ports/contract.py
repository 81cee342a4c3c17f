"""What the judge asks of a port. Free of torch at run time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conformance.findings import Skip

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.distributed.device_mesh import DeviceMesh
    from torch.optim import Optimizer


@dataclass(frozen=True)
class TrainingBatch:
    """This rank's rows of one batch.

    `loss(model(**inputs))` is the loss to minimise. For a language model, that is the cross-entropy of each
    position's logits with its class in `targets` (-100 for none; not to be shifted), summed, times `scale`.
    """

    inputs: dict[str, Any]
    targets: Tensor | None
    scale: float
    loss: Callable[[Any], Tensor]


class Port:
    """A port that does more than a function `(model, mesh) -> module` can. Override only what you need."""

    def build(self, model: nn.Module, mesh: DeviceMesh) -> nn.Module:
        """Returns the parallel form of `model`, a private copy of the reference. Runs on every rank.

        `ep`, `sp` and `encoder_cp` come as keywords when the mesh sets them. NotImplementedError refuses
        the case.
        """
        raise TypeError(f"{type(self).__name__} must override build(model, mesh) or from_checkpoint")

    def from_checkpoint(self, folder: Path, mesh: DeviceMesh) -> nn.Module:
        """Takes the place of `build`, for a port that loads what `save_pretrained` wrote."""
        raise Skip("the port has no from_checkpoint method")

    def rescaled_weights(self, model: nn.Module) -> Mapping[str, float]:
        """The factor for each parameter of `model` that holds a multiple of the reference's values."""
        return {}

    def train_step(self, model: nn.Module, batches: Sequence[TrainingBatch]) -> None:
        """Accumulates the gradients of the batches' losses."""
        for batch in batches:
            batch.loss(model(**batch.inputs)).backward()

    def sync_gradients(self, model: nn.Module) -> None:
        """Runs after a step's last backward pass."""

    def clip_gradients(self, model: nn.Module, max_norm: float) -> Tensor | float:
        """Scales the gradients down to a total 2-norm of `max_norm`, and returns the norm that they had."""
        raise Skip("the port has no clip_gradients method")

    def generate(self, model: nn.Module, **arguments: Any) -> Any:
        """Takes the arguments of transformers' `generate`, and returns what that does, or only the tokens."""
        for owner in (model, getattr(model, "module", None)):
            if generate := getattr(owner, "generate", None):
                return generate(**arguments)
        raise Skip("the port's model has no generate method")

    def save(self, model: nn.Module, optimizer: Optimizer, folder: Path) -> None:
        """Writes the training state. All ranks get the same empty folder."""
        raise Skip("the port has no save method")

    def load(self, model: nn.Module, optimizer: Optimizer, folder: Path) -> None:
        """Reads what `save` wrote, into a newly built model and its optimizer."""
        raise Skip("the port has no load method")

    def mesh_to_resume_on(self, mesh: str) -> str:
        """Another mesh, of any size, that loads what `mesh` saves and saves what it loads: "tp=4"."""
        raise Skip("the port has no mesh_to_resume_on method")

    def checkpoint_promises(self) -> Collection[str]:
        """Which of these hold.

        "detects_damage": with a file truncated or missing, `load` raises on every rank and changes nothing.
        "survives_a_kill": `save` may get a folder with a checkpoint, which still loads if the save is killed.
        "reads_own_shards": `build_from_folder`'s read calls take in the weights that the rank keeps, no more.
        """
        return ()

    def build_from_folder(self, folder: Path, mesh: DeviceMesh) -> nn.Module:
        """Gives what `build` does, and takes the same keywords, but from a folder of plain transformers."""
        raise Skip("the port has no build_from_folder method")

    def export_to_folder(self, model: nn.Module, folder: Path) -> None:
        """Writes what plain transformers loads. All ranks get the same empty folder."""
        raise Skip("the port has no export_to_folder method")


def hooks_of(port: Port) -> frozenset[str]:
    """The methods that `port` overrides."""
    methods = {name: method for name, method in vars(Port).items() if callable(method)}
    return frozenset(
        name
        for name, method in methods.items()
        if getattr(getattr(port, name), "__func__", None) is not method
    )
