"""Vision towers under tp. The ranks share a tower's images where that is proved, or else split it."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hyper_parallel.autorecipe.drafts import Draft
from hyper_parallel.autorecipe.proof import Prover
from hyper_parallel.autorecipe.proposals import WORTH_SPLITTING, Proposer
from hyper_parallel.autorecipe.small_config import drops_layers
from hyper_parallel.autorecipe.small_copy import SmallCopy, Unproved, describe
from hyper_parallel.autorecipe.small_images import IMAGES, takes_images, with_images
from hyper_parallel.autorecipe.structure import is_within
from hyper_parallel.autorecipe.tracing import Call, trace
from hyper_parallel.distributed.common.options import Options
from hyper_parallel.distributed.common.wrapping import as_keywords
from hyper_parallel.distributed.encoder_parallel.stacked_images import image_arguments


def with_towers(draft: Draft, small: SmallCopy, ranks: int, reasons: dict[str, str]) -> Draft:
    """`draft` is proved for text. Adds to `reasons` why a tower stays whole."""
    model = draft.structure.model
    if not takes_images(model):
        return draft
    try:
        towers = _Towers(draft, with_images(small, model.config), ranks, reasons)
    except Exception as error:  # the model's own code runs, on sizes that it has never had
        reasons |= dict.fromkeys(_with_layers(draft, draft.conditional), describe(error))
        return draft
    least = WORTH_SPLITTING * draft.structure.matrix_size("")
    for name in towers.reached:
        try:
            if _with_layers(draft, [name]):
                towers.share(name)
            elif draft.structure.matrix_size(name) >= least:  # a projector
                towers.split(name)
        except Unproved as reason:
            towers.split(name, f"its images can't be shared, since {reason}; ")
    return towers.draft


def _with_layers(draft: Draft, names: Iterable[str]) -> list[str]:
    return [name for name in names if any(is_within(stack, name) for stack in draft.structure.stacks)]


class _Towers:
    """`reached` has the modules that run only in a call with images. Those with layers are towers."""

    def __init__(self, draft: Draft, small: SmallCopy, ranks: int, reasons: dict[str, str]) -> None:
        self.draft, self._small, self._ranks, self._reasons = draft, small, ranks, reasons
        self._trace = trace(small)
        self._prover = Prover(small, None if draft.loss == "other" else small.labelled())
        self.reached = [name for name in draft.conditional if name in self._trace.calls]

    def share(self, name: str) -> None:
        """Raises Unproved."""
        structure = self.draft.structure
        if changed := [each for each in self._small.unlike if is_within(each, name)]:
            raise Unproved(f"{changed[0]} is not as the model's class builds it")
        # The ranks must all have gradients for the same weights, whatever their images.
        if drops_layers(structure.model.config.vision_config.to_dict()):
            raise Unproved("it drops layers at random")
        for part, module in structure.modules[name].named_modules(prefix=name):
            if isinstance(module, nn.ModuleDict | nn.ModuleList) and part not in structure.stacks:
                raise Unproved(f"an image may choose among {part}")
        _require_separate_images(self._small.model.get_submodule(name), self._trace.calls[name])
        self._prove(replace(self.draft, shared_towers=(*self.draft.shared_towers, name)))

    def split(self, name: str, not_shared: str = "") -> None:
        """All its blocks by heads and units, or else by columns. `not_shared` begins each reason."""
        proposer = Proposer(self.draft.structure, self._small, self._trace, self._ranks)
        proposals = [each for glob, each in proposer.proposals().items() if is_within(glob, name)]
        readers = {part: up for part, up in self._trace.read_from_above.items() if is_within(part, name)}
        draft = replace(self.draft, read_from_above={**self.draft.read_from_above, **readers})
        self._reasons |= {part: each for part, each in proposer.reasons.items() if is_within(part, name)}
        by_heads = {part: entries for each in proposals for part, entries in each.split.items()}
        by_columns = {
            part: entries for each in proposals for part, entries in (each.fallback or each.split).items()
        }
        for split in filter(None, (by_heads, by_columns)):
            try:
                self._prove(replace(draft, split=draft.split | split))
                break
            except Unproved as reason:
                self._reasons |= dict.fromkeys(by_columns, f"{not_shared}{reason}")
        if not proposals:
            self._reasons[name] = f"{not_shared}no style fits it"

    def _prove(self, draft: Draft) -> None:
        self._prover.prove(draft.recipe(self._small.model), "tp", self._ranks, Options())
        self.draft = draft


def _require_separate_images(tower: nn.Module, call: Call) -> None:
    """In training mode, where a batch norm mixes them, and which the proof can't compare."""
    tower = copy.deepcopy(tower).train()
    given: dict[str, Any] = as_keywords(tower.forward, call.args, call.kwargs)
    stacks = {name: each.detach().clone() for name, each in image_arguments(tower.forward, given).items()}
    pixels = next((each for each in stacks.values() if each.is_floating_point()), None)
    if pixels is None or any(not each.ndim or len(each) != len(pixels) for each in stacks.values()):
        raise Unproved("it doesn't take a stack of images")
    if len(pixels) < IMAGES:
        raise Unproved("it doesn't take all images in one call")
    pixels.requires_grad_()
    buffers = [each.clone() for each in tower.buffers()]
    try:
        outputs = [each for each in tree_leaves(tower(**given | stacks)) if isinstance(each, Tensor)]
        if any(each.shape[:1] != pixels.shape[:1] for each in outputs):
            raise Unproved("it doesn't return a row for each image")
        of_one = sum((each[1] * torch.randn_like(each[1])).sum() for each in outputs if each.requires_grad)
        (gradient,) = torch.autograd.grad(of_one, pixels)  # type: ignore[arg-type]
    except Exception as error:
        raise Unproved(describe(error)) from None
    if gradient[0].any() or gradient[2:].any():
        raise Unproved("an image's features depend on the other images")
    if not all(map(torch.equal, buffers, tower.buffers())):
        raise Unproved("training changes its buffers")
