"""A small model of the user's class, with weights and a batch that show a wrong split."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.autorecipe.layer_paths import depths_with_every_path
from hyper_parallel.autorecipe.small_config import SHORT_SPAN, Shrinking, factors, possible_spans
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


class WritesWeights(Unproved):
    """No axis can take the model."""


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


def small_copy(structure: Structure, ranks: int, cuts_tokens: bool = False) -> SmallCopy:
    """`ranks` is the size of tp. Draws from torch's generator."""
    is_custom = not type(structure.model).__module__.startswith("transformers.")
    reason = ""
    for factor in _factors(structure.model):
        copy, depths = None, structure.depths
        try:
            copy = _copy(structure, Shrinking(factor, {}, ranks))
        except WritesWeights:
            raise
        except Exception as error:  # a model fails as it likes on sizes that its authors never tried
            reason = reason or describe(error)
        if copy and is_custom:
            return _with_short_spans(copy) if cuts_tokens else copy
        if not is_custom and any(depth < length for length, depth in depths.items()):
            with suppress(Exception):
                by_paths = depths_with_every_path(copy.model, copy.inputs) if copy else {}
                depths = {length: max(depth, by_paths.get(length, 0)) for length, depth in depths.items()}
                if not (shallow := _copy(structure, Shrinking(factor, depths, ranks))).unlike:
                    return shallow
        if copy:
            return copy
    raise Unproved(f"no small copy of it runs ({reason})")


def _factors(model: Any) -> list[int]:
    is_small = sum(each.numel() for each in model.parameters()) < _SMALL_ALREADY
    possible = [1] if is_small else factors(model.config.get_text_config().to_dict())
    return list(dict.fromkeys([possible[0], *possible[1:3], possible[-1]]))


def _copy(structure: Structure, shrinking: Shrinking) -> SmallCopy:
    with torch.device("meta"):
        empty = _build(structure.model, shrinking.apply(structure.model.config))
    if (size := sum(each.numel() for each in (*empty.parameters(), *empty.buffers()))) > _MOST_WEIGHTS:
        raise Unproved(f"it still has {size:,} weights")
    _randomise(model := _build(structure.model, shrinking.apply(structure.model.config)).eval())
    copy = SmallCopy(model, shrinking.factor, _inputs(model), structure.unlike(empty))
    built = dict(model.named_modules())
    with refusing_writes(model):
        _require_a_finite_output(copy)
    # A module that the model builds anew in a call would lose what a split has set on it.
    rebuilt = {name for name, module in model.named_modules() if built.get(name) is not module}
    copy.unlike.extend(name for name, twin in structure.twins.items() if twin in rebuilt)
    return _with_an_encoders_states(copy)


@torch.no_grad()
def _require_a_finite_output(copy: SmallCopy) -> None:
    if not copy.at_real_tokens(copy.model(**copy.inputs)).isfinite().all():
        raise Unproved("its output is not finite")


def _with_short_spans(copy: SmallCopy) -> SmallCopy:
    """Custom code names its fields as it likes. Any number that sizes no weight may be a span of tokens."""
    for name in possible_spans(copy.model.config.to_dict(), LENGTH):
        with suppress(Exception):  # it is something else
            setattr(config := deepcopy(copy.model.config), name, SHORT_SPAN)
            model = _build(copy.model, config).eval()
            if _shapes(model) == _shapes(copy.model):
                _randomise(model)
                _require_a_finite_output(shorter := replace(copy, model=model))
                copy = shorter
    return copy


def _shapes(model: nn.Module) -> list[torch.Size]:
    return [weight.shape for weight in model.parameters()]


@contextmanager
def refusing_writes(model: nn.Module) -> Iterator[None]:
    """A rank computes with a gathered copy or a slice of a weight, so such a write would be lost."""
    before = {name: (each, each._version, each.detach().clone()) for name, each in model.named_parameters()}
    yield
    for name, (weight, version, values) in before.items():
        if weight._version != version or not weight.equal(values):
            raise WritesWeights(f"a call of it changes {name} in place")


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


def _build(model: Any, config: Any) -> Any:
    """An accelerator's kernels give way to torch's attention. Uses private names of transformers."""
    is_sdpa = model.config._attn_implementation != "eager" and model._supports_sdpa
    options = {"attn_implementation": "sdpa" if is_sdpa else "eager", "experts_implementation": "eager"}
    return type(model)._from_config(config, **options).float()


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
