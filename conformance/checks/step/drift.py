"""What training changes and the reference can't follow, such as a router's bias or an adapter.

It may take any value, but the same on all of its replicas.
"""

from dataclasses import replace

from torch import Tensor

from conformance.checks.forward import without_gradients
from conformance.checks.step.optimizers import new_optimizer, take_step
from conformance.checks.step.schedules import train
from conformance.compare.copies import assemble
from conformance.families.batches import batch_names
from conformance.findings import Failure, name_ranks
from conformance.judge import added_weights
from conformance.judge.shard_maps import Holdings
from conformance.judge.trial import Trial
from conformance.ports.contract import OptimizerSettings
from conformance.worker import local_state, on_rank
from conformance.worker.rows import Rows

_WHEN = "after two optimizer steps"


def judge(trial: Trial, holdings: Holdings, changed_buffers: set[str]) -> None:
    trial.case = replace(trial.case, optimizer=OptimizerSettings())
    trial.build_port()
    by_rank, moved = zip(
        *trial.fetch(_train_freely, changed_buffers.difference(holdings.unmapped_state)), strict=True
    )
    for name, buffer in holdings.reference.named_buffers():
        if name in holdings.pieces and (apart := assemble(by_rank, holdings.pieces[name], buffer)[1]):
            # torch's batch norms keep their own on each replica by design, and training never reads them.
            if name.endswith((".running_mean", ".running_var")):
                trial.notes.append(
                    "the replicas' running statistics differ, and so will their outputs in eval mode"
                )
                continue
            lines = [
                f"replicas of the buffer {name} differ on {name_ranks(apart)}, {_WHEN}",
                "each rank may have changed it by its own rows or tokens alone",
            ]
            raise Failure("value", name, apart, "\n".join(lines))
    # A constant may well differ between ranks, as a rank's range of the vocabulary does.
    names = [name for name in holdings.unmapped_state if any(name in own for own in moved)]
    added_weights.require_equal_replicas(trial, holdings, names, by_rank, _WHEN)


def _train_freely(buffers: set[str]) -> tuple[dict[str, Tensor], set[str]]:
    """The local tensors, and which have moved. It takes two steps to move both halves of a LoRA adapter."""
    model, rows = on_rank.built().model, Rows.of_this_rank()
    for name, buffer in model.named_buffers():
        # A drawn bias outweighs a router's scores, and would give every replica the same busy experts.
        if name in buffers and name.endswith("bias"):
            buffer.detach().zero_()
    before = _values()
    optimizer, batches = new_optimizer(OptimizerSettings()), batch_names(rows.subject)[-2:]
    for name in batches:
        train(model, rows, name)
        take_step(optimizer, None)
    without_gradients(model, rows, batches[0])  # DDP brings buffers into line only as a call starts
    after = _values()
    return after, {name for name, old in before.items() if name in after and not old.equal(after[name])}


def _values() -> dict[str, Tensor]:
    return {name: own.values for name, own in local_state.local_tensors().items() if own.values is not None}
