"""Lists a model's modules, parameters and buffers. Reads no tensor's values and runs no collective."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from hyper_parallel.tools.model_integration.stable_values import (
    as_json,
    fields_of,
    qualified_name,
    signature_text,
)

Entry = dict[str, Any]


@dataclass
class ModelInventory:
    """Plain data, apart from `source` and `checkpoint`, which are what the caller gave."""

    source: Any = None
    checkpoint: Any = None
    config: dict[str, Any] = field(default_factory=dict)
    modules: list[Entry] = field(default_factory=list)
    parameters: list[Entry] = field(default_factory=list)
    buffers: list[Entry] = field(default_factory=list)
    aliases: dict[str, list[list[str]]] = field(default_factory=lambda: {"parameters": [], "buffers": []})

    def to_dict(self) -> dict[str, Any]:
        """A copy that `json.dumps` takes."""
        return as_json(vars(self))


def build_model_inventory(model: nn.Module, *, source: Any = None, checkpoint: Any = None) -> ModelInventory:
    """Works on plain, parallel and meta-device models. One rank may call it alone."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model={model!r} is no torch.nn.Module")
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = [
        _tensor_entry(tensor, names, requires_grad=tensor.requires_grad)
        for names, tensor in _by_tensor(model.named_parameters(remove_duplicate=False))
    ]
    buffers = [
        _tensor_entry(tensor, names, persistent=any(_is_persistent(modules, name) for name in names))
        for names, tensor in _by_tensor(model.named_buffers(remove_duplicate=False))
    ]
    return ModelInventory(
        source=source,
        checkpoint=checkpoint,
        config=_config_of(model),
        modules=[_module_entry(name, module) for name, module in modules.items()],
        parameters=parameters,
        buffers=buffers,
        aliases={"parameters": _shared_names(parameters), "buffers": _shared_names(buffers)},
    )


def _config_of(model: nn.Module) -> dict[str, Any]:
    config = getattr(model, "config", None)
    if isinstance(config, Mapping):
        return as_json(config)
    return as_json(fields_of(config) or getattr(config, "__dict__", {}))


def _module_entry(name: str, module: nn.Module) -> Entry:
    return {
        "fqn": name or "<root>",
        "type": qualified_name(type(module)),
        "forward_signature": signature_text(module.forward),
        "training": module.training,
    }


def _by_tensor(named_tensors: Iterable[tuple[str, Tensor]]) -> list[tuple[list[str], Tensor]]:
    """Each tensor once, with its sorted names, in the order of the least name."""
    groups: dict[int, tuple[list[str], Tensor]] = {}
    for name, tensor in sorted(named_tensors, key=lambda pair: pair[0]):
        groups.setdefault(id(tensor), ([], tensor))[0].append(name)
    return list(groups.values())


def _tensor_entry(tensor: Tensor, names: list[str], **flags: bool) -> Entry:
    return {
        "fqn": names[0],
        "aliases": names,
        "shape": None if nn.parameter.is_lazy(tensor) else list(tensor.shape),
        "dtype": str(tensor.dtype),
        "device": str(tensor.device),
        **flags,
        "is_meta": tensor.is_meta,
        "layout": _layout_of(tensor) if isinstance(tensor, DTensor) else None,
    }


def _shared_names(entries: list[Entry]) -> list[list[str]]:
    return [list(entry["aliases"]) for entry in entries if len(entry["aliases"]) > 1]


def _is_persistent(modules: dict[str, nn.Module], buffer_name: str) -> bool:
    owner, _, leaf = buffer_name.rpartition(".")
    # The public way is state_dict(), whose hooks may rename keys or wait for other ranks.
    return leaf not in modules[owner]._non_persistent_buffers_set


def _layout_of(tensor: DTensor) -> Entry:
    mesh = tensor.device_mesh
    return {
        "mesh_dim_names": list(mesh.mesh_dim_names) if mesh.mesh_dim_names else None,
        "mesh_shape": list(mesh.shape),
        "placements": [_placement_text(placement) for placement in tensor.placements],
    }


def _placement_text(placement: Placement) -> str:
    # fully_shard makes these over tensor-parallel shards. Their class is private.
    if split_factor := getattr(placement, "split_factor", None):
        return f"StridedShard({getattr(placement, 'dim', None)}, split_factor={split_factor})"
    if isinstance(placement, Shard):
        return f"Shard({placement.dim})"
    if isinstance(placement, Partial):
        return f"Partial({placement.reduce_op})"
    return "Replicate()" if isinstance(placement, Replicate) else f"{type(placement).__name__}()"
