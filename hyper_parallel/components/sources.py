"""What the components need to know of the module that they replace."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.distributed.common.wrapping import changed
from hyper_parallel.distributed.weights.parameters import shadowed
from hyper_parallel.distributed.weights.weight_maps import StoredBlock


def require_known_code(module: nn.Module, known: Collection[str]) -> None:
    """A component computes one fixed thing. A source that does more, such as clipping, would lose that."""
    forward = inspect.unwrap(type(module).forward)
    if unknown := sorted(set(forward.__code__.co_names).difference(known)):
        raise ValueError(
            f"{type(module).__name__}.forward uses {', '.join(unknown)}, which the component lacks"
        )


def function_beside(module: nn.Module, name: str) -> Any:
    """The function of that name that the module's own code calls."""
    return inspect.unwrap(type(module).forward).__globals__[name]


def joined(tensors: Sequence[Tensor]) -> nn.Parameter:
    if len({(tensor.requires_grad, tensor.dtype) for tensor in tensors}) > 1:
        raise ValueError("weights can be fused only if they have one dtype, and all or none are frozen")
    return nn.Parameter(torch.cat([tensor.detach() for tensor in tensors]), tensors[0].requires_grad)


def fused_linear(
    module: nn.Module, names: Sequence[str], fused_name: str
) -> tuple[nn.Linear, dict[str, list[StoredBlock]]]:
    """One linear with the rows of all, and its weight map. A source that has it already keeps it."""
    if isinstance(fused := getattr(module, fused_name, None), nn.Linear):
        return fused, {}
    linears: list[Any] = [getattr(module, name, None) for name in names]
    if {type(each) for each in linears} != {nn.Linear} or len({each.bias is None for each in linears}) > 1:
        raise ValueError(f"{', '.join(names)} must be plain linears, all or none of them with a bias")
    *starts, rows = accumulate((each.out_features for each in linears), initial=0)
    fused, blocks = nn.Linear(linears[0].in_features, rows, linears[0].bias is not None, device="meta"), {}
    for leaf, _ in linears[0].named_parameters():
        tensors = [getattr(each, leaf) for each in linears]
        setattr(fused, leaf, joined(tensors))
        blocks[f"{fused_name}.{leaf}"] = [
            StoredBlock(f"{name}.{leaf}", tuple(tensor.shape), (start, 0)[: tensor.ndim])
            for name, tensor, start in zip(names, tensors, starts, strict=True)
        ]
    return fused, blocks


def numbers(*shape: int, seed: int) -> Tensor:
    return torch.randn(
        shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu"
    )


def require_same_results(
    source: nn.Module, component: nn.Module, stand_ins: Mapping[str, Any], *inputs: Any
) -> None:
    """Names don't show what the code does with them. So both run, with small stand-ins for their weights."""
    results = []
    for module in (source, component):
        parts = {name: each for name, each in stand_ins.items() if getattr(module, name, None) is not None}
        with (
            torch.no_grad(),
            torch.device("cpu"),
            shadowed(module, parts),
            changed(module, "training", False),
        ):
            output = module.forward(*inputs)
        results.append(output[0] if isinstance(output, tuple) else output)
    if results[0].shape != results[1].shape or not results[0].allclose(results[1], 1e-3, 1e-4):
        raise ValueError(
            f"this {type(source).__name__} computes something else than {type(component).__name__}"
        )
