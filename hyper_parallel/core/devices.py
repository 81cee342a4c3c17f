"""Which device a rank computes on, and which back end joins the ranks."""

import os
from collections.abc import Mapping

import torch
import torch.distributed as dist


def start_rank(device_type: str | None) -> str:
    """Sets this rank's device, and starts the default process group if there is none. Returns the type."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    backends = _running_backends()
    device_type = choose_device_type(device_type, accelerator.type if accelerator else None, backends)
    if device_type != "cpu":
        # `DeviceMesh` leaves every rank on the first device once anything has touched the accelerator.
        bound = getattr(dist.group.WORLD, "bound_device_id", None)
        chosen = bound.index if bound else torch.accelerator.current_device_index() or None
        rank = dist.get_rank() if backends else int(os.environ.get("RANK", 0))
        count = torch.accelerator.device_count()
        torch.accelerator.set_device_index(choose_device_index(chosen, count, rank, os.environ))
    if not backends:
        dist.init_process_group(backend_for(device_type))
    return device_type


def choose_device_type(asked: str | None, accelerator: str | None, backends: Mapping[str, str]) -> str:
    """`backends` are the running group's, by device type."""
    # A Mac's GPU has no collectives.
    usable = ["cpu"] if accelerator in (None, "mps") else ["cpu", str(accelerator)]
    if asked is not None and asked not in usable:
        raise ValueError(f"device_type={asked!r}, but the ranks of this machine can use only {usable}")
    # gloo lists CUDA too, but lacks most collectives there.
    is_served = not backends or backends.get(usable[-1], "gloo") != "gloo"
    device_type = asked or (usable[-1] if is_served else "cpu")
    if backends and device_type not in backends:
        raise ValueError(
            f"the process group has no back end for {device_type}, only {dict(backends)}; "
            f"let build_mesh start it, or start it with {backend_for(device_type)!r}"
        )
    return device_type


def choose_device_index(chosen: int | None, count: int, rank: int, variables: Mapping[str, str]) -> int:
    """`chosen` is the user's own choice, and `variables` are the launcher's."""
    if chosen is not None:
        return chosen
    local_rank = int(variables.get("LOCAL_RANK", rank))
    if local_rank >= count and "LOCAL_WORLD_SIZE" in variables:
        raise ValueError(
            f"torchrun started {variables['LOCAL_WORLD_SIZE']} ranks on a machine with {count} devices; "
            "start fewer, or pass device_type='cpu'"
        )
    return local_rank % count  # other launchers may show each rank only its own device


def backend_for(device_type: str) -> str:
    """With gloo beside an accelerator's own, for offloaded gradients and for Python objects."""
    if device_type == "cpu":
        return "gloo"
    return f"cpu:gloo,{device_type}:{dist.get_default_backend_for_device(device_type)}"


def _running_backends() -> dict[str, str]:
    entries = dist.get_backend_config().split(",") if dist.is_initialized() else []
    return dict(entry.split(":") for entry in entries)
