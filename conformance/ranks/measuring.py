"""Coverage in processes that end by SIGKILL, where coverage.py never gets to save."""

import sys


def save_coverage() -> None:
    """Writes what has run since the last call, if coverage.py is measuring this process."""
    coverage = sys.modules.get("coverage")
    # A user's own module may have that name.
    if coverage and hasattr(coverage, "Coverage") and (running := coverage.Coverage.current()):
        running.get_data()
