"""Every parameter's gradient: accumulated from a loss on the logits, then from the model's own loss."""

from torch import Tensor, nn

from conformance.driving.holdings import build_and_map
from conformance.driving.programs import Program, Rows, call_model, judge_program
from conformance.driving.trial import Trial
from conformance.families.batches import batch_names


def run(trial: Trial) -> None:
    holdings = build_and_map(trial)
    names = batch_names(trial.case.subject)
    accumulated = tuple(name for name in names if name != "right-padded")
    judge_program(
        trial, Program(f"{len(accumulated)} accumulated batches", _accumulate, accumulated), holdings
    )
    judge_program(trial, Program("a call with labels=", _with_labels, ("right-padded",)), holdings)


def _accumulate(model: nn.Module, rows: Rows, *names: str) -> dict[str, Tensor]:
    seen = {}
    for name in names:
        batch = rows.batch(name)
        logits = call_model(model.train(), rows, batch).logits
        rows.loss(name, logits).backward()
        seen[f"logits of the {name} batch"] = logits[batch.real]
    return seen


def _with_labels(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    batch = rows.batch(name)
    loss = call_model(model.train(), rows, batch, labels=batch.labels).loss
    loss.backward()
    return {"loss": loss}
