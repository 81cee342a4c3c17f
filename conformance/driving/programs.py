"""A program runs the same calls on the reference and on a port. This runs one and compares the results."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from conformance.compare.bounds import Expected
from conformance.compare.verdicts import compare_gradients, compare_output
from conformance.driving import on_rank
from conformance.driving.expectations import expect, remembered
from conformance.driving.holdings import Holdings
from conformance.driving.trial import Trial
from conformance.families.batches import IGNORED, Batch, make_batch
from conformance.families.reference import reference_config
from conformance.families.subject import Subject
from conformance.findings import Failure


@dataclass(frozen=True)
class Rows:
    """One data shard's view of a subject's batches."""

    subject: Subject
    shard: int
    shards: int

    def batch(self, name: str) -> Batch:
        return make_batch(self.subject, name, self.shard)

    def loss(self, name: str, logits: Tensor) -> Tensor:
        """Its mean over the shards is the mean over all their targets, however unequal the counts."""
        targets = [make_batch(self.subject, name, shard).targets for shard in range(self.shards)]
        counted = targets[self.shard] != IGNORED
        total = F.cross_entropy(logits[counted].double(), targets[self.shard][counted], reduction="sum")
        return total * self.shards / sum(int((own != IGNORED).sum()) for own in targets)


@dataclass(frozen=True)
class Program:
    """`steps(model, rows, *batches)` returns named tensors, and may leave gradients.

    `title` is for findings. A port need not show the `optional` tensors.
    """

    title: str
    steps: Callable[..., dict[str, Tensor]]
    batches: tuple[str, ...]
    optional: tuple[str, ...] = ()

    def run(self, model: nn.Module, rows: Rows) -> dict[str, Tensor]:
        outputs = self.steps(model, rows, *self.batches)
        return {name: on_rank.plain_copy(tensor) for name, tensor in outputs.items()}


def judge_program(trial: Trial, program: Program, holdings: Holdings | None = None) -> None:
    """On the port that is built. With `holdings`, the parameters' gradients are judged too."""
    mesh = trial.case.mesh
    by_rank = trial.pool.run(_run_on_port, program)
    expected = _expect(trial.case.subject, mesh.data_shards, program)
    outputs = [(shard, name) for shard, name in expected if shard is not None]

    def compare_outputs(of_backward_pass: bool) -> None:
        for shard, name in outputs:
            if name.endswith(".grad") == of_backward_pass:
                found = {rank: by_rank[rank].get(name) for rank in trial.ranks_of_shard(shard)}
                if name in program.optional and all(tensor is None for tensor in found.values()):
                    trial.notes.append(
                        f"the port's output shows no {name}; they were judged through the logits"
                    )
                else:
                    compare_output(name, found, expected[shard, name], program.title)

    compare_outputs(of_backward_pass=False)
    if holdings:
        gradients = {name: tensor for (shard, name), tensor in expected.items() if shard is None}
        compare_gradients(trial.pool.run(on_rank.take_gradients), holdings.pieces, gradients, program.title)
    compare_outputs(of_backward_pass=True)


def _run_on_port(program: Program) -> dict[str, Tensor]:
    built = on_rank.built()
    return program.run(built.model, Rows(built.case.subject, built.shard, built.case.mesh.data_shards))


def _expect(subject: Subject, shards: int, program: Program) -> dict[tuple[int | None, str], Expected]:
    """By data shard and name. Under the shard None are the gradients, averaged over the shards."""

    def observe(model: nn.Module) -> dict[tuple[int | None, str], Tensor]:
        seen: dict[tuple[int | None, str], Tensor] = {}
        finished = _record_backward_order(model)
        for shard in range(shards):
            outputs = program.run(model, Rows(subject, shard, shards))
            seen.update({(shard, name): tensor for name, tensor in outputs.items()})
        if finished:
            parameters = dict(model.named_parameters())
            for name in {**finished, **parameters}:
                gradient, parameters[name].grad = parameters[name].grad, None
                seen[None, name] = (
                    torch.zeros_like(parameters[name]) if gradient is None else gradient.div_(shards)
                )
        return seen

    return remembered(subject, (shards, program), lambda: expect(subject, observe))


def _record_backward_order(model: nn.Module) -> dict[str, None]:
    """Fills with the parameters' names as their gradients arrive, from the loss downwards."""
    finished: dict[str, None] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(functools.partial(_note, finished, name))
    return finished


def _note(finished: dict[str, None], name: str, parameter: Tensor) -> None:
    finished.setdefault(name)


def call_model(model: nn.Module, rows: Rows, batch: Batch, **more: Any) -> SimpleNamespace:
    """The model's `output`, with its `loss` (when given labels) or else its `logits` as whole tensors."""
    output = model(**batch.inputs, **more)
    name = "loss" if "labels" in more else "logits"
    tensor = on_rank.whole(getattr(output, name, None))
    shape = (
        ()
        if "labels" in more
        else (*batch.real.shape, reference_config(rows.subject).get_text_config().vocab_size)
    )
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        found = f"has shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else "is missing"
        message = f"the output's .{name} {found}; it must be a whole tensor or a DTensor of shape {shape}"
        raise Failure("structure", name, [dist.get_rank()] if dist.is_initialized() else [], message)
    return SimpleNamespace(output=output, **{name: tensor})
