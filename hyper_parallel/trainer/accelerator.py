"""accelerate's `Accelerator` on a mesh: it leaves the model alone, and gathers over the replicas only."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.utils.data import DataLoader

from hyper_parallel.core.collectives import join_shards
from hyper_parallel.distributed.common.state import state_of
from hyper_parallel.distributed.common.topology import DATA_AXES, Topology
from hyper_parallel.distributed.training.clipping import clip_grad_norm_
from hyper_parallel.trainer.loader import Deal, ReplicaLoader, replica_of

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class MeshAccelerator(Accelerator):
    """`deal` is that of the batch at hand, and `loss_weight` what this replica's loss on it counts for."""

    def __init__(self, model_of: Callable[[], nn.Module], **options: Any) -> None:
        super().__init__(**options, device_placement=False)
        self._model_of = model_of
        self.deal: Deal | None = None
        self.loss_weight = 1.0
        if self.mixed_precision == "fp16" and not self.native_amp:  # on a CPU accelerate would ignore it
            self.native_amp, self.scaler = True, torch.amp.GradScaler(self.device.type)

    @property
    def topology(self) -> Topology:
        state = state_of(self._model_of())
        assert state
        return state.topology

    @property
    def num_processes(self) -> int:
        """Trainers multiply a loss by this, to undo DDP's average. Here `loss_weight` has seen to that."""
        return 1

    @contextmanager
    def autocast(self, autocast_handler: Any = None) -> Iterator[None]:
        dtype = _DTYPES.get(self.mixed_precision)
        if dtype is None:
            yield
            return
        with torch.autocast(self.device.type, dtype):
            yield

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        if state_of(model) is None:
            raise ValueError(f"{type(model).__name__} is not parallel; call hyper_parallel.parallelize on it")
        return model

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> ReplicaLoader:
        def announce(deal: Deal | None) -> None:
            self.deal = deal

        return ReplicaLoader(data_loader, self.topology, self.dataloader_config, announce)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        super().backward(loss * self.loss_weight, **kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def gather(self, tensor: Any) -> Any:
        """Joins the replicas' tensors along their first dimension, where they may differ in length."""
        return recursively_apply(self._joined, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """As `gather`, without what lies beyond the rows of a short batch."""
        rows = self.deal.rows[replica_of(self.topology)] if self.deal and self.deal.is_short else None
        if use_gather_object or not _holds_only_tensors(input_data):
            own = list(input_data)[:rows]
            return [each for part in self.topology.gather(own, *DATA_AXES) for each in part]
        return self.gather(recursively_apply(lambda each: torch.atleast_1d(each)[:rows], input_data))

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(own: Tensor) -> Tensor:
            by_replica = self._joined(own[None])
            combine: Any = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[reduction]
            return combine(by_replica, 0) * scale if scale != 1 else combine(by_replica, 0)

        return tensor if reduction == "none" else recursively_apply(reduced, tensor, error_on_other_type=True)

    def _joined(self, own: Tensor) -> Tensor:
        topology, joined = self.topology, torch.atleast_1d(own.detach())
        if self.deal and not self.deal.rows[replica_of(topology)]:
            joined = joined[:0]
        for group in topology.groups(*reversed(DATA_AXES)):
            length = torch.tensor([len(joined)], device=topology.device)
            lengths = join_shards(length, 0, [1] * group.size(), group).tolist()
            joined = join_shards(joined.to(topology.device), 0, lengths, group)
        return joined


def _holds_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda each: each, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
