"""Folders of plain transformers, which a port builds from and exports to."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from conformance.checks.checkpoint import halving
from conformance.checks.forward import without_gradients
from conformance.compare.bounds import distance, largest
from conformance.families.batches import batch_names
from conformance.families.reference import build_reference
from conformance.families.weights import weights_of
from conformance.findings import Failure, Refusal
from conformance.judge.trial import Trial
from conformance.plan.cases import Case
from conformance.ports.loading import call_builder
from conformance.text import some_of
from conformance.worker import on_rank
from conformance.worker.rows import Rows


def judge_building(trial: Trial) -> bool:
    """At the start. Every rank must hold what `build` gave it. False if nothing was built."""
    if (reference := _reference(trial)) is None:
        return False
    with halving.new_folder() as folder:
        reference.save_pretrained(folder)
        with halving.explained("while building from a folder"):
            results = trial.pool.run(_differences_from_folder, trial.case, folder)
    trial.notes += [
        f"the port refused to build from a folder: {refusal}" for _, refusal in results if refusal
    ]
    halving.require_none([names for names, _ in results], "in the model that build_from_folder gave")
    return not any(refusal for _, refusal in results)


def built_from(case: Case, folder: Path) -> on_rank.Built:
    """On a rank, beside the port that it has built."""
    port, mesh = on_rank.built().port, on_rank.device_mesh(case.mesh.axes)
    model = call_builder(port.build_from_folder, folder, mesh, dict(case.mesh.options))
    return on_rank.Built(case, port, model, on_rank.built().names)


def judge_export(trial: Trial) -> None:
    """After the first step, so that a copy of the weights from before it shows."""
    if (reference := _reference(trial)) is None:
        return
    for parameter in reference.parameters():
        parameter.data /= 2
    with halving.new_folder() as folder:
        with halving.explained("while exporting to a folder"):
            trial.pool.run(_export, folder)
        _require_same_model(trial, _open(trial, type(reference), folder), reference)
    halving.require_none(trial.pool.run(halving.differences, 1), "in the port itself, after export_to_folder")


def _reference(trial: Trial) -> Any:
    if isinstance(reference := build_reference(trial.case.subject), transformers.PreTrainedModel):
        return reference
    trial.notes.append("the reference is no transformers model, so no folder of one was read or written")
    return None


def _differences_from_folder(case: Case, folder: Path) -> tuple[list[str], Refusal | None]:
    """A refusal is returned, since raising it would end the ranks and the later parts with them."""
    try:
        built = built_from(case, folder)
    except Refusal as refusal:
        return [], refusal
    return halving.differences(0, built), None


def _export(folder: Path) -> None:
    on_rank.built().port.export_to_folder(on_rank.built().model, folder)


def _open(trial: Trial, model_class: Any, folder: Path) -> Any:
    try:
        model, loaded = model_class.from_pretrained(
            folder,
            dtype="auto",
            experts_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except Exception as error:
        raise _wrong_export(trial, "export_to_folder", f"transformers can't load it: {error!r}") from None
    if missing := sorted(loaded["missing_keys"]):
        raise _wrong_export(trial, missing[0], f"it lacks {some_of(missing)}")
    for name, stored, wanted in sorted(loaded["mismatched_keys"]):
        raise _wrong_export(trial, name, f"{name} has shape {tuple(stored)}, not {tuple(wanted)}")
    return model


def _require_same_model(trial: Trial, model: Any, reference: Any) -> None:
    if model.dtype != reference.dtype:
        raise _wrong_export(trial, "config.json", f"it loads in {model.dtype}, not {reference.dtype}")
    found, expected = weights_of(model), weights_of(reference)
    for name in expected | found:
        if name not in found or name not in expected:
            raise _wrong_export(trial, name, f"{name} is in only one of it and the reference, or tied in one")
    _require_same_values(trial, found, expected)
    for name in expected:
        # The same memory, since a kernel's rounding may depend on the alignment.
        found[name].data = expected[name].data
    subject = trial.case.subject
    model.set_attn_implementation(reference.config._attn_implementation)
    model.set_experts_implementation(reference.config._experts_implementation)
    rows, batch = Rows(subject, 0, 1), batch_names(subject)[0]
    logits = [without_gradients(each, rows, batch)["logits"].nan_to_num() for each in (model, reference)]
    if not torch.equal(*logits):
        raise _wrong_export(trial, "config.json", "its weights are right, but its config gives other logits")


def _require_same_values(trial: Trial, found: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    """Names the weight that is furthest off, since all may be a little off for another reason."""
    errors = {
        name: distance(found[name], weight) / (largest(weight.detach()) or 1)
        for name, weight in expected.items()
        if not found[name].equal(weight)
    }
    if not errors:
        return
    name, *others = sorted(errors, key=lambda each: -errors[each])
    lines = [f"{name} is not bit for bit what the port holds", f"relative error {errors[name]:.2g}"]
    lines += [
        f"it has the values of {other}" for other, weight in expected.items() if found[name].equal(weight)
    ]
    lines += [f"the others that differ, worst first: {some_of(others)}"] if others else []
    raise _wrong_export(trial, name, "\n".join(lines))


def _wrong_export(trial: Trial, where: str, what: str) -> Failure:
    return Failure("structure", where, range(trial.pool.world_size), f"the exported folder is wrong: {what}")
