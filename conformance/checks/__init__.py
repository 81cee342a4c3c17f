"""One module for each check. Its `run(trial)` raises a Failure, or returns the facts to snapshot.

A module with `LEAVES_THE_PORT_UNCHANGED` lets the next check of a merged cell go on with the same port.
"""

# In the order in which a cell runs them: those that change the port come last.
CHECKS = (
    "inventory",
    "forward",
    "backward",
    "encoder",
    "generation",
    "sampling",
    "step",
    "dropout",
    "precision",
    "checkpoint",
    "layout",
)
