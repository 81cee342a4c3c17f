"""Runs the unmodified model of a config once, to see what it is and whether it works."""

import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.families.batches import IGNORED, asked_or_unmasked, make_batch
from conformance.families.image_layouts import placeholder_id
from conformance.families.prompts import START, decoder_options
from conformance.families.reference import build_reference, count_weights
from conformance.families.signatures import class_count, is_decoder_only
from conformance.families.subject import Subject
from conformance.families.weights import seeded

_MAX_ELEMENTS = 5_000_000
_LENGTH = 12
# Far above rounding, so that every processor finds the same variants.
_VISIBLE_CHANGE = 1e-4


class Unusable(Exception):
    """The config is invalid or too large, or its model doesn't give finite results."""


class Unsuited(Unusable):
    """The model doesn't take its head's batches, whatever its config."""


@dataclass
class Probe:
    model: Any
    structure: list[Any]
    prompts: dict[str, Any] | None
    logits: Tensor
    loss: Tensor

    def differs_from(self, other: "Probe") -> bool:
        if self.structure != other.structure:
            return True
        return bool((self.logits - other.logits).abs().max() > _VISIBLE_CHANGE * other.logits.std())

    def require_backward_and_generation(self) -> None:
        self.loss.backward()
        _require_finite("gradients", [p.grad for p in self.model.parameters() if p.grad is not None])
        if self.prompts is None:
            return
        generated = self.model.generate(
            **self.prompts,
            max_new_tokens=2,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        _require_finite("logits in generation", generated.logits)
        if START in self.prompts and generated.sequences.shape[1] != 1 + len(generated.logits):
            raise Unusable("its generate doesn't return the start token, and then a token for each step")


def run_forward(subject: Subject) -> Probe:
    """On a left-padded batch, which breaks the most models. It has images if the subject takes them."""
    model = _build(subject)
    if not is_decoder_only(subject):
        return _run_with_an_encoder(subject, model)
    inputs = prompts = _text(subject, model)
    arguments = inspect.signature(model.forward).parameters.values()
    needed = [
        each.name for each in arguments if each.default is each.empty and each.kind < each.VAR_POSITIONAL
    ]
    if others := [name for name in needed if name not in inputs]:
        raise Unsuited(f"each call needs {' and '.join(others)}, but some of the batches are text alone")
    if images := subject.family.images:
        inputs = make_batch(subject, "mixed images", 0).inputs
        if images.in_prompts:  # random weights may emit any token, and the placeholder is the hardest
            prompts = {**inputs, "prefix_allowed_tokens_fn": lambda *_: [placeholder_id(model.config)]}
    ids, real = inputs["input_ids"], inputs["attention_mask"].bool()
    # Batches draw labels from the whole vocabulary, and turn the routers' auxiliary loss on.
    decoder = model.config.get_text_config()
    labels = torch.full_like(ids, decoder.vocab_size - 1).masked_fill(~(real & real.roll(1, 1)), IGNORED)
    auxiliary = {"output_router_logits": True} if hasattr(decoder, "output_router_logits") else {}
    output = model(**inputs, labels=labels, **auxiliary)
    logits = output.logits[real].detach()
    _require_finite("logits and loss", [logits, output.loss])
    return Probe(model, _structure(model), prompts if subject.family.generates else None, logits, output.loss)


def _run_with_an_encoder(subject: Subject, model: Any) -> Probe:
    batch = make_batch(subject, asked_or_unmasked(subject, "left-padded"), 0)
    output = model(**batch.inputs, labels=batch.labels)
    assert batch.targets is not None
    if output.logits.shape != (*batch.targets.shape, class_count(subject)):
        raise Unusable(f"its logits have the shape {tuple(output.logits.shape)}, which its labels don't fit")
    logits, loss, prompts = batch.at_real_positions(output.logits).detach(), output.loss, None
    if options := decoder_options(subject):
        alone = make_batch(subject, "labels alone", 0)
        loss = loss + model(**alone.inputs, labels=alone.labels).loss
        prompts = make_batch(subject, "prompts", 0).inputs | options if subject.family.generates else None
    _require_finite("logits and loss", [logits, loss])
    return Probe(model, _structure(model), prompts, logits, loss)


def uses_images(subject: Subject, model: Any) -> bool:
    """Whether the logits depend on the pixels. A model may swallow an argument that it doesn't know."""
    batch = make_batch(subject, "mixed images", 0)
    if (pixels := batch.pixels) is None:
        return False
    pixels.requires_grad_()
    logits = batch.at_real_positions(model(**batch.inputs).logits)
    (gradient,) = torch.autograd.grad(logits.square().sum(), pixels, materialize_grads=True)
    is_padding = ~pixels.flatten(1).any(1)  # in the place of a row's images
    return bool(gradient.isfinite().all() and (gradient.flatten(1).any(1) | is_padding).all())


def _text(subject: Subject, model: Any) -> dict[str, Any]:
    length = _LENGTH + subject.variant.odd_lengths
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(vocabulary, (2, length), generator=seeded("probe"))
    real = torch.arange(length) >= torch.tensor([[0], [length - 3]])
    return {"input_ids": ids, "attention_mask": real.long()}


def _build(subject: Subject) -> Any:
    if (elements := count_weights(subject)) > _MAX_ELEMENTS:
        raise Unusable(f"it still has {elements:,} weights, and the limit is {_MAX_ELEMENTS:,}")
    return build_reference(subject)


def _structure(model: Any) -> list[Any]:
    """A tied parameter is listed once, so tying shows."""
    modules = [
        (name, type(module), getattr(module, "padding_idx", None)) for name, module in model.named_modules()
    ]
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    return [*modules, *((name, tensor.shape) for name, tensor in tensors)]


def _require_finite(what: str, tensors: list[Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise Unusable(f"its {what} are not finite")
