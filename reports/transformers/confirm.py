"""Confirms the audit's causes without the harness: `python confirm.py [CAUSE ...]`.

A confirmation asserts that the fault is there. Most then take the suspected cause away, and assert that the
fault goes with it. So one that stops holding means that transformers has changed.
"""

import inspect
import sys

import faults_in_loading
import faults_in_plans
import faults_in_styles
from two_ranks import holds

CONFIRMATIONS = {
    name: function
    for module in (faults_in_styles, faults_in_plans, faults_in_loading)
    for name, function in vars(module).items()
    if inspect.isfunction(function) and function.__module__ == module.__name__ and not name.startswith("_")
}


def main(names: list[str]) -> int:
    if unknown := [name for name in names if name not in CONFIRMATIONS]:
        sys.exit(f"no cause is called {unknown[0]}; there are {', '.join(CONFIRMATIONS)}")
    unconfirmed = []
    for name in names or CONFIRMATIONS:
        print(name, flush=True)
        if not holds(CONFIRMATIONS[name]):
            unconfirmed.append(name)
    print(f"NOT confirmed: {', '.join(unconfirmed)}" if unconfirmed else "all confirmed")
    return bool(unconfirmed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
