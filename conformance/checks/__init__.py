"""One file for each check. Its `run(trial)` raises a Failure, or returns the facts to snapshot."""
