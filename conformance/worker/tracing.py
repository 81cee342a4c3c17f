"""Records what enters and leaves each module, and the gradients of both."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from conformance.worker.module_names import Names
from conformance.worker.module_watch import running_node
from conformance.worker.tensors import float_tensors, plain_copy, tensors_in

INPUT = -1


class Point(NamedTuple):
    """A tensor of one call of a module: its first input, or the output at `slot`."""

    module: str
    call: int
    slot: int
    gradient: bool = False


class Trace:
    """`tensors` is in the order of the forward pass, with the gradients after it."""

    def __init__(self, names: Names, *, gradients: bool) -> None:
        self.tensors: dict[Point, Tensor] = {}
        self.callers: dict[Point, str] = {}
        self.masks: list[Tensor] = []
        self._names = names
        self._gradients = gradients
        self._calls: Counter[str] = Counter()
        self._entered: list[tuple[nn.Module, str, int]] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in self._names:
                # Outside the port's own hooks, which belong to the module.
                hooks.enter_context(
                    module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = self._names[module]
        if any(name == outer for _, outer, _ in self._entered):  # inside its wrapper
            return None
        arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        key = next((key for key, value in arguments.items() if _is_float(value)), None)
        if key is not None and self._gradients and arguments[key].requires_grad:
            # The view's gradient is what this module alone sends back.
            arguments[key] = arguments[key].view_as(arguments[key])
        if running_node() is None:  # not a checkpoint's second run
            if not self._entered:
                masks = map(kwargs.get, ("attention_mask", "decoder_attention_mask"))
                self.masks += [mask.bool() for mask in masks if isinstance(mask, Tensor)]
            self._calls[name] += 1
            if key is not None:
                self._record(Point(name, self._calls[name], INPUT), arguments[key])
            self._entered.append((module, name, self._calls[name]))
        return tuple(arguments[place] for place in range(len(args))), {key: arguments[key] for key in kwargs}

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._entered and self._entered[-1][0] is module:
            _, name, call = self._entered.pop()
            for slot, tensor in enumerate(float_tensors(output).values()):
                self._record(Point(name, call, slot), tensor)

    def _record(self, point: Point, tensor: Tensor) -> None:
        self.callers[point] = self._entered[-1][1] if self._entered else ""
        self._keep(point, tensor)
        if self._gradients and tensor.requires_grad:
            tensor.register_hook(lambda gradient: self._keep(point._replace(gradient=True), gradient))

    def _keep(self, point: Point, tensor: Tensor | None) -> None:
        if tensor is not None:
            local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            self.tensors[point] = plain_copy(local)


class LineageTrace(Trace):
    """Also learns which traced tensors each one is directly made from."""

    def __init__(self, names: Names, *, gradients: bool) -> None:
        super().__init__(names, gradients=gradients)
        self.sources: dict[Point, frozenset[Point]] = {}
        self._lineage = _Lineage()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with super().recording(), self._lineage:
            yield

    def _record(self, point: Point, tensor: Tensor) -> None:
        super()._record(point, tensor)
        self.sources[point] = self._lineage.of.get(tensor, frozenset())
        self._lineage.of[tensor] = frozenset([point])


class _Lineage(TorchFunctionMode):
    """An op's results descend from all that its arguments do."""

    def __init__(self) -> None:
        super().__init__()
        self.of: Any = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        changed = tensors_in(args[0] if func is Tensor.__setitem__ else result).values()
        if changed:
            parents = [self.of[tensor] for tensor in tensors_in((args, kwargs)).values() if tensor in self.of]
            for tensor in changed if parents else ():
                self.of[tensor] = parents[0].union(*parents[1:]) if parents[1:] else parents[0]
        return result


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
