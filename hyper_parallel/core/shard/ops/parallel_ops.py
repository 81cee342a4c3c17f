"""The base of every layout rule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.core.layout import Layout
from hyper_parallel.core.shard.arguments import Args, Kwargs, instances_in, map_tensors, tensors_in
from hyper_parallel.core.shard.dtensors import layout_of
from hyper_parallel.core.shard.errors import LayoutError, must_reduce
from hyper_parallel.core.shard.operands import normalize_dim

__all__ = ["DistributedOp"]

Preprocessed = tuple[Args, Kwargs, list[Any]]
Inferred = tuple[tuple[Layout, ...], Any]


class DistributedOp:
    """Says which layouts may go into an op and which come out, such that no rank needs another's data.

    `sound_for` declares the pending reductions that may go in. An op whose name ends in one underscore
    changes its first argument.
    """

    sound_for: tuple[str, ...] = ()
    owners: tuple[Any, ...] = (torch, Tensor, torch.nn.functional)
    # False where `preprocess` only unwraps the call and describes it, which the dispatcher does faster.
    has_own_preprocess = True

    def __init__(self, op_name: str) -> None:
        if not isinstance(op_name, str) or not op_name:
            raise ValueError(f"op_name={op_name!r} must be a name")
        self.op_name = op_name
        self.in_place = op_name.endswith("_") and not op_name.endswith("__")

    def preprocess(self, args: Args, kwargs: Kwargs) -> Preprocessed:
        """The call on local tensors, and all that the verdict depends on. Runs on every call.

        By default that is each tensor's layout, with None for a plain one.
        """
        local_args, local_kwargs = self.localize(args, kwargs)
        return local_args, local_kwargs, [layout_of(tensor) for tensor in tensors_in((args, kwargs))]

    def infer_layout(self, cache_values: Sequence[Any]) -> Inferred:
        """`(output_layouts, extra)`, or ValueError for a combination that would be wrong. Pure; cached."""
        self.check_pending(cache_values)
        raise NotImplementedError(f"{self.op_name}: {type(self).__name__} must override infer_layout")

    def get_expand_impl(
        self, func: Callable[..., Any], infer_result: Inferred, cache_values: Sequence[Any]
    ) -> Callable[..., Any] | None:
        """What to run on the local tensors in place of `func`, or None. Cached."""
        return None

    def run_on_meta(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """The unsplit op on meta tensors, which gives the outputs' whole shapes. Cached."""
        return func(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))

    def variant_for(self, args: Args, kwargs: Kwargs) -> "DistributedOp":
        """The rule for this call, where one function has overloads that need different ones."""
        return self

    def torch_functions(self) -> list[Callable[..., Any]]:
        """What `owners` have under the op's name. An attribute, such as `Tensor.T`, runs as its getter."""
        found: list[Any] = [getattr(owner, self.op_name, None) for owner in self.owners]
        return [each if callable(each) else each.__get__ for each in found if _is_op(each)]

    def refusal(self, problem: str, remedy: str | None = None) -> LayoutError:
        return LayoutError(problem, remedy, self.op_name)

    def localize(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return map_tensors(_to_local, (tuple(args), kwargs))

    def bind(
        self, args: Args, kwargs: Kwargs, required: Sequence[str], optional: Sequence[str] = ()
    ) -> Kwargs:
        """The arguments by name. One that the rule doesn't know is refused, since it might matter."""
        names = (*required, *optional)
        bound = dict(zip(names, args, strict=False))
        unknown = [name for name in kwargs if name not in names or name in bound]
        bound |= kwargs
        if unknown or len(args) > len(names) or any(name not in bound for name in required):
            raise self.refusal(
                f"got {len(args)} positional arguments and the keywords {list(kwargs)}",
                f"the rule takes {', '.join(names)}",
            )
        return bound

    def check_inputs(self, layouts: Mapping[str, Layout | None]) -> list[Layout]:
        """The layouts, once each is known to be a DTensor's, on one mesh, with nothing unsound pending."""
        checked: list[Layout] = []
        for name, layout in layouts.items():
            if layout is None:
                raise self.refusal(f"{name} is a plain tensor", "make it a DTensor")
            if checked and not layout.has_mesh_of(checked[0]):
                first = next(iter(layouts))
                raise self.refusal(f"{first} and {name} are on different meshes: {checked[0]} and {layout}")
            self.check_pending([layout], name)
            checked.append(layout)
        return checked

    def check_pending(self, values: Sequence[Any], name: str = "an input") -> None:
        for layout in instances_in(Layout, values):
            for axis, op in layout.pending.items():
                if op not in self.sound_for:
                    error = must_reduce(name, axis, op)
                    raise self.refusal(error.problem, error.remedy)

    def normalize_dim(self, dim: Any, ndim: int) -> int:
        try:
            return normalize_dim(dim, ndim)
        except LayoutError as error:
            raise self.refusal(error.problem) from None


def _is_op(attribute: Any) -> bool:
    return callable(attribute) or hasattr(attribute, "__get__")


def _to_local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
