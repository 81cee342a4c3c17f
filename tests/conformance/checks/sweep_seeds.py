"""Counts false alarms: every correct port in fixtures/ports, over many seeds. Too slow for the test suite.

Run it as `python -m tests.conformance.checks.sweep_seeds [DTYPE=SEEDS ...]`. Each seed takes another variant.
"""

import sys
from collections import Counter

import conformance
from conformance.families.catalogue import FAMILIES
from tests.conformance.checks.planted import CORRECT
from tests.running import port


def statuses(name, setup, dtype, seed, turn):
    _, family, _, mesh = setup.split()
    variants = [variant.name for variant in FAMILIES[family].variants]
    while True:
        variant = variants[turn % len(variants)]
        try:
            cases = conformance.assert_conforms(
                port(name), family, mesh=mesh, variants=variant, dtype=dtype, seed=seed
            )
        except AssertionError as error:
            if "the first was refused" not in str(error):
                print(error, flush=True)
                return ["failed"]
            turn += 1
        else:
            return [case["status"] for case in cases if case["check"] != "checkpoint" or not case["reason"]]


def main(plan):
    turn, failures = 0, 0
    for dtype, seeds in (entry.split("=") for entry in plan):
        counts = Counter()
        for seed in range(int(seeds)):
            turn += 1
            for setup, names in CORRECT.items():
                for name in names:
                    counts.update(statuses(name, setup, dtype, seed, turn))
            print(f"{dtype}, {seed + 1} seeds: {dict(counts)}", flush=True)
        failures += counts["failed"]
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["bfloat16=5", "float32=5", "float64=20"]))
