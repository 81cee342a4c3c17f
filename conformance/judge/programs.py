"""A program runs the same calls on the reference and on a port. This runs one and compares the results."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from conformance.compare.verdicts import compare_output, gradient_failure, misfits
from conformance.families.subject import Subject
from conformance.families.weights import buffers_kept
from conformance.findings import Failure
from conformance.judge import added_weights, frozen_weights
from conformance.judge.locating import Replay, locate_backward, locate_forward
from conformance.judge.locating.port_names import with_port_name
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial
from conformance.ranks.journal import Call
from conformance.reference.expectations import Expectations, expect, remembered
from conformance.reference.routing import Routing
from conformance.worker import local_state, on_rank
from conformance.worker.rows import Rows
from conformance.worker.tensors import plain_copy

# A data shard and an output's name, or None and a parameter's.
Key = tuple[int | None, str]


@dataclass(frozen=True)
class Program:
    """`steps(model, rows, *batches)` returns named tensors, and may leave gradients.

    `title` is for findings. A rank need not show the tensors whose names start with one of `optional`: in a
    pipeline only the last stage has logits.
    """

    title: str
    steps: Callable[..., dict[str, Tensor]]
    batches: tuple[str, ...]
    optional: tuple[str, ...] = ()
    # One that does the same on the reference, so that its results serve.
    same_as: "Program | None" = None
    # See `expect`.
    rounds_tables: bool = False
    # Outputs that training doesn't use. A difference in one is a note.
    lenient: tuple[str, ...] = ()

    def run(self, model: nn.Module, rows: Rows) -> dict[str, Tensor]:
        with buffers_kept(model):
            return {
                name: plain_copy(tensor) for name, tensor in self.steps(model, rows, *self.batches).items()
            }

    def run_on_port(self) -> dict[str, Tensor]:
        return self.run(on_rank.built().model, Rows.of_this_rank())


def judge_program(trial: Trial, program: Program, holdings: Holdings | None = None) -> list[list[Call]]:
    """On the port that is built. With `holdings`, gradients are judged too. Returns the ranks' journals."""
    on_reference = functools.partial(
        _expect, trial.case.subject, trial.case.mesh.data_shards, program.same_as or program
    )
    expected, by_rank = trial.run_beside(on_reference, lambda truth: truth.routing, _run_on_port, program)
    collectives = trial.pool.journals()
    outputs = [(shard, name) for shard, name in expected.tensors if shard is not None]

    is_piped = trial.case.mesh.size("pp") > 1

    def compare_outputs(of_backward_pass: bool) -> None:
        for shard, name in outputs:
            if name.endswith(".grad") != of_backward_pass:
                continue
            found = trial.outputs_of_shard(shard, name, by_rank)
            if name.startswith(program.optional):
                found = {rank: tensor for rank, tensor in found.items() if tensor is not None or not is_piped}
                if all(tensor is None for tensor in found.values()):
                    trial.notes.append(f"the port shows no {name}, so only what follows from that was judged")
                    continue
            try:
                compare_output(name, found, expected.tensors[shard, name], program.title)
            except Failure:
                if name not in program.lenient:
                    raise
                trial.notes.append(f"{name} is not the reference's, but training doesn't use it")
            trial.relies_on(expected.tensors[shard, name])

    try:
        compare_outputs(of_backward_pass=False)
    except Failure as failure:
        located = locate_forward(trial, replay_of(trial, program, failure), failure, seeks_slips=True)
        if trial.case.subject.dtype != "bfloat16" and _are_rounded_to_bfloat16(
            by_rank[failure.finding.ranks[0]]
        ):
            located.with_line("a port that computes in bfloat16 declares mixed_precision=True")
        raise located from None
    if holdings:
        gradients = {
            name: tensor
            for (shard, name), tensor in expected.tensors.items()
            if shard is None and name not in holdings.frozen_by_the_port
        }
        found = trial.fetch(local_state.take_gradients)
        if trial.hides_its_state:  # only a new one has no gradients
            trial.build_port()
        frozen_weights.require_no_gradients(holdings, found)
        wrong = misfits(found, holdings.pieces, gradients, "gradients")
        if wrong:
            first = with_port_name(gradient_failure(wrong, len(gradients), program.title), holdings)
            if not trial.hides_its_state and all(each is None for own in found for each in own.values()):
                raise first.with_line("a port that keeps them outside .grad overrides Port.gradients")
            right = {name for name, tensor in gradients.items() if tensor.bound < tensor.scale} - wrong.keys()
            raise locate_backward(trial, replay_of(trial, program, first), first, right)
        added_weights.judge_gradients(trial, holdings, found, program.title)
        trial.relies_on_most(gradients.values())
    compare_outputs(of_backward_pass=True)
    return collectives


def _are_rounded_to_bfloat16(outputs: dict[str, Tensor]) -> bool:
    telling = [each for each in outputs.values() if each.numel() > 1 and each.any()]
    return bool(telling) and all(each.equal(each.bfloat16().to(each.dtype)) for each in telling)


def replay_of(trial: Trial, program: Program, failure: Failure) -> Replay:
    mesh, rank = trial.case.mesh, failure.finding.ranks[0]
    rows = Rows(trial.case.subject, mesh.data_shard(rank), mesh.data_shards)
    return Replay(lambda reference: program.run(reference, rows), program.run_on_port, rank)


def _run_on_port(program: Program, routing: Routing | None) -> dict[str, Tensor]:
    with on_rank.following(routing):
        return program.run_on_port()


def _expect(subject: Subject, shards: int, program: Program) -> Expectations[Key]:
    """The gradients are averaged over the shards, and come in the order of the backward pass."""

    def observe(model: nn.Module) -> dict[Key, Tensor]:
        seen: dict[Key, Tensor] = {}
        finished = record_backward_order(model)
        for shard in range(shards):
            outputs = program.run(model, Rows(subject, shard, shards))
            seen.update({(shard, name): tensor for name, tensor in outputs.items()})
        gradients = take_mean_gradients(model, shards, finished) if finished else {}
        return seen | {(None, name): gradient for name, gradient in gradients.items()}

    return remembered(
        subject,
        (shards, program),
        lambda: expect(subject, observe, lazily=True, rounds_tables=program.rounds_tables),
    )


def take_mean_gradients(model: nn.Module, shards: int, order: Iterable[str]) -> dict[str, Tensor]:
    """Of the reference's trainable weights, with those in `order` first."""
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
    gradients = {}
    for name in dict.fromkeys([*order, *parameters]):
        gradient, parameters[name].grad = parameters[name].grad, None
        gradients[name] = torch.zeros_like(parameters[name]) if gradient is None else gradient.div_(shards)
    return gradients


def record_backward_order(model: nn.Module) -> dict[str, None]:
    """Fills with the parameters' names as their gradients arrive, from the loss downwards."""
    finished: dict[str, None] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(functools.partial(_note, finished, name))
    return finished


def _note(finished: dict[str, None], name: str, parameter: Tensor) -> None:
    finished.setdefault(name)
