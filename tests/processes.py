"""Waiting for processes that a test started."""

import subprocess
import time


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def assert_all_end(folder):
    """Of the process groups that the ports of `disruptive.py` noted there: servers, judges and ranks."""
    groups = {path.stem for path in folder.glob("*.group")}
    assert groups

    def have_ended():
        listed = subprocess.check_output(["ps", "-A", "-o", "pgid=,stat="], text=True).splitlines()
        return not any(group in groups and "Z" not in state for group, state in map(str.split, listed))

    wait_until(have_ended, 30)
