"""transformers' own tensor, expert and FSDP parallelism, as `from_pretrained` gives it to its users."""

import copy
import functools
import os
import shutil
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers.distributed import DistributedConfig
from transformers.utils import is_accelerate_available

from conformance.families.weights import weights_of
from conformance.ports.contract import Port

_SIZE_ARGUMENTS = {"dp": "dp_replicate_size", "fsdp": "fsdp_size", "tp": "tp_size"}
# transformers refuses with a ValueError in these functions. Some of its bugs raise one elsewhere.
_REFUSING = ("_resolve_parallel_plans", "shard_param")


class TransformersPort(Port):
    needs_shared_files = True

    def build(self, model: nn.Module, mesh: DeviceMesh, ep: int = 1) -> nn.Module:
        distributed_config = _distributed_config(mesh, ep)
        if not is_accelerate_available():
            raise NotImplementedError(
                "transformers' distributed loading needs accelerate; pip install accelerate"
            )
        with _saved(model) as folder, _reusing_meshes(), _widening_float32(model):
            try:
                return _load(model, folder, distributed_config)
            except ValueError as error:
                if traceback.extract_tb(error.__traceback__)[-1].name in _REFUSING:
                    raise NotImplementedError(str(error)) from error
                raise


def _distributed_config(mesh: DeviceMesh, ep: int) -> DistributedConfig:
    sizes = dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True))
    if sizes.get("cp", 1) > 1:
        raise NotImplementedError("transformers' DistributedConfig has no context parallelism")
    if sizes.get("pp", 1) > 1:
        raise NotImplementedError("this port doesn't drive transformers' pipeline stages")
    arguments: dict[str, Any] = {argument: sizes.get(axis, 1) for axis, argument in _SIZE_ARGUMENTS.items()}
    try:
        return DistributedConfig(**arguments, ep_size=ep)
    except ValueError as error:
        raise NotImplementedError(str(error)) from error


def _load(model: Any, folder: str, distributed_config: DistributedConfig) -> nn.Module:
    # A saved config leaves out the attention and experts implementations; this one has them.
    config = copy.deepcopy(model.config)
    loaded = type(model).from_pretrained(
        folder, config=config, dtype=model.dtype, distributed_config=distributed_config
    )
    # A folder holds neither of these, so users set them after loading.
    for name, parameter in model.named_parameters():
        loaded.get_parameter(name).requires_grad_(parameter.requires_grad)
    if model.is_activation_checkpointing:
        loaded.activation_checkpointing_enable()
    return loaded.train(model.training)


@contextmanager
def _saved(model: Any) -> Iterator[str]:
    """Only rank 0 writes. The others link to its files, so that a rank that fails takes none from them."""
    with tempfile.TemporaryDirectory(prefix="conformance-") as folder:
        if dist.get_rank() == 0:
            model.save_pretrained(folder)
        source = [folder]
        dist.broadcast_object_list(source, src=0)
        if dist.get_rank() != 0:
            shutil.copytree(source[0], folder, copy_function=os.link, dirs_exist_ok=True)
        dist.barrier()
        yield folder


def _widening_float32(reference: Any) -> AbstractContextManager[object]:
    """Some models make their routers float32, to be wider than the rest. Beside float64 that is narrower.

    transformers prepares FSDP for such a mix only in half precision, so a float64 run would fail for a
    reason that no user meets. The empty model takes the reference's float64 before it is split.
    """
    wide = {name for name, weight in weights_of(reference).items() if weight.dtype == torch.float64}
    distribute = type(reference).maybe_distribute_model

    def widen_and_distribute(empty: nn.Module, *arguments: Any) -> nn.Module:
        for name, weight in weights_of(empty).items():
            if name in wide:
                weight.data = weight.data.double()
        return distribute(empty, *arguments)

    return patch.object(type(reference), "maybe_distribute_model", widen_and_distribute)


def _reusing_meshes() -> AbstractContextManager[object]:
    """Each load makes new process groups and frees none, so a long run would use up threads and sockets.

    `from_pretrained` takes no ready mesh, and DTensor's caches keep using the groups of earlier ones.
    """
    return patch.object(dist, "init_device_mesh", functools.partial(_mesh_of_world, dist.group.WORLD))


@functools.cache
def _mesh_of_world(world: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> DeviceMesh:
    return init_device_mesh(*arguments, **keywords)
