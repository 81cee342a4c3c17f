"""Coverage in processes that end by SIGKILL, where coverage.py never gets to save."""

import signal
import sys
from typing import Any


def save_coverage() -> None:
    """Writes what has run since the last call, if coverage.py is measuring this process."""
    coverage: Any = sys.modules.get("coverage")
    # A user's own module may have that name.
    running = hasattr(coverage, "Coverage") and coverage.Coverage.current()
    # The checkpoint check has a rank die on writing a large file. That file must not be this one.
    if running and signal.getsignal(signal.SIGXFSZ) != signal.SIG_DFL:
        running.get_data()
