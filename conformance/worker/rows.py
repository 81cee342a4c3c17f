"""One data shard's batches, and what a model's output on them comes to."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from conformance.families.batches import IGNORED, Batch, make_batch
from conformance.families.signatures import class_count
from conformance.families.subject import Subject
from conformance.families.weights import draw, seeded
from conformance.findings import Failure, Refusal
from conformance.ports.contract import Port, TrainingBatch
from conformance.worker import logits, on_rank
from conformance.worker.tensors import float_tensors, on_device, whole


@dataclass(frozen=True)
class Rows:
    """`port` supplies the training hooks; the reference takes the plain ones."""

    subject: Subject
    shard: int
    shards: int
    port: Port = Port()  # noqa: RUF009  (it has no state)
    loss_factor: float = 1.0

    @classmethod
    def of_this_rank(cls) -> "Rows":
        built = on_rank.built()
        return cls(built.case.subject, built.shard, built.case.mesh.data_shards, built.port)

    def batch(self, name: str, model: nn.Module) -> Batch:
        """With its floats in the model's dtype."""
        batch, dtype = make_batch(self.subject, name, self.shard), next(model.parameters()).dtype
        for key, value in batch.inputs.items():
            if isinstance(value, Tensor) and value.is_floating_point():
                batch.inputs[key] = value.to(dtype)
        if self.port.takes_tokens:
            if "input_ids" not in batch.inputs:
                raise Refusal("the port takes tokens, and the family's batches have no input_ids")
            if not batch.shifts_labels:  # an encoder attends to padding on the right too
                raise Refusal("the port takes tokens alone, and a model with an encoder needs its mask")
            batch.inputs = {"input_ids": batch.inputs["input_ids"]}
        return Batch(**on_device(vars(batch)))

    def call(self, model: nn.Module, inputs: dict[str, Any], *, training: bool) -> Any:
        (model.train if training else model.eval)()  # an engine's return nothing
        return self.port.call(model, **inputs)

    def train_on_own_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        """For `inputs` with labels. Leaves the gradients."""
        loss = field_of(self.call(model, inputs, training=True), "loss", ())
        self.port.backward(model, loss, True)
        self.port.sync_gradients(model)
        return loss

    def results(self, batch: Batch, output: Any) -> dict[str, Tensor]:
        """The tensors of a model's output that are judged, whole, at the real positions."""
        if batch.targets is not None:
            return {"logits": batch.at_real_positions(self._logits(batch.targets, output))}
        found = {"logits": output.logits} if hasattr(output, "logits") else float_tensors(output)
        if not found:
            raise malformed(
                "output", f"the output, a {type(output).__name__}, holds no floating-point tensor"
            )
        return {name: batch.at_real_positions(whole(tensor)) for name, tensor in found.items()}

    def train(
        self, model: nn.Module, batches: dict[str, Batch], watch: Callable[[str, Any], None] | None = None
    ) -> None:
        """Leaves the batches' gradients. `watch` sees each output that the port takes our loss of."""
        training: Sequence[TrainingBatch] = [
            TrainingBatch(
                batch.inputs,
                batch.targets,
                self._scale(name),
                functools.partial(self._loss, name, batch, watch),
            )
            for name, batch in batches.items()
        ]
        model.train()
        self.port.train_step(model, training)
        self.port.sync_gradients(model)

    def _scale(self, name: str) -> float:
        """Makes the shards' mean loss the mean over all their targets, however unequal the counts."""
        targets = [make_batch(self.subject, name, shard).targets for shard in range(self.shards)]
        counts = [int((own != IGNORED).sum()) for own in targets if own is not None]
        return self.loss_factor * (self.shards / sum(counts) if counts else 1.0)

    def _loss(self, name: str, batch: Batch, watch: Callable[[str, Any], None] | None, output: Any) -> Any:
        if watch:
            watch(name, output)
        return self.loss_of(name, batch, self.results(batch, output))

    def loss_of(self, name: str, batch: Batch, results: dict[str, Tensor]) -> Any:
        if batch.targets is not None:
            total = F.cross_entropy(
                results["logits"].double(), batch.at_real_positions(batch.targets), reduction="sum"
            )
            return total * self._scale(name)
        # Another weight for each element, since equal ones would hide a mix-up of elements.
        generator = seeded(self.subject.seed, name, self.shard, "loss")
        return self.loss_factor * sum(
            (tensor.double() * on_device(draw(tensor.shape, generator))).mean() for tensor in results.values()
        )

    def _logits(self, targets: Tensor, output: Any) -> Tensor:
        shape = (*targets.shape, class_count(self.subject))
        found = output if isinstance(output, Tensor) else getattr(output, "logits", None)
        if self.port.split_logits and isinstance(found, Tensor) and not isinstance(found, DTensor):
            found = logits.joined(found, self.port.split_logits, shape)
        return _of_shape(found, "logits", shape)


def field_of(output: Any, name: str, shape: tuple[int, ...]) -> Tensor:
    return _of_shape(getattr(output, name, None), name, shape)


def _of_shape(found: Any, name: str, shape: tuple[int, ...]) -> Tensor:
    tensor = whole(found)
    if isinstance(tensor, Tensor) and tensor.shape == shape:
        return tensor
    problem, way_out = "is missing", ""
    if isinstance(tensor, Tensor):
        problem = f"has shape {tuple(tensor.shape)}"
        way_out = logits.way_to_declare(tensor.shape, shape) if shape and dist.is_initialized() else ""
    raise malformed(
        name, f"the output's .{name} {problem}; it must be a tensor or a DTensor of shape {shape}{way_out}"
    )


def malformed(where: str, message: str) -> Failure:
    return Failure("structure", where, [dist.get_rank()] if dist.is_initialized() else [], message)
