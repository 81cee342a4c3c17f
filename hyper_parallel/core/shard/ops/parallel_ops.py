"""The base of every layout rule."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from hyper_parallel.core.layout import Layout, is_integer
from hyper_parallel.core.shard.arguments import map_tensors, tensors_in
from hyper_parallel.core.shard.dtensors import layout_of, local_of

__all__ = ["DistributedOp"]

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Preprocessed = tuple[Args, Kwargs, list[Any]]
Inferred = tuple[tuple[Layout, ...], Any]


class DistributedOp:
    """Says which layouts may go into an op and which come out, such that no rank needs another's data.

    `sound_for` declares the pending reductions that may go in. An op whose name ends in one underscore
    changes its first argument.
    """

    sound_for: tuple[str, ...] = ()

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

    def refusal(self, problem: str, remedy: str | None = None) -> ValueError:
        return ValueError(f"{self.op_name}: {problem}" + (f"; {remedy}" if remedy else ""))

    def localize(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return map_tensors(local_of, (tuple(args), kwargs))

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

    def check_pending(self, values: Sequence[Any], name: str | None = None) -> None:
        for layout in _layouts_in(values):
            for axis, op in layout.pending.items():
                if op not in self.sound_for:
                    raise self.pending_refusal(name or "an input", layout, axis)

    def pending_refusal(self, name: str, layout: Layout, axis: str, but: str = "") -> ValueError:
        problem = f"{name} is partial, with a pending {layout.pending[axis]} on {axis!r}"
        return self.refusal(problem + (f", but {but}" if but else ""), f"reduce it over {axis!r} first")

    def normalize_dim(self, dim: Any, ndim: int) -> int:
        """As in torch, a tensor with no dimensions takes 0 and -1."""
        count = max(ndim, 1)
        if not is_integer(dim):
            raise self.refusal(f"dim={dim!r} is no integer")
        if not -count <= dim < count:
            raise self.refusal(f"dim={dim} is out of range for {ndim} dimensions")
        return dim % count

    def output_layout(self, mesh: Layout, splits: Sequence[tuple[str, ...]], summed: Iterable[str]) -> Layout:
        """With a sum pending on each of `summed`. Refuses an axis that would have two jobs."""
        jobs = [(axis, f"split dimension {dim}") for dim, axes in enumerate(splits) for axis in axes]
        jobs += [(axis, "hold a pending sum") for axis in summed]
        taken: dict[str, str] = {}
        for axis, job in jobs:
            if axis in taken:
                raise self.refusal(
                    f"in the output, {axis!r} would have to {taken[axis]} and also {job} for another input",
                    f"replicate one of the inputs over {axis!r} first",
                )
            taken[axis] = job
        layout = mesh.with_splits(splits)
        for axis in taken:
            if layout.dim_split_by(axis) is None:
                layout = layout.with_partial(axis, "sum")
        return layout


def describe_split(axes: Sequence[str]) -> str:
    return f"split over {' then '.join(map(repr, axes))}" if axes else "unsplit"


def _layouts_in(values: Sequence[Any]) -> Iterator[Layout]:
    for value in values:
        if isinstance(value, Layout):
            yield value
        elif isinstance(value, tuple | list):
            yield from _layouts_in(value)
