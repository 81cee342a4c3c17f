"""Dropout and other noise, right whether the ranks have one seed or a seed each.

Ranks that hold the same activations must draw the same numbers, or their weights drift apart. Ranks that hold
different parts (rows, layers, tokens, heads) must not. So a call in training mode draws from a stream that
the cp x tp ranks share, and each split region from a branch of it.

A branch depends only on the generator's state, so activation checkpointing draws the same masks again.
"""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.distributed.common.agreement import first_ranks_number
from hyper_parallel.distributed.common.topology import DATA_AXES, Topology
from hyper_parallel.distributed.common.wrapping import Forward, changed, wrap_forward

# The upper half of our streams' seeds. The generator's state then says whether it is one of them.
_TAG = 0x48505253
_SHARING_AXES = ("cp", "tp")
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_RATE = re.compile(r"^p$|drop|jitter|noise")


def is_noisy(module: nn.Module) -> bool:
    return isinstance(module, _DROPOUTS) or hasattr(module, "jitter_noise")


def has_noise(layer: nn.Module) -> bool:
    """Whether a part of it in training mode, or its config, has a rate of dropout or noise above 0."""
    parts = [part for part in layer.modules() if part.training]
    configs = {id(part.config): part.config for part in parts if hasattr(part, "config")}
    settings = (each for owner in (*parts, *configs.values()) for each in vars(owner).items())
    return any(_is_a_rate(name) and isinstance(value, int | float) and value > 0 for name, value in settings)


@cache
def _is_a_rate(name: str) -> bool:
    return bool(_RATE.search(name))


class RandomStreams:
    """The caller's own generator moves on only if the model drew something, as in one process."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._attached: dict[nn.Module, _Region] = {}
        self._has_drawn = False
        # While a compiled layer without noise runs. A change of streams would cut its graph.
        self.is_quiet = False

    def attach(
        self,
        module: nn.Module,
        axes: Sequence[str] = (),
        until: nn.Module | None = None,
        since: Sequence[nn.Module] = (),
    ) -> None:
        """`module` is split over `axes`, from the first of its parts `since` up to its part `until`.

        Parts are attached before their owners.
        """
        if module not in self._attached:
            switches = [part for part in module.modules() if part is module or part in self._attached]
            region = _Region(self, len(self._attached) + 1, axes, switches, bool(since), until is not None)
            self._attached[module] = region
            wrap_forward(module, region.run)
            for part in since:
                part.register_forward_pre_hook(region.begin)
            if until is not None:
                until.register_forward_pre_hook(region.end)

    def attach_later(
        self, dropout: nn.Module, around: Sequence[nn.Module], apart: Sequence[str], alike: Sequence[str]
    ) -> None:
        """For a new part of the modules `around`.

        Ranks that differ on `apart` draw other masks. Those that differ on `alike` draw the same, although
        the region around them has parted their streams.
        """
        if alike:
            wrap_forward(dropout, partial(self._run_alike, dropout, len(self._attached) + 1, alike))
        self.attach(dropout, apart)
        for module in filter(self._attached.__contains__, around):
            self._attached[module].add_switch(dropout)

    @torch.compiler.disable
    def _run_alike(
        self, dropout: nn.Module, region: int, axes: Sequence[str], forward: Forward, whole: Tensor, /
    ) -> Tensor:
        if not dropout.training:
            return forward(whole)
        leave = self._enter(first_ranks_number(self._topology, _checksum(self._states()), axes), region)
        try:
            return forward(whole)
        finally:
            leave()

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Does nothing inside another such block."""
        leave = self._enter_shared()
        try:
            yield
        finally:
            if leave:
                self._leave_shared(leave)

    @torch.compiler.disable
    def _enter_shared(self) -> Callable[[], None] | None:
        if _is_in_a_stream():
            return None
        first = first_ranks_number(self._topology, _checksum(self._states()), _SHARING_AXES)
        self._has_drawn = False
        return self._enter(first, *map(self._topology.rank, ("pp", *DATA_AXES)))

    @torch.compiler.disable
    def _leave_shared(self, leave: Callable[[], None]) -> None:
        leave()
        if self._has_drawn:
            torch.rand((), device="cpu")

    @torch.compiler.disable
    def branch(self, region: int, axes: Sequence[str]) -> Callable[[], None] | None:
        """From now on, ranks that differ on `axes` draw other numbers. Returns the way back, if any."""
        if not axes or not _is_in_a_stream():
            return None
        return self._enter(_checksum(self._states()), region, *map(self._topology.rank, axes))

    def _enter(self, *numbers: int) -> Callable[[], None]:
        earlier, seed = self._states(), _TAG << 32 | zlib.crc32(repr(numbers).encode())
        torch.default_generator.manual_seed(seed)
        for device in self._generators[1:]:
            device.manual_seed(seed)
        return partial(self._leave, earlier, _checksum(self._states()))

    @torch.compiler.disable
    def _leave(self, earlier: list[Tensor], when_fresh: int) -> None:
        self._has_drawn |= _checksum(self._states()) != when_fresh
        for generator, state in zip(self._generators, earlier, strict=True):
            generator.set_rng_state(state)

    def _states(self) -> list[Tensor]:
        return [generator.get_rng_state() for generator in self._generators]

    @property
    def _generators(self) -> list[Any]:
        kind = self._topology.mesh.device_type
        return [torch] if kind == "cpu" else [torch, torch.get_device_module(kind)]


class _Region:
    """`switches` are the modules in it whose training mode may turn noise on."""

    def __init__(
        self,
        streams: RandomStreams,
        number: int,
        axes: Sequence[str],
        switches: list[nn.Module],
        begins_later: bool,
        ends_earlier: bool,
    ) -> None:
        self._streams, self._number, self._axes, self._switches = streams, number, axes, switches
        self._leave: Callable[[], None] | None = None
        self._begins_later, self._is_due = begins_later, False
        self._ends_earlier, self._is_running = ends_earlier, False

    def add_switch(self, module: nn.Module) -> None:
        self._switches.append(module)

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._streams.is_quiet or not self._is_training():
            return forward(*args, **kwargs)
        with self._streams.shared(), changed(self, "_is_running", True):
            self._is_due = True
            if not self._begins_later:
                self.begin()
            try:
                return forward(*args, **kwargs)
            finally:
                self.end()

    def begin(self, *_: Any) -> None:
        if self._streams.is_quiet:
            return
        # Checkpointing that was turned on before the split recomputes the module without `run`.
        is_recomputed = self._ends_earlier and not (self._is_running or self._leave) and self._is_training()
        if self._is_due or is_recomputed:
            self._is_due, self._leave = False, self._streams.branch(self._number, self._axes)

    def end(self, *_: Any) -> None:
        if self._streams.is_quiet:
            return
        self._is_due = False
        if leave := self._leave:
            self._leave = None
            leave()

    def _is_training(self) -> bool:
        return any(module.training for module in self._switches)


def _is_in_a_stream() -> bool:
    return torch.initial_seed() >> 32 == _TAG


def _checksum(states: list[Tensor]) -> int:
    return zlib.crc32(b"".join(state.numpy().tobytes() for state in states))
