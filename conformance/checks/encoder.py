"""The vision tower's features and gradients. For the library, also its plan and who ran which patch."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from conformance.checks import encoder_plan
from conformance.driving import on_rank
from conformance.driving.holdings import build_and_map
from conformance.driving.programs import Program, Rows, call_model, judge_program
from conformance.driving.trial import Trial
from conformance.families.batches import IMAGE_SETS, make_batch
from conformance.findings import Failure, Skip

_FEATURES = "image features"


def run(trial: Trial) -> dict[str, Any] | None:
    if not trial.case.subject.family.sees_images:
        raise Skip("the family has no vision tower")
    holdings = build_and_map(trial)
    if trial.port_is_library:
        encoder_plan.judge_planner(trial)
    for name in IMAGE_SETS:
        program = Program(f"the batch with {name}", _train_on_images, (name,), optional=(_FEATURES,))
        judge_program(trial, program, holdings)
    return {name: _judge_coverage(trial, name) for name in IMAGE_SETS} if trial.port_is_library else None


def _train_on_images(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    batch = rows.batch(name)
    pixels = batch.inputs.get("pixel_values")
    if pixels is not None:
        pixels = batch.inputs["pixel_values"] = pixels.to(next(model.parameters()).dtype).requires_grad_()
    called = call_model(model.train(), rows, batch)
    rows.loss(name, called.logits).backward()
    seen = {}
    if features := getattr(getattr(called.output, "image_outputs", None), "pooler_output", None):
        seen[_FEATURES] = torch.cat([on_rank.whole(rows_of_image) for rows_of_image in features])
    seen["logits"] = called.logits[batch.real]
    if pixels is not None and pixels.grad is not None:
        seen["pixel_values.grad"] = pixels.grad
    return seen


def _judge_coverage(trial: Trial, name: str) -> list[str]:
    """Ranks that share a batch must embed each patch once between them. Returns each rank's packing."""
    by_rank = trial.pool.run(_embedded_patches, name)
    for shard in range(trial.case.mesh.data_shards):
        ranks = trial.ranks_of_shard(shard)
        counts = Counter(patch for rank in ranks for patch in by_rank[rank])
        for patch in range(len(make_batch(trial.case.subject, name, shard).inputs.get("pixel_values", ()))):
            if counts[patch] != 1:
                message = (
                    f"patch {patch} went through the tower {counts[patch]} times, for the batch with {name}"
                )
                raise Failure(
                    "structure", "patch_embed", [r for r in ranks if patch in by_rank[r]] or ranks, message
                )
    return [_in_runs(patches) for patches in by_rank]


@torch.no_grad()
def _embedded_patches(name: str) -> list[int | None]:
    """For each row that enters this rank's tower, the patch that it is, found by value. None is padding."""
    built = on_rank.built()
    inputs = make_batch(built.case.subject, name, built.shard).inputs
    numbers = {
        tuple(patch): number
        for number, patch in enumerate(inputs.get("pixel_values", torch.empty(0)).tolist())
    }
    entered: list[list[float]] = []
    embedding = next(module for fqn, module in built.model.named_modules() if fqn.endswith("patch_embed"))
    with embedding.register_forward_pre_hook(lambda _, args: entered.extend(args[0].tolist())):
        built.model(**inputs)
    return [numbers.get(tuple(patch)) for patch in entered]


def _in_runs(patches: list[int | None]) -> str:
    """'patches 0-7, 12-15, padding x 4'."""
    runs: list[list[Any]] = []
    for patch in patches:
        if runs and runs[-1][-1] == (None if patch is None else patch - 1):
            runs[-1].append(patch)
        else:
            runs.append([patch])
    return ", ".join(
        f"padding x {len(run)}" if run[0] is None else f"patches {run[0]}-{run[-1]}" for run in runs
    )
