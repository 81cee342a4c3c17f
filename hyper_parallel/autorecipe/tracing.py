"""One call of the small copy: which modules run, with what, and who reads each weight."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hyper_parallel.autorecipe.small_copy import SmallCopy
from hyper_parallel.autorecipe.structure import is_within
from hyper_parallel.distributed.common.graphs import first_nodes, nodes_between
from hyper_parallel.distributed.tensor_parallel.linears import is_linear

# Reading one of these of a weight needs no values.
_METADATA = {getattr(Tensor, name).__get__ for name in ("dtype", "device", "requires_grad", "ndim", "shape")}


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        return [each for each in tree_leaves((self.args, self.kwargs)) if isinstance(each, Tensor)]

    def floats(self) -> list[Tensor]:
        return [each for each in self.tensors() if each.is_floating_point()]


@dataclass
class Trace:
    """All is by module name. `calls` has each module's first call, in their order.

    `used` has the modules whose own weights a call with the fewest inputs reads. `read_from_above` says for
    weights that are read while their module is not running, how far above it the nearest running one is.
    """

    calls: dict[str, Call] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    read_from_above: dict[str, int] = field(default_factory=dict)
    products: dict[Any, str] = field(default_factory=dict)
    tuple_lengths: dict[str, int] = field(default_factory=dict)

    def linears_before(self, linear: str, block: str) -> list[str]:
        """The linears in `block` whose products reach the input of `linear` through no other linear."""
        starts, outside = (first_nodes(self.calls[name].tensors()) for name in (linear, block))
        nodes = nodes_between(starts, outside, self.products)
        found = {self.products[node] for node in nodes if node in self.products}
        return [name for name in self.calls if name in found and is_within(name, block)]


def trace(copy: SmallCopy) -> Trace:
    recorder = _Recorder(copy.model)
    with ExitStack() as stack:
        for name, module in copy.model.named_modules():
            stack.enter_context(
                module.register_forward_pre_hook(partial(recorder.enter, name), with_kwargs=True)
            )
            stack.enter_context(module.register_forward_hook(partial(recorder.leave, name), always_call=True))
        with recorder:
            copy.model(**copy.inputs)
            recorder.is_first_call = False
            recorder.trace.used.clear()
            with torch.no_grad():  # training may take other paths
                buffers = [(each, each.clone()) for each in copy.model.buffers()]
                copy.model.train()(**copy.fewest_inputs())
                for buffer, before in buffers:  # a batch norm's variance of three rows would magnify rounding
                    buffer.copy_(before)
            copy.model.eval()
            with suppress(Exception):  # then generation is no part of the proof either
                generated_logits(copy.model, copy)
    return recorder.trace


def generated_logits(model: Any, copy: SmallCopy) -> Tensor:
    """Of a prompt, and of a step that reads the cache."""
    output = model.generate(
        **copy.prompts(),
        max_new_tokens=2,
        do_sample=False,
        num_beams=1,
        eos_token_id=None,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits)


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.trace, self.is_first_call = Trace(), True
        self._running: list[str] = []
        self._owners: dict[int, list[str]] = {}
        for name, module in model.named_modules():
            for weight in module.parameters(recurse=False):
                self._owners.setdefault(id(weight), []).append(name)

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._running.append(name)
        if self.is_first_call:
            self.trace.calls.setdefault(name, Call(args, dict(kwargs)))

    def leave(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        self._running.pop()
        if self.is_first_call and isinstance(output, tuple | list):
            self.trace.tuple_lengths[name] = len(output)
        if self.is_first_call and is_linear(module) and isinstance(output, Tensor) and output.requires_grad:
            output = output.clone()  # a view's node would be lost to a change in place
            self.trace.products[output.grad_fn] = name
        return output

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self._running and func not in _METADATA:
            for given in (*args, *(kwargs or {}).values()):
                for each in given if isinstance(given, list | tuple) else (given,):
                    if owners := self._owners.get(id(each)):
                        self._note_read(owners)
        return func(*args, **kwargs or {})

    def _note_read(self, owners: list[str]) -> None:
        running = [name for name in owners if name in self._running]
        self.trace.used.update(owners)
        for name in () if running else owners:
            around = max((each for each in self._running if is_within(name, each)), key=len, default="")
            level = name.count(".") + 1 - (around.count(".") + 1 if around else 0)
            self.trace.read_from_above[name] = max(level, self.trace.read_from_above.get(name, 0))
