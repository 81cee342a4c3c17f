"""Loads a transformers folder into a model that is split while still empty."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.quantization_config import Mxfp4Config

from hyper_parallel.core.cuts import chunk_ranges
from hyper_parallel.distributed.checkpoint.initialising import Drawn
from hyper_parallel.distributed.checkpoint.pretrained_files import for_the_hub, stored_tensors
from hyper_parallel.distributed.checkpoint.quantized import (
    Scaled,
    quantization_of,
    refusal_of,
    require_no_scales,
    with_their_scales,
)
from hyper_parallel.distributed.checkpoint.transformers_internals import (
    Source,
    compute_unsaved_buffers,
    find_sources,
)
from hyper_parallel.distributed.checkpoint.weights import weights_of
from hyper_parallel.distributed.weights.boxes import Box

# With one of these, transformers places or changes the weights in ways of its own.
_OPTIONS_FOR_WHOLE_LOADS = (
    "adapter_kwargs",
    "device_map",
    "device_mesh",
    "disable_mmap",
    "distributed_config",
    "fusion_config",
    "gguf_file",
    "kernel_config",
    "quantization_config",
    "state_dict",
    "tp_plan",
    "tp_size",
    "use_kernels",
)
_FIELDS_FOR_WHOLE_LOADS = ("extra_files", "fusion_config", "quantization_config", "transformers_weights")


@dataclass(frozen=True)
class EmptyModel:
    """A model with its weights on the meta device, and where they are stored.

    `stored_twice` has the pairs that the config ties although the files hold both.
    """

    model: Any
    sources: dict[str, list[Source]]
    stored_twice: list[tuple[Source, Source]]

    def ties_hold(self, rank: int, ranks: int) -> bool:
        """Compares this rank's share of the rows. transformers unties a pair that differs."""
        for first, second in self.stored_twice:
            shape = first.stored.shape
            rows = Box.whole(shape).along(0, chunk_ranges(shape[0], ranks)[rank])
            alike = (first.stored.dtype, first.swapped) == (second.stored.dtype, second.swapped)
            if not alike or not first.stored.equals(second.stored, rows):
                return False
        return True


@torch.no_grad()
def fill(
    model: nn.Module, sources: Mapping[str, Sequence[Source | Drawn]], device: torch.device, offload: bool
) -> None:
    """Gives a model that was split while empty its values. With `offload`, only buffers go to the device."""
    weights = weights_of(model)
    for name, weight in weights.tensors.items():
        is_parameter = isinstance(weight, nn.Parameter)
        filled = torch.empty_like(weight, device="cpu" if offload and is_parameter else device)
        for stored_name, part in weights.parts(name, filled):
            for source in sources[stored_name]:
                if (shared := source.box.overlap(part.box)).size:
                    source.read_into(shared.within(part.box).of(part.values), shared)
        if is_parameter:
            filled = nn.Parameter(filled, requires_grad=weight.requires_grad)
        # The object stays, since ties and `fully_shard` refer to it.
        torch.utils.swap_tensors(weight, filled)


class Pretrained:
    """A folder or a hub id, with the keywords for transformers. Refuses what would load wrongly."""

    def __init__(self, model_class: Any, path_or_id: str, config: Any, options: Mapping[str, Any]) -> None:
        self._class, self._path, self._config, self._options = model_class, path_or_id, config, dict(options)
        has_other_files = options.get("use_safetensors") is False or options.get("gguf_file")
        self._stored = None if has_other_files else stored_tensors(path_or_id, options)
        settings = quantization_of(config)
        self._is_fp8 = (method := settings.get("quant_method")) == "fp8"
        if self._is_fp8 and self._stored:
            self._stored = with_their_scales(self._stored, settings.get("weight_block_size", (128, 128)))
            self._config = copy.deepcopy(config)
            for each in (self._config, self._config.get_text_config(decoder=True)):
                vars(each).pop("quantization_config", None)
        elif method == "mxfp4":
            self._options.setdefault("quantization_config", Mxfp4Config(dequantize=True))
        elif settings and not options.get("quantization_config"):  # which may ask to dequantize
            raise refusal_of(method)
        elif not settings:
            require_no_scales(self._stored or {})

    def whole(self) -> tuple[Any, dict[str, Any]]:
        """The model, and transformers' account of the loading."""
        return self._load(self._options)

    def empty(self) -> EmptyModel | None:
        """None where only transformers' own loading gives the right model."""
        if (
            self._stored is None
            or any(self._options.get(name) not in (None, False) for name in _OPTIONS_FOR_WHOLE_LOADS)
            or any(getattr(self._config, name, None) for name in _FIELDS_FOR_WHOLE_LOADS)
        ):
            return None
        # transformers settles the config, the dtypes and the generation config, and reads no weight.
        # It would choose the hub's kernels for the meta device.
        on_meta = {"device_map": "meta", "force_download": False, "use_kernels": False}
        model, loaded = self._load(self._options | on_meta)
        sources = find_sources(model, self._stored, self._options.get("key_mapping"))
        if sources is None or loaded["missing_keys"] or loaded["mismatched_keys"]:
            return None
        stored_twice: list[tuple[Source, Source]] = []
        for tied, origin in model.all_tied_weights_keys.items():
            if tied in sources and origin in sources:
                stored_twice += zip(sources[tied], sources[origin], strict=True)
            sources[tied] = sources[origin] = sources.get(origin) or sources[tied]
        model.tie_weights()
        if not sources.keys() >= model.state_dict().keys():
            return None
        compute_unsaved_buffers(model)
        return EmptyModel(model, sources, stored_twice)

    def _load(self, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if not (self._is_fp8 and self._stored):
            return self._class.from_pretrained(self._path, output_loading_info=True, **options)
        # transformers would keep FP8 on a recent GPU, and its own dequantizing takes all blocks for equal.
        weights = {}
        for key, stored in self._stored.items():
            dtype = torch.float32 if isinstance(stored, Scaled) else stored.dtype
            device = "meta" if options.get("device_map") == "meta" else "cpu"
            weights[key] = torch.empty(stored.shape, dtype=dtype, device=device)
            if device != "meta":
                stored.read_into(weights[key], Box.whole(stored.shape))
        # The config has taken its own fields from the options already.
        taken = {*vars(self._config), "quantization_config"} - {"dtype"}
        others = {name: value for name, value in options.items() if name not in taken}
        model, loaded = self._class.from_pretrained(
            None, config=self._config, state_dict=weights, output_loading_info=True, **others
        )
        model.name_or_path = model.config.name_or_path = self._path
        if model.can_generate() and "generation_config" not in options:
            with suppress(OSError):  # a folder need not have one
                load = transformers.GenerationConfig.from_pretrained
                model.generation_config = load(self._path, **for_the_hub(options))
        return model, loaded
