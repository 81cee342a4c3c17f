"""Counts false alarms: every correct port in fixtures/ports, over many seeds. Too slow for the test suite.

Run it as `python -m tests.conformance.checks.sweep_seeds [DTYPE=FIRST-LAST ...]`; with no argument, it runs
all of `SEEDS`. Each seed takes another variant, the same in a part of the sweep as in the whole.
`--check NAME`, once for each, narrows it to some checks.
"""

import argparse
import sys
from collections import Counter

import conformance
from conformance.families.catalogue import FAMILIES
from tests.conformance.checks.planted import CORRECT
from tests.running import port

SEEDS = {"float64": range(20), "float32": range(5), "bfloat16": range(5)}
FIRST_VARIANT = {"bfloat16": 1, "float32": 6, "float64": 11}


def statuses(name, family, mesh, dtype, seed, checks):
    variants = [variant.name for variant in FAMILIES[family].variants]
    first = (FIRST_VARIANT[dtype] + seed) % len(variants)
    for variant in variants[first:] + variants[:first]:
        try:
            cases = conformance.assert_conforms(
                port(name), family, mesh=mesh, checks=checks, variants=variant, dtype=dtype, seed=seed
            )
        except AssertionError as error:
            if "the first was refused" not in str(error):
                print(error, flush=True)
                return ["failed"]
        else:
            return [case["status"] for case in cases if case["check"] != "checkpoint" or not case["reason"]]
    print(f"{name} refuses every variant", flush=True)
    return ["failed"]


def parse(part):
    dtype, _, seeds = part.partition("=")
    first, _, last = seeds.partition("-")
    return dtype, range(int(first), int(last or first) + 1)


def main(plan, checks):
    total = Counter()
    for dtype, seeds in plan:
        for seed in seeds:
            counts = Counter()
            for (family, mesh), names in CORRECT.items():
                for name in names:
                    counts.update(statuses(name, family, mesh, dtype, seed, checks))
            print(f"{dtype}, seed {seed}: {dict(counts)}", flush=True)
            total += counts
    print(f"in all: {dict(total)}")
    return total["failed"] > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", type=parse)
    parser.add_argument("--check", action="append", default=[])
    arguments = parser.parse_args()
    sys.exit(main(arguments.parts or SEEDS.items(), arguments.check))
