"""What the judge asks of a port. Free of torch at run time."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from conformance.findings import Skip
from conformance.plan.meshes import AXES
from conformance.ports.declaration import Axes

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


@dataclass(frozen=True)
class OptimizerSettings:
    """For a port that takes its own optimizer steps: SGD, after clipping to a total 2-norm of `max_norm`.

    Not Adam, which would hide a constant factor in the gradients.
    """

    learning_rate: float = 0.05
    momentum: float = 0.5
    max_norm: float | None = None

    def sgd(self, parameters: Iterable[Any]) -> Optimizer:
        from torch.optim import SGD

        return SGD(parameters, lr=self.learning_rate, momentum=self.momentum, foreach=False)


class Port:
    """A port that does more than a function `(model, mesh) -> module` can. Override only what you need."""

    # The axes and options that it has, such as ["tp", "cp"], or such lists by patterns for a family's name.
    axes: Axes | None = None
    # The checks that it gets unless the user names some.
    checks: Collection[str] | None = None
    # What it promises to do, and so may not decline: see `declaration.OFFERS`.
    offers: Collection[str] = ()
    # Axes of the mesh along which it splits nothing and exchanges nothing, on purpose.
    leaves_alone: Collection[str] = ()
    # What it doesn't have: any of `features.FEATURES`, and conditions such as "attention_bias".
    declines: Collection[str] = ()
    # Its model is called with the token ids alone, and may return the logits as a bare tensor.
    takes_tokens = False
    # For logits that are each rank's own piece, such as {"tp": "vocabulary", "cp": "sequence"}.
    split_logits: Mapping[str, str] | None = None
    # It gets float32 weights, keeps them as master weights, and computes in bfloat16.
    mixed_precision = False
    # `module:function` by a check's name. It runs in the judge's process, as a part of that check.
    own_checks: Mapping[str, str] = MappingProxyType({})
    # Its ranks read files that another rank wrote while it is built.
    needs_shared_files = False
    # Source files whose collectives only compare the ranks' inputs. Snapshots leave those out.
    # Any port may be built on the library, so its file is the default.
    bookkeeping: Collection[str] = ("hyper_parallel/distributed/common/agreement.py",)

    def build(self, model: nn.Module, mesh: DeviceMesh) -> nn.Module:
        """Returns the parallel form of `model`, a private copy of the reference. Runs on every rank.

        `ep`, `sp` and `encoder_cp` come as keywords when the mesh sets them, and `optimizer` if the port has
        `optimizer_step`. NotImplementedError refuses the case.
        """
        raise TypeError(f"{type(self).__name__} must override build(model, mesh) or from_checkpoint")

    def from_checkpoint(self, folder: Path, mesh: DeviceMesh) -> nn.Module:
        """Takes the place of `build`, for a port that loads what `save_pretrained` wrote."""
        raise Skip("the port has no from_checkpoint method")

    def rescaled_weights(self, model: nn.Module) -> Mapping[str, float]:
        """The factor for each parameter of `model` that holds a multiple of the reference's values."""
        return {}

    def weights(self, model: nn.Module) -> Mapping[str, Tensor]:
        """The values of the parameters, whole or this rank's pieces. Master weights, where there are any."""
        return dict(model.named_parameters())

    def gradients(self, model: nn.Module) -> Mapping[str, Tensor | None]:
        """Named and laid out like `weights`. Called after `sync_gradients`, on every rank."""
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    def call(self, model: nn.Module, **inputs: Any) -> Any:
        """Runs the model on the reference's keyword arguments. Under pp, only the last stage must return."""
        if self.takes_tokens:
            return model(inputs["input_ids"])
        try:
            return model(**inputs)
        except TypeError as error:
            if "input_ids" in inputs and not takes_keyword(model.forward, "input_ids"):
                error.add_note("a port whose model takes only the token ids declares takes_tokens=True")
            raise

    def backward(self, model: nn.Module, loss: Tensor, is_last: bool) -> None:
        """Adds the loss's gradients. `is_last` is false while more batches of the same step follow."""
        loss.backward()

    def train_step(self, model: nn.Module, batches: Sequence[TrainingBatch]) -> None:
        """Accumulates the gradients of the batches' losses."""
        for batch in batches:
            self.backward(model, batch.loss(self.call(model, **batch.inputs)), batch is batches[-1])

    def train_with_own_step(self, model: nn.Module, batches: list[dict[str, Any]], **options: Any) -> Tensor:
        """Adds the gradients of the mean loss over the `labels` of all batches and ranks, and returns it.

        `options` are `label_smoothing`, and under pp `schedule`: "1f1b" or "gpipe".
        """
        raise Skip("the port has no train_with_own_step method")

    def sync_gradients(self, model: nn.Module) -> None:
        """Runs after a step's last backward pass."""

    def clip_gradients(self, model: nn.Module, max_norm: float) -> Tensor | float:
        """Scales the gradients down to a total 2-norm of `max_norm`, and returns the norm that they had."""
        raise Skip("the port has no clip_gradients method")

    def optimizer_step(self, model: nn.Module) -> Tensor | float | None:
        """Clips and steps as the `optimizer` that `build` got says, and clears the gradients.

        May return the norm that they had.
        """
        raise Skip("the port has no optimizer_step method")

    def generate(self, model: nn.Module, **arguments: Any) -> Any:
        """Takes the arguments of transformers' `generate`, and returns what that does, or only the tokens."""
        for owner in (model, getattr(model, "module", None)):
            if generate := getattr(owner, "generate", None):
                return generate(**arguments)
        raise Skip("the port's model has no generate method")

    def generate_with_own_loop(self, model: nn.Module, **arguments: Any) -> Any:
        """As `generate`, for a port with a second decoding loop. So are the four below."""
        raise Skip("the port has no generate_with_own_loop method")

    def generate_with_a_sharded_cache(self, model: nn.Module, **arguments: Any) -> Any:
        """Each cp rank keeps only a part of the cache."""
        raise Skip("the port has no generate_with_a_sharded_cache method")

    def generate_after_a_prefix(self, model: nn.Module, **arguments: Any) -> Any:
        """The first `prefix_length(arguments)` tokens go into a cache beforehand."""
        raise Skip("the port has no generate_after_a_prefix method")

    def generate_after_a_sharded_prefix(self, model: nn.Module, **arguments: Any) -> Any:
        raise Skip("the port has no generate_after_a_sharded_prefix method")

    def generate_sharded_after_a_whole_prefix(self, model: nn.Module, **arguments: Any) -> Any:
        raise Skip("the port has no generate_sharded_after_a_whole_prefix method")

    def save(self, model: nn.Module, optimizer: Optimizer, folder: Path) -> None:
        """Writes the training state. All ranks get the same empty folder.

        For a port with `optimizer_step`, `optimizer` is None.
        """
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


def takes_keyword(function: Callable[..., Any], keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except TypeError:
        return False
    return True


def axis_sizes(mesh: DeviceMesh) -> dict[str, int]:
    """Of all five axes, with 1 for those that the mesh lacks."""
    return dict.fromkeys(AXES, 1) | dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True))


def prefix_length(arguments: Mapping[str, Any]) -> int:
    """All images lie in the prefix, and the shortest text prompt lies wholly after it."""
    return arguments["input_ids"].shape[1] - (1 if "pixel_values" in arguments else 3)


def hooks_of(port: Port) -> frozenset[str]:
    """The methods that `port` overrides."""
    methods = {name: method for name, method in vars(Port).items() if callable(method)}
    return frozenset(
        name
        for name, method in methods.items()
        if getattr(getattr(port, name), "__func__", None) is not method
    )
