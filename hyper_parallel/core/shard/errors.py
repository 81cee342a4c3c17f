"""How an op is refused."""

from collections.abc import Sequence


class LayoutError(ValueError):
    """The op would need communication in these layouts. A rule's helpers leave `op` for the rule to name."""

    def __init__(self, problem: str, remedy: str | None = None, op: str | None = None) -> None:
        super().__init__(problem, remedy, op)
        self.problem, self.remedy, self.op = problem, remedy, op

    def __str__(self) -> str:
        return (
            (f"{self.op}: " if self.op else "") + self.problem + (f"; {self.remedy}" if self.remedy else "")
        )


class MissingRuleError(NotImplementedError):
    def __init__(self, op: str) -> None:
        super().__init__(op)
        self.op = op

    def __str__(self) -> str:
        return f"{self.op} has no layout rule; add one with register_rule"


def describe_split(axes: Sequence[str]) -> str:
    return f"split over {' then '.join(map(repr, axes))}" if axes else "unsplit"


def must_gather(name: str, dim: int, axes: Sequence[str], why: str = "the op needs it whole") -> LayoutError:
    return LayoutError(
        f"dimension {dim} of {name} is {describe_split(axes)}, but {why}",
        f"redistribute {name} to Replicate() on {' and '.join(map(repr, axes))} first",
    )


def must_reduce(name: str, axis: str, reduction: str, but: str = "") -> LayoutError:
    problem = f"{name} is partial, with a pending {reduction} on {axis!r}"
    return LayoutError(problem + (f", but {but}" if but else ""), f"reduce it over {axis!r} first")
