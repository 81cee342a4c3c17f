"""From a model and the sizes of its mesh to a proved recipe."""

import logging
import random
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers

from hyper_parallel.autorecipe.drafts import Draft, conditional_modules, fsdp_units, recurrent_mixers
from hyper_parallel.autorecipe.losses import find_loss
from hyper_parallel.autorecipe.notes import Note, fsdp_notes, sequence_notes, tensor_notes
from hyper_parallel.autorecipe.proof import Prover, UnprovedStep
from hyper_parallel.autorecipe.proposals import Proposal, Proposer, Split
from hyper_parallel.autorecipe.small_config import drops_layers
from hyper_parallel.autorecipe.small_copy import (
    Unproved,
    WritesWeights,
    describe,
    refusing_writes,
    small_copy,
)
from hyper_parallel.autorecipe.structure import Structure, fingerprint
from hyper_parallel.autorecipe.towers import with_towers
from hyper_parallel.autorecipe.tracing import trace
from hyper_parallel.distributed.common.options import Options
from hyper_parallel.distributed.context_parallel.token_mixers import takes_any_attention
from hyper_parallel.recipes.schema import Recipe

# Beyond these, more ranks show nothing new: experts and tokens are dealt without the model's code.
_MOST_RANKS = {"ep": 4, "cp": 4}
_REMEMBERED = 16
_PLAIN = Options()


@dataclass(frozen=True)
class Inferred:
    recipe: Recipe
    notes: tuple[Note, ...] = ()


_known: dict[Any, Inferred] = {}


def infer_recipe(model: Any, sizes: Mapping[str, int], cp_ring: bool = False) -> Inferred:
    """`sizes` has the axes and options. The model may be on the meta device, and is left as it is.

    An axis that can't be proved raises NotImplementedError. Needs no process group.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        raise NotImplementedError(
            f"{type(model).__name__} is no transformers model, so it needs a recipe; pass one as recipe="
        )
    sizes = {axis: size for axis, size in sizes.items() if size > 1}
    attention = model.config._attn_implementation
    weights = tuple((name, each.dtype) for name, each in model.named_parameters())
    key = (model.config.to_json_string(), attention, fingerprint(model), weights, str(sizes), cp_ring)
    if key not in _known:
        # A thread has none of the caller's modes: no_grad, autocast, a default device.
        with _without_side_effects(), ThreadPoolExecutor(1) as thread:
            inferred = thread.submit(_infer, model, sizes, cp_ring).result()
        if len(_known) == _REMEMBERED:
            del _known[next(iter(_known))]
        _known[key] = inferred
    return _known[key]


@contextmanager
def _without_side_effects() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(logging.disable, logging.root.manager.disable)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        logging.disable()
        torch.set_default_dtype(torch.float32)
        torch.default_generator.manual_seed(0)
        yield


def _infer(model: Any, sizes: Mapping[str, int], cp_ring: bool) -> Inferred:
    structure = Structure(model)
    try:
        inference = _Inference(structure, sizes)
    except Unproved as reason:
        need_no_proof = () if isinstance(reason, WritesWeights) else ("dp", "fsdp")
        for axis in (axis for axis in sizes if axis not in need_no_proof):
            raise _refusal(model, axis, reason) from None
        # With one unit, in which any weight may be skipped, these two need to know nothing of the model.
        draft = Draft(structure)
        return Inferred(
            draft.recipe(), tuple(fsdp_notes(draft, str(reason), sizes["fsdp"]) if "fsdp" in sizes else ())
        )
    steps = {
        "tp" if "tp" in sizes else "ep": inference.split_tensors,
        "fsdp": inference.shard,
        "cp": lambda: inference.cut_sequence(cp_ring),
        "pp": inference.cut_layers,
    }
    for axis, step in steps.items():
        try:
            if axis in sizes or (axis == "fsdp" and "dp" in sizes):
                step()
        except Unproved as reason:
            raise _refusal(model, "sp" if axis == "tp" and "sp" in sizes else axis, reason) from None
    return Inferred(inference.draft.recipe(), tuple(inference.notes))


def _refusal(model: Any, axis: str, reason: Exception) -> NotImplementedError:
    return NotImplementedError(
        f"{type(model).__name__} has no recipe, and {axis} can't be proved for it: {reason}"
    )


class _Inference:
    """Each method proves one axis, and changes `draft` until it holds."""

    def __init__(self, structure: Structure, sizes: Mapping[str, int]) -> None:
        self._sizes, self._structure = sizes, structure
        self._small = small = small_copy(structure, sizes.get("tp", 2), "cp" in sizes)
        with refusing_writes(small.model):
            try:
                traced = trace(small)
            except Exception as error:
                raise Unproved(f"its small copy can't be traced ({describe(error)})") from None
        loss, labelled = find_loss(small)
        self._prover = Prover(small, labelled)
        self._drops_layers = drops_layers(structure.model.config.to_dict())
        # What the small copy lacks was not traced, but is used where its parent is.
        traced.used.update(
            structure.twins[name] for name in small.unlike if name.rpartition(".")[0] in traced.calls
        )
        conditional = conditional_modules(structure, traced, self._drops_layers)
        units = fsdp_units(structure, traced, conditional)
        proposer = Proposer(structure, small, traced, sizes.get("tp", 2))
        self._proposals = proposer.proposals() if sizes.keys() - {"dp", "fsdp"} else {}
        self._reasons = proposer.reasons
        # Without tp, the entries only tell the other axes what each block is.
        self.draft = Draft(
            structure, _joined(self._proposals), units, conditional, traced.read_from_above, loss
        )
        self.notes: list[Note] = []
        self._layer_outputs = max(
            (
                traced.tuple_lengths.get(layer, 0)
                for layer in structure.layers()
                if structure.matrix_size(layer)
            ),
            default=0,
        )

    def split_tensors(self) -> None:
        """tp, or else ep, which deals experts as tp does."""
        axis = "tp" if "tp" in self._sizes else "ep"
        proposals = (
            self._proposals
            if axis == "tp"
            else {name: each for name, each in self._proposals.items() if _has_experts(each.split)}
        )
        others = {name: each for name, each in self._proposals.items() if name not in proposals}
        reasons = self._reasons if axis == "tp" else {}
        if proposals:
            self._keep_what_is_proved(
                proposals, reasons, min(self._sizes[axis], _MOST_RANKS.get(axis, 2**20))
            )
        if "ep" in self._sizes and not _has_experts(self.draft.split):
            why = [
                reasons[name]
                for each in proposals.values()
                if _has_experts(each.split)
                for name in each.split
            ]
            raise NotImplementedError(
                f"ep={self._sizes['ep']} deals experts, but "
                + (
                    f"that can't be proved: {why[0]}"
                    if why
                    else "the model has no batched ones that are called in a known way"
                )
            )
        if not self.draft.split:
            raise Unproved(next(iter(reasons.values()), "it has nothing that a style splits"))
        if axis == "tp" and self._sizes.keys().isdisjoint(("sp", "cp", "pp")):
            self.draft = with_towers(self.draft, self._small, self._sizes["tp"], reasons)
        self.notes += tensor_notes(self.draft, reasons, axis, self._sizes[axis])
        self.draft = replace(self.draft, split=self.draft.split | _joined(others))

    def _keep_what_is_proved(
        self, proposals: Mapping[str, Proposal], reasons: dict[str, str], ranks: int
    ) -> None:
        options = Options(sp="sp" in self._sizes)
        try:
            self._prove_with_any_loss(replace(self.draft, split=_joined(proposals)), "tp", ranks, options)
            return
        except Unproved:
            if options.sp:  # a block that stayed whole would see only some of the tokens
                raise
        self._prove(replace(self.draft, split={}), "tp", ranks)
        for proposal in proposals.values():
            for split in filter(None, (proposal.split, proposal.fallback)):
                try:
                    self._prove_with_any_loss(
                        replace(self.draft, split=self.draft.split | split), "tp", ranks
                    )
                    break
                except Unproved as reason:
                    reasons |= dict.fromkeys(proposal.fallback or split, str(reason))

    def shard(self) -> None:
        why = "some calls skip it, or its weights are used outside it"
        try:
            self._prove(self.draft, "fsdp", 2)
        except Unproved as reason:
            self._prove(replace(self.draft, fsdp_units=()), "fsdp", 2)
            why = str(reason)
        if "fsdp" in self._sizes:
            self.notes += fsdp_notes(self.draft, why, self._sizes["fsdp"])

    def cut_sequence(self, ring: bool) -> None:
        self._require_fixed_layers(self._small.unlike)
        if not any(map(takes_any_attention, self._structure.modules.values())):
            raise Unproved("it has no attention that goes through transformers' attention interface")
        if self._small.has_cross_attention:
            raise Unproved("it has cross-attention")
        draft = replace(self.draft, whole_sequence=recurrent_mixers(self._structure))
        self._prove_with_any_loss(
            draft, "cp", min(self._sizes["cp"], _MOST_RANKS["cp"]), Options(cp_ring=ring)
        )
        self.notes += sequence_notes(self.draft, self._sizes["cp"])

    def cut_layers(self) -> None:
        """With a stage for each layer, so that the proof holds wherever the model's own stages end."""
        layers = tuple(f"{layer}." for layer in self._structure.layers())
        self._require_fixed_layers([name for name in self._small.unlike if not name.startswith(layers)])
        decoder = self._small.model.get_decoder()
        depth = max(
            (len(each) for each in decoder.children() if isinstance(each, torch.nn.ModuleList)), default=2
        )
        self._prove(replace(self.draft, layer_outputs=self._layer_outputs), "pp", max(depth, 2))

    def _require_fixed_layers(self, changed: list[str]) -> None:
        if self._drops_layers:
            raise Unproved("it drops layers at random")
        if changed:
            raise Unproved(f"{changed[0] or 'it'} is not as the model's class builds it")

    def _prove_with_any_loss(self, draft: Draft, axis: str, size: int, options: Options = _PLAIN) -> None:
        """A model may do with its logits what a DTensor can't."""
        try:
            self._prove(draft, axis, size, options)
        except UnprovedStep as reason:
            if draft.loss != "causal":
                raise
            self._prove(replace(draft, loss="causal_on_whole_logits"), axis, size, options)
            self.notes.append(Note("the logits", "are joined for the loss", str(reason), 0))

    def _prove(self, draft: Draft, axis: str, size: int, options: Options = _PLAIN) -> None:
        self._prover.prove(draft.recipe(self._small.model), axis, size, options)
        self.draft = draft


def _joined(proposals: Mapping[str, Proposal]) -> Split:
    return {name: entries for proposal in proposals.values() for name, entries in proposal.split.items()}


def _has_experts(split: Split) -> bool:
    return any(entries.real["style"] == "experts" for entries in split.values())
