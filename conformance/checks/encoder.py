"""The vision tower's features and gradients. For a port that shares the tower, also who ran which patch."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from conformance.families.batches import IMAGE_SETS, Batch, image_sets, make_batch
from conformance.findings import Failure, Skip
from conformance.judge.programs import Program, judge_program
from conformance.judge.shard_maps import build_and_map
from conformance.judge.trial import Trial
from conformance.ports.declaration import PIXEL_GRADIENTS, SHARED_TOWER
from conformance.worker import on_rank
from conformance.worker.rows import Rows
from conformance.worker.tensors import on_device, whole

LEAVES_THE_PORT_UNCHANGED = True
_FEATURES = "image features"
_LOUD = 1e4
_IN_SNAPSHOTS = ("no image", "one image", "two images", "mixed images", "a video")


def run(trial: Trial) -> dict[str, Any] | None:
    subject = trial.case.subject
    if not subject.trains_on_images:
        raise Skip("the family has no vision tower")
    holdings = build_and_map(trial)
    if subject.packs_patches and not subject.variant.merges:  # a planner is the same for every model
        trial.run_own_check("encoder")
    optional = ("",) if "train_step" in trial.hooks else (_FEATURES, "pixel_values.grad")
    lenient = () if PIXEL_GRADIENTS in trial.offers else ("pixel_values.grad",)
    for name in image_sets(subject):
        program = Program(f"the batch with {name}", _train_on_images, (name,), optional, lenient=lenient)
        judge_program(trial, program, holdings)
    if SHARED_TOWER not in trial.offers:
        return None
    if not subject.packs_patches:
        trial.notes.append(f"{SHARED_TOWER} was not judged: patches are counted only in Qwen's packed layout")
        return None
    judge_program(
        trial, Program("large values in the padding", _with_loud_padding, ("two images",)), holdings
    )
    packings = {name: _judge_coverage(trial, name) for name in IMAGE_SETS if name != "a video and an image"}
    return {name: packings[name] for name in _IN_SNAPSHOTS}


def _with_loud_padding(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    """No real patch is all zeros."""

    def fill(module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        return (args[0].masked_fill((args[0] == 0).all(1, keepdim=True), _LOUD),)

    with _patch_embedding(model).register_forward_pre_hook(fill):
        return _train_on_images(model, rows, name)


def _patch_embedding(model: nn.Module) -> nn.Module:
    return next(module for name, module in model.named_modules() if name.endswith("patch_embed"))


def _train_on_images(model: nn.Module, rows: Rows, name: str) -> dict[str, Tensor]:
    batch, seen = rows.batch(name, model), {}
    if batch.pixels is not None:
        batch.pixels.requires_grad_()

    def watch(_: str, output: Any) -> None:
        for kind in ("image_outputs", "video_outputs"):
            features = getattr(getattr(output, kind, None), "pooler_output", None)
            # Images of one size come as one tensor.
            if features := [features] if isinstance(features, Tensor) else features:
                title = _FEATURES + " of the video" * (kind == "video_outputs" and _FEATURES in seen)
                seen[title] = torch.cat([whole(rows_of_image) for rows_of_image in features])
        seen.update(rows.results(batch, output))

    rows.train(model, {name: batch}, watch)
    if batch.pixels is not None and batch.pixels.grad is not None:
        seen["pixel_values.grad"] = batch.pixels.grad
    return seen


def _judge_coverage(trial: Trial, name: str) -> list[str]:
    """Ranks that share a batch must embed each patch once between them. Returns each rank's packing."""
    by_rank = trial.pool.run(_embedded_patches, name)
    for shard in range(trial.case.mesh.data_shards):
        ranks = trial.ranks_of_shard(shard)
        counts = Counter(patch for rank in ranks for patch in by_rank[rank])
        for patch in _numbered_patches(make_batch(trial.case.subject, name, shard)).values():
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
    batch = make_batch(built.case.subject, name, built.shard)
    numbers = _numbered_patches(batch)
    entered: list[list[float]] = []
    embedding = _patch_embedding(built.model)
    with embedding.register_forward_pre_hook(lambda _, args: entered.extend(args[0].tolist())):
        built.port.call(built.model, **on_device(batch.inputs))
    return [numbers.get(tuple(patch)) for patch in entered]


def _numbered_patches(batch: Batch) -> dict[tuple[float, ...], int]:
    patches = [] if batch.pixels is None else batch.pixels.tolist()
    return {tuple(patch): number for number, patch in enumerate(patches)}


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
