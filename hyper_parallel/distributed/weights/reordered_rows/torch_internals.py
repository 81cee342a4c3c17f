"""All that reordered rows take from torch beyond its documented interface."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed import _state_dict_utils
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.optim import optimizer
from torch.utils import _foreach_utils


def allow_foreach(kind: Any) -> None:
    """One parameter of a class that torch doesn't list would cost an optimizer its fast default."""
    optimizer._foreach_supported_types.append(kind)
    _foreach_utils._foreach_supported_types.append(kind)


def label_reduced_gradients(label: Callable[[Any, Any], Any]) -> None:
    """`fully_shard` makes a plain DTensor of a bare shard, which `label(weight, gradient)` then gets.

    Once it is assigned to `.grad`, nothing tells it from a user's DTensor in the right order.
    """
    kind: Any = FSDPParam
    wrap = kind.to_sharded_dtensor

    def labelled(parameter: Any, shard: Tensor) -> Any:
        return label(getattr(parameter, "sharded_param", None), wrap(parameter, shard))

    kind.to_sharded_dtensor = labelled


def arrange_broadcast_tensors(arrange: Callable[[Tensor, Tensor], Tensor]) -> None:
    """With `broadcast_from_rank0`, torch writes a slice of each whole tensor straight into a shard.

    No method of the tensor sees that, so `arrange(target, whole)` gets its turn before.
    """
    distribute = _state_dict_utils._distribute_tensors

    def arranged(local_state_dict: dict[str, Any], keys: list[str], *args: Any, **kwargs: Any) -> None:
        for key in keys:
            if isinstance(pair := local_state_dict.get(key), tuple):
                local_state_dict[key] = pair[0], arrange(*pair)
        distribute(local_state_dict, keys, *args, **kwargs)

    _state_dict_utils._distribute_tensors = arranged
