"""Hypothesis as the checks use it: seeded, quiet, and leaving no file in the user's folder."""

import tempfile
from collections.abc import Callable
from typing import TypeVar

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.strategies import SearchStrategy

Drawn = TypeVar("Drawn")


def visit_draws(
    strategy: SearchStrategy[Drawn], count: int, seed: str, visit: Callable[[Drawn], None]
) -> None:
    """Visits the same draws for the same seed. If `visit` raises, its last call is on the smallest one."""
    # Even with no database, Hypothesis writes caches.
    with tempfile.TemporaryDirectory(prefix="hp-hypothesis-") as folder:
        set_hypothesis_home_dir(folder)

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=count,
            database=None,
            deadline=None,
            phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
            suppress_health_check=list(hypothesis.HealthCheck),
            report_multiple_bugs=False,
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(strategy)
        def run(drawn: Drawn) -> None:
            visit(drawn)

        try:
            run()
        finally:
            set_hypothesis_home_dir(None)
