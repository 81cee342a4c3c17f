"""Several ranks in one process, as threads that take turns.

A proof needs no real ranks then, and can't hang: when all wait, that is seen at once. While it runs, torch's
private record of process groups is swapped for the running rank's own.
"""

import functools
import itertools
import sys
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.distributed.common.wrapping import changed

Result = TypeVar("Result")
_BACKEND = "hyper_parallel_simulated"
_NATIVE: Any = torch._C._distributed_c10d
_identities = itertools.count(1)
_local = threading.local()


class _Stopped(BaseException):
    """Another rank has failed. No `except Exception` of the model's may keep this one running."""


def on_simulated_ranks(count: int, work: Callable[[], Result]) -> list[Result]:
    """Each rank's result, or the first error. A rank has its own random state, and its own seed."""
    _register()
    scheduler = _Scheduler(count)
    threads = [
        threading.Thread(target=scheduler.run, args=(rank, work), daemon=True) for rank in range(count)
    ]
    with ExitStack() as stack:
        stack.callback(_NATIVE._set_global_rank, dist.get_rank() if dist.is_initialized() else -1)
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.enter_context(changed(sys, "excepthook", sys.excepthook))
        for name in ("_world", "_backend", "_default_pg_init_method"):
            stack.enter_context(changed(distributed_c10d, name, getattr(distributed_c10d, name, None)))
        stack.enter_context(changed(DeviceMesh, "__init__", _with_an_identity(DeviceMesh.__init__)))
        _NATIVE._set_thread_isolation_mode(True)
        stack.callback(_NATIVE._set_thread_isolation_mode, False)
        for thread in threads:
            thread.start()
        try:
            scheduler.turns[0].release()
            for thread in threads:
                thread.join()
        except BaseException as error:  # an interrupt: the ranks must end before torch gets its groups back
            scheduler.errors.append(error)
            for thread in threads:
                thread.join()
    if scheduler.errors:
        raise scheduler.errors[0]
    return [scheduler.results[rank] for rank in range(count)]


def _with_an_identity(initialise: Callable[..., None]) -> Callable[..., None]:
    """torch caches by mesh what depends on the rank, so no two ranks' meshes may be equal."""

    def wrapper(mesh: Any, *args: Any, **kwargs: Any) -> None:
        initialise(mesh, *args, **kwargs)
        mesh._thread_id, mesh._hash = getattr(_local, "identity", None), None

    return wrapper


class _Scheduler:
    def __init__(self, count: int) -> None:
        self.turns = [threading.Semaphore(0) for _ in range(count)]
        self.mail: dict[Hashable, deque[Any]] = defaultdict(deque)
        self.results: dict[int, Any] = {}
        self.errors: list[BaseException] = []
        # For each rank that has not ended: the mailbox that it waits for, if any.
        self._waiting: dict[int, Hashable] = dict.fromkeys(range(count))

    def run(self, rank: int, work: Callable[[], Any]) -> None:
        self.turns[rank].acquire()
        try:
            if not self.errors:
                _local.scheduler, _local.rank, _local.identity = self, rank, next(_identities)
                distributed_c10d._world = _empty_world()
                torch.default_generator.manual_seed(rank)
                dist.init_process_group(
                    _BACKEND, store=dist.HashStore(), rank=rank, world_size=len(self.turns)
                )
                self.results[rank] = work()
        except BaseException as error:
            self.errors.append(error)
        finally:
            _NATIVE._unregister_all_process_groups()
            del self._waiting[rank]
            self._pass_turn()

    def take(self, key: Hashable) -> Any:
        if not self.mail[key] and not self.errors:
            world, state = distributed_c10d._world, torch.get_rng_state()
            self._waiting[_local.rank] = key
            self._pass_turn()
            self.turns[_local.rank].acquire()
            self._waiting[_local.rank], distributed_c10d._world = None, world
            torch.set_rng_state(state)
        if self.errors:
            raise _Stopped
        return self.mail[key].popleft()

    def _pass_turn(self) -> None:
        ready = [rank for rank, key in self._waiting.items() if key is None or self.mail[key]]
        if self._waiting and not ready and not self.errors:
            self.errors.append(RuntimeError("the ranks would wait for each other for ever"))
        if self._waiting:
            self.turns[(ready or list(self._waiting))[0]].release()


def _empty_world() -> Any:
    tables = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "tags_to_pg", "pg_to_tag")
    return SimpleNamespace(
        default_pg=None, group_count=0, comms=[], pg_coalesce_state={}, **{name: {} for name in tables}
    )


@functools.cache
def _register() -> None:
    dist.Backend.register_backend(
        _BACKEND, lambda options, _: _Group(options), extended_api=True, devices=["cpu"]
    )


class _Work(dist.Work):
    """A receive happens when it is waited for."""

    def __init__(self, finish: Callable[[], Any] | None = None) -> None:
        super().__init__()
        self._finish = finish

    def wait(self, timeout: Any = None) -> bool:
        if finish := self._finish:
            self._finish = None
            finish()
        return True


def _done(result: Any) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(result)
    return _NATIVE._create_work_from_future(future)


def _fill(target: Tensor, values: Tensor) -> None:
    if target.numel() != values.numel() or target.dtype != values.dtype:
        raise RuntimeError(f"a rank sends {tuple(values.shape)} where another expects {tuple(target.shape)}")
    target.data.copy_(values.view(target.shape))


class _Group(dist.ProcessGroup):
    """torch calls these methods in the place of a back end's. Each is an all-to-all of Python objects."""

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg]
        self._name = options.group_id
        self._counts: Counter[Hashable] = Counter()

    @property
    def group_name(self) -> Any:
        return self._name

    def getBackendName(self) -> str:
        return _BACKEND

    def _post(self, peer: int, tag: Hashable, value: Any) -> None:
        _local.scheduler.mail[self._name, self.rank(), peer, tag].append(value)

    def _take(self, peer: int, tag: Hashable) -> Any:
        return _local.scheduler.take((self._name, peer, self.rank(), tag))

    def _exchange(self, operation: str, parts: Sequence[Tensor]) -> list[Tensor]:
        for peer, part in enumerate(parts):
            self._post(peer, None, (operation, part.detach().clone(memory_format=torch.contiguous_format)))
        operations, arrived = zip(*(self._take(peer, None) for peer in range(self.size())), strict=True)
        if len(set(operations)) > 1:
            raise RuntimeError(f"the ranks call different collectives: {', '.join(operations)}")
        return list(arrived)

    def _reduced(self, operation: str, parts: Sequence[Tensor], options: Any) -> Tensor:
        stacked, kinds = torch.stack(self._exchange(operation, parts)), dist.ReduceOp
        kind = options.reduceOp if options else kinds.SUM
        reductions = (
            (kinds.SUM, torch.sum),
            (kinds.AVG, torch.mean),
            (kinds.MAX, torch.amax),
            (kinds.MIN, torch.amin),
        )
        reduce: Any = next(function for each, function in reductions if kind == each)
        return reduce(stacked, 0).to(stacked.dtype)

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        for tensor in tensors:
            _fill(tensor, self._reduced("all_reduce", [tensor] * self.size(), opts))
        return _done(tensors)

    def broadcast(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        _fill(tensors[0], self._exchange("broadcast", tensors * self.size())[opts.rootRank])
        return _done(tensors)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        for output, part in zip(outputs[0], self._exchange("all_gather", inputs * self.size()), strict=True):
            _fill(output, part)
        return _done(outputs)

    def all_gather_single(self, output: Tensor, own: Tensor, opts: Any = None) -> Any:
        _fill(output, torch.stack(self._exchange("all_gather", [own] * self.size())))
        return _done(output)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return [self.all_gather_single(*pair) for pair in zip(outputs, inputs, strict=True)][-1]

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        _fill(outputs[0], self._reduced("reduce_scatter", inputs[0], opts))
        return _done(outputs)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter([output], [whole.reshape(self.size(), -1).unbind()], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return [self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, inputs, strict=True)][-1]

    def all_to_all_single(
        self, output: Tensor, rows: Tensor, received: Any, sent: Any, opts: Any = None
    ) -> Any:
        parts = rows.split(list(sent)) if sent else rows.tensor_split(self.size())
        _fill(output, torch.cat(self._exchange("all_to_all", parts)))
        return _done(output)

    def barrier(self, opts: Any = None) -> Any:
        return self.allreduce([torch.zeros(1)])

    def send(self, tensors: Any, peer: int, tag: int) -> Any:
        self._post(
            peer,
            self._numbered("send", peer, tag),
            tensors[0].detach().clone(memory_format=torch.contiguous_format),
        )
        return _Work()

    def recv(self, tensors: Any, peer: int, tag: int) -> Any:
        numbered = self._numbered("recv", peer, tag)
        return _Work(lambda: self._receive(tensors[0], self._take(peer, numbered)))

    def _numbered(self, direction: str, peer: int, tag: int) -> Hashable:
        """Messages meet receives in the order in which those were posted, and not waited for."""
        self._counts[direction, peer, tag] += 1
        return tag, self._counts[direction, peer, tag]

    def _receive(self, target: Tensor, message: Tensor) -> None:
        if target.dtype == torch.uint8 and message.nbytes < target.nbytes:  # as gloo, which fills the front
            target = target[: message.nbytes]
        _fill(target, message.flatten().view(target.dtype))
