"""A small model of the user's class, with weights and a batch that show a wrong split."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.autorecipe.small_config import Shrinking, factors
from hyper_parallel.autorecipe.small_signals import signal_for
from hyper_parallel.autorecipe.structure import Structure
from hyper_parallel.distributed.common.input_checks import IGNORED
from hyper_parallel.distributed.tensor_parallel.linears import input_width, is_linear

# Primes, so that no number of heads passes for one of them, and no number of ranks divides the length.
ROWS, LENGTH = 3, 11
_ENCODED = "encoder_hidden_states"
_SMALL_ALREADY, _MOST_WEIGHTS = 2**20, 2**26


class Unproved(Exception):
    """Its message is the reason."""


def describe(error: BaseException) -> str:
    message = " ".join(str(error).split())[:240]
    return (
        message if isinstance(error, Unproved | NotImplementedError) else f"{type(error).__name__}: {message}"
    )


@dataclass(frozen=True)
class SmallCopy:
    """Its widths are the model's over `factor`. `unlike` has the modules that it doesn't stand for."""

    model: Any
    factor: int
    inputs: dict[str, Any]
    unlike: list[str]

    @property
    def has_cross_attention(self) -> bool:
        return _ENCODED in self.inputs

    def at_real_tokens(self, output: Any) -> Tensor:
        """The first of the model's outputs. What it gives at padding is nobody's business."""
        values = next(each for each in output.values() if isinstance(each, Tensor) and each.ndim)
        mask = self.inputs.get("attention_mask")
        is_by_token = mask is not None and values.shape[:2] == mask.shape and values.ndim == 3
        return values[mask.bool()] if mask is not None and is_by_token else values

    def labelled(self) -> dict[str, Any]:
        """With a label for each real token that follows one, and for the first."""
        ids = self.inputs.get("decoder_input_ids", self.inputs.get("input_ids"))
        if ids is None:
            raise Unproved("it takes no tokens")
        real = self.inputs.get("attention_mask", torch.ones_like(ids)).bool()
        follows = real & torch.cat([real[:, :1], real[:, :-1]], 1)
        follows[-1, -1] = False  # with equal counts in all rows, a mean over shifted labels would look alike
        return {**self.inputs, "labels": ids.flip(1).masked_fill(~follows, IGNORED)}

    def prompts(self) -> dict[str, Any]:
        """The two rows that have no padding on the right."""
        return {name: each[:2] for name, each in self.fewest_inputs().items() if isinstance(each, Tensor)}

    def fewest_inputs(self) -> dict[str, Any]:
        return {name: each for name, each in self.inputs.items() if name != _ENCODED}


def small_copy(structure: Structure, ranks: int) -> SmallCopy:
    """`ranks` is the size of tp. Draws from torch's generator."""
    reason = ""
    for shrinking, is_last in _shrinkings(structure, ranks):
        try:
            with torch.device("meta"):
                empty = _build(structure.model, shrinking)
            if (
                size := sum(each.numel() for each in (*empty.parameters(), *empty.buffers()))
            ) > _MOST_WEIGHTS:
                raise Unproved(f"it still has {size:,} weights")
            if (unlike := structure.unlike(empty)) and not is_last:
                continue
            _randomise(model := _build(structure.model, shrinking).eval())
            copy = SmallCopy(model, shrinking.factor, _inputs(model), unlike)
            built = dict(model.named_modules())
            with torch.no_grad():
                if not copy.at_real_tokens(model(**copy.inputs)).isfinite().all():
                    raise Unproved("its output is not finite")
            # A module that the model builds anew in a call would lose what a split has set on it.
            rebuilt = {name for name, module in model.named_modules() if built.get(name) is not module}
            unlike += [name for name, twin in structure.twins.items() if twin in rebuilt]
            return _with_an_encoders_states(replace(copy, unlike=unlike))
        except Exception as error:  # a model fails as it likes on sizes that its authors never tried
            reason = reason or describe(error)
    raise Unproved(f"no small copy of it runs ({reason})")


@torch.no_grad()
def _with_an_encoders_states(copy: SmallCopy) -> SmallCopy:
    """A decoder runs its cross-attention only if it gets them."""
    if _ENCODED in inspect.signature(copy.model.forward).parameters:
        with suppress(Exception):  # it has none
            inputs = copy.inputs | {_ENCODED: torch.randn(ROWS, LENGTH + 2, copy.model.config.hidden_size)}
            if not copy.at_real_tokens(copy.model(**inputs)).equal(
                copy.at_real_tokens(copy.model(**copy.inputs))
            ):
                return replace(copy, inputs=inputs)
    return copy


def _shrinkings(structure: Structure, ranks: int) -> Iterator[tuple[Shrinking, bool]]:
    """Each with whether it has all the layers."""
    model = structure.model
    is_small = sum(each.numel() for each in model.parameters()) < _SMALL_ALREADY
    possible = [1] if is_small else factors(model.config.get_text_config().to_dict())
    is_deep = any(depth < length for length, depth in structure.depths.items())
    for factor in dict.fromkeys([possible[0], *possible[1:3], possible[-1]]):
        if is_deep:
            yield Shrinking(factor, structure.depths, ranks), False
        yield Shrinking(factor, {}, ranks), True


def _build(model: Any, shrinking: Shrinking) -> Any:
    """An accelerator's kernels give way to torch's attention. Uses private names of transformers."""
    is_sdpa = model.config._attn_implementation != "eager" and model._supports_sdpa
    options = {"attn_implementation": "sdpa" if is_sdpa else "eager", "experts_implementation": "eager"}
    return type(model)._from_config(shrinking.apply(model.config), **options).float()


@torch.no_grad()
def _randomise(model: nn.Module) -> None:
    """A model's own first weights hide faults: biases are 0, norms 1, and attention is nearly uniform."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim > 1:
                inputs = (
                    input_width(module)
                    if is_linear(module)
                    else weight.shape[1:].numel() / weight.shape[1] ** (weight.ndim == 3)
                )
                weight.normal_(std=max(inputs, 1) ** -0.5)
            else:
                weight.uniform_(-0.5, 0.5).add_("bias" not in name)


def _inputs(model: Any) -> dict[str, Any]:
    config, takes = model.config, inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = {"return_dict": True} | (
        {"use_cache": False} if "use_cache" in takes or "cache" in takes else {}
    )
    if signal := signal_for(model, takes, ROWS):
        inputs |= signal
    else:
        inputs["input_ids"] = _ordinary_tokens(config)
        inputs["attention_mask"] = mask = torch.ones(ROWS, LENGTH, dtype=torch.long)
        mask[1, :3] = mask[2, -4:] = 0
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = _ordinary_tokens(config)
    return inputs


def _ordinary_tokens(config: Any) -> Tensor:
    """From the whole vocabulary, so that every rank embeds some. No placeholder of an image is among them."""
    text = config.get_text_config()
    fields = [*config.to_dict().items(), *text.to_dict().items()]
    special = [value for name, value in fields if "token_i" in name and isinstance(value, int)]
    ids = torch.tensor([each for each in range(text.vocab_size) if each not in special])
    return ids[torch.randint(len(ids), (ROWS, LENGTH))]
