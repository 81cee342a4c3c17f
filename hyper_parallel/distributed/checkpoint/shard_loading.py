"""Loads a transformers folder into a model that is split while still empty."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hyper_parallel.core.cuts import chunk_ranges
from hyper_parallel.distributed.checkpoint.pretrained_files import stored_tensors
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
    def fill(self, device: torch.device) -> None:
        """After the model is split."""
        weights = weights_of(self.model)
        for name, weight in weights.tensors.items():
            filled = torch.empty_like(weight, device=device)
            for stored_name, part in weights.parts(name, filled):
                for source in self.sources[stored_name]:
                    if (shared := source.box.overlap(part.box)).size:
                        source.read_into(shared.within(part.box).of(part.values), shared)
            if isinstance(weight, nn.Parameter):
                filled = nn.Parameter(filled, requires_grad=weight.requires_grad)
            # The object stays, since ties and `fully_shard` refer to it.
            torch.utils.swap_tensors(weight, filled)


def open_empty(
    model_class: Any, path_or_id: str, config: Any, options: Mapping[str, Any]
) -> EmptyModel | None:
    """None where only transformers' own loading gives the right model."""
    if (
        options.get("use_safetensors") is False
        or any(options.get(name) not in (None, False) for name in _OPTIONS_FOR_WHOLE_LOADS)
        or any(getattr(config, name, None) for name in _FIELDS_FOR_WHOLE_LOADS)
        or (stored := stored_tensors(path_or_id, options)) is None
    ):
        return None
    # transformers settles the config, the dtypes and the generation config, and reads no weight.
    # It would choose the hub's kernels for the meta device.
    on_meta = {**options, "device_map": "meta", "force_download": False, "use_kernels": False}
    model, loaded = model_class.from_pretrained(path_or_id, output_loading_info=True, **on_meta)
    sources = find_sources(model, stored, options.get("key_mapping"))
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
