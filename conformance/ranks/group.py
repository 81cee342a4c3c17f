"""What runs on a rank: joining the process group, and writing its collectives to the journal."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from conformance.ranks import current_module, gloo_threads, tensor_pickling
from conformance.ranks.frames import is_torchs_or_pythons
from conformance.ranks.journal import Call, line_of
from conformance.ranks.meeting import Meeting

# torch has no public hook on collectives. These c10d operators lie under all of them, DDP's included.
_OPERATORS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "gather_": "gather",
    "scatter_": "scatter",
    "barrier": "barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv",
}
# The argument that must be of one size on all members.
_PAYLOAD_AT = {"all_reduce": 0, "broadcast": 0, "reduce": 0, "all_gather": 1}

# Kernels stay registered only while their library lives.
_libraries: list[torch.library.Library] = []
_device = [torch.device("cpu")]


def device() -> torch.device:
    """What this process computes on. The judge's is always the CPU."""
    return _device[0]


def join(rank: int, world_size: int, meeting: Meeting, journal: Path, timeout: float) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    store: dist.Store
    if meeting.under_torchrun:
        torchruns = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store = dist.PrefixStore(meeting.name, torchruns)
    else:
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(world_size))
        store = dist.FileStore(meeting.name, world_size)
        gloo_threads.share_one_socket_thread()
    backend = meeting.backend
    if meeting.device_type != "cpu":
        _device[0] = torch.device(meeting.device_type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device())
        backend = f"cpu:gloo,{meeting.device_type}:{backend}"  # the layout rules are judged on the CPU
    torch.set_num_threads(1)
    tensor_pickling.use_for_messages()
    gloo_threads.keep_from_preempting()
    _keep_journal(os.open(journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    dist.init_process_group(
        backend,
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=timeout),
    )


def _keep_journal(journal_fd: int) -> None:
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    for name, op in _OPERATORS.items():
        # Every call passes this key last, in any grad mode, and c10d has no kernel for it.
        kernel = _journaled(getattr(torch.ops.c10d, name).default, op, journal_fd)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)


def _journaled(operator: Any, op: str, journal_fd: int) -> Callable[..., Any]:
    def record_and_run(keys: Any, *args: Any, **kwargs: Any) -> Any:
        group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        payload = _describe(args[_PAYLOAD_AT[op]]) if op in _PAYLOAD_AT else ""
        call = Call(
            group.group_name,
            tuple(dist.get_process_group_ranks(group)),
            op,
            payload,
            _caller(),
            current_module.current(),
        )
        os.write(journal_fd, line_of(call))
        # This lets go of the GIL. gloo's threads need it to free tensors, while they lock the queue.
        return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)

    return record_and_run


def _describe(payload: torch.Tensor | list[torch.Tensor]) -> str:
    tensors = [payload] if isinstance(payload, torch.Tensor) else payload
    if not tensors or tensors[0].is_sparse:
        return ""
    return f"{sum(tensor.numel() for tensor in tensors)} x {str(tensors[0].dtype).removeprefix('torch.')}"


def _caller() -> str:
    frame: FrameType = sys._getframe()
    while frame.f_back and ((file := frame.f_code.co_filename) == __file__ or is_torchs_or_pythons(file)):
        frame = frame.f_back
    if frame.f_code.co_filename == __file__:  # autograd's threads and gloo's start in C++
        return "a thread with no Python caller"
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
