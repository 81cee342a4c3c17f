"""Sees the dropout masks that a model draws, and what it applies them to, below all of its modules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.ranks import current_module
from conformance.ranks.current_module import Place
from conformance.worker.module_watch import running_node
from conformance.worker.tensors import plain_copy, tensors_in

_aten = torch.ops.aten
_DRAWING = {_aten.bernoulli, _aten.bernoulli_, _aten.rand, _aten.rand_like, _aten.uniform_}
_MASKING = {_aten.mul, _aten.mul_, _aten.where, _aten.masked_fill, _aten.masked_fill_}
# At our dropout rate, two masks of this size are equal by chance less than once in 10^12 times.
LEAST_ELEMENTS = 64


class Draw(NamedTuple):
    module: str
    values: Tensor


class Masking(NamedTuple):
    """`mask` comes from the draw with the number `draw`. A port may use only its piece of a draw."""

    module: str
    draw: int
    mask: Tensor
    masked: Tensor


class Masks(NamedTuple):
    """`redrawn` are the draws of the backward pass, which only recomputation makes.

    `places` are the modules that draw a mask of any size. In `hiding_places`, a fused kernel does so unseen.
    """

    drawn: list[Draw]
    redrawn: list[Draw]
    applied: list[Masking]
    places: set[str]
    hiding_places: set[str]


class MaskRecorder(TorchDispatchMode):
    def __init__(self, place: Callable[[], Place] = current_module.current) -> None:
        super().__init__()
        self.masks, self._place = Masks([], [], [], set(), set()), place
        # By id, the tensors that are made from a draw alone. They are kept, so that no id comes again.
        self._random: dict[int, tuple[Tensor, int]] = {}

    def __torch_dispatch__(self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper, such as a DTensor, comes back here as its local tensor
        if any(kind is not Tensor for kind in types):  # the fakes on which DTensor tries an op
            return func(*args, **kwargs or {})
        op = func.overloadpacket
        source = self._source_of(op, args) if self._random else None
        result = func(*args, **kwargs or {})
        if op is _aten.native_dropout and (number := self._note_draw(result[1])) is not None:
            self._note_masking(number, result[1], args[0])
        elif op in _DRAWING:
            source = self._note_draw(result)
        elif torch.Tag.nondeterministic_seeded in func.tags and _has_dropout(func, args, kwargs or {}):
            self.masks.hiding_places.add(self._place().name)
        if source is not None and isinstance(result, Tensor):
            self._random[id(result)] = result, source
        return result

    def _source_of(self, op: Any, args: Sequence[Any]) -> int | None:
        """The draw that an op's result is made from alone. If the op applies it to values, that is noted."""
        mask = next((each for each in args if id(each) in self._random), None)
        if mask is None or running_node() is not None:
            return None
        number = self._random[id(mask)][1]
        others = (each for each in tensors_in(args).values() if id(each) not in self._random)
        values = next((each for each in others if each.is_floating_point() and each.numel() > 1), None)
        if values is None:
            return number
        if op in _MASKING:
            self._note_masking(number, mask, values)
        if op is _aten.mul_:  # which may turn the mask into values
            self._random.pop(id(args[0]), None)
        return None

    def _note_draw(self, values: Tensor) -> int | None:
        """Returns its number, if it is of the forward pass."""
        if type(values) is not Tensor or values.numel() < 2:  # a fake, or a seed
            return None
        self.masks.places.add(self._place().name)
        if values.numel() < LEAST_ELEMENTS:
            return None
        is_forward = running_node() is None
        draws = self.masks.drawn if is_forward else self.masks.redrawn
        draws.append(Draw(self._place().name, plain_copy(values)))
        return len(draws) - 1 if is_forward else None

    def _note_masking(self, number: int, mask: Tensor, values: Tensor) -> None:
        module, kept = self.masks.drawn[number].module, plain_copy(mask) != 0
        if (
            kept.numel() >= LEAST_ELEMENTS and kept.any() and not kept.all()
        ):  # noise that drops nothing is no mask
            self.masks.applied.append(Masking(module, number, kept, plain_copy(values)))


def _has_dropout(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    names = (argument.name for argument in func._schema.arguments)
    return bool((dict(zip(names, args, strict=False)) | kwargs).get("dropout_p"))
