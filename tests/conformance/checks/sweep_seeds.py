"""Counts false alarms: correct ports on cells drawn from the default plan, over many seeds and all dtypes.

Too slow for the test suite. Run it as `python -m tests.conformance.checks.sweep_seeds`. A draw is a model,
a seed, a dtype and a check. It is judged on each mesh and port of its block, which share its reference.
"""

import argparse
import contextlib
import itertools
import random
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from conformance.families.catalogue import FAMILIES
from conformance.judge.process import JudgeProcess
from conformance.plan.meshes import parse_mesh
from conformance.plan.narrowing import Narrower
from conformance.ports.built_in import BUILT_IN, LIBRARY_PORT
from tests.conformance.checks.planted import CORRECT
from tests.conformance.checks.test_planted_faults import default_plan, selection_of, spec_of

DTYPES = ("float64", "float32", "bfloat16")
# Those whose verdicts depend on bounds or on chance.
CHECKS = ("forward", "backward", "generation", "sampling", "step", "dropout", "precision")
DRAWS_IN_A_BLOCK = 6
# More would not stay warm.
PORTS_IN_A_BLOCK = 5


def block(number, checks):
    """Every other block is of a family that has ports in fixtures/ports."""
    draw = random.Random(number)
    name = draw.choice(
        [family for (family, _), names in CORRECT.items() for _ in names] if number % 2 else list(FAMILIES)
    )
    planned = default_plan(name, BUILT_IN[LIBRARY_PORT].declared).values()
    models = list(dict.fromkeys(case.subject.variant for case in planned))
    meshes = list(dict.fromkeys(case.mesh for case in planned))
    places = [(spec_of(LIBRARY_PORT), mesh) for mesh in meshes if mesh.world_size == 2 or draw.random() < 0.1]
    others = [
        (spec_of(port), parse_mesh(mesh))
        for (family, mesh), ports in CORRECT.items()
        if family == name
        for port in ports
    ]
    if number % 2:
        places = draw.sample(others, min(PORTS_IN_A_BLOCK, len(others)))
    for turn in range(DRAWS_IN_A_BLOCK):
        selection = replace(
            selection_of(name, None), seed=draw.randrange(1, 2**31), dtype=DTYPES[turn % 3], timeout=60
        )
        model, check = draw.choice(models), draw.choice(checks)
        cases = (selection.case(FAMILIES[name], model, port, mesh, check) for port, mesh in places)
        yield from (replace(case, is_brief=turn >= len(DTYPES)) for case in cases)


def judge_blocks(numbers, checks, counts, wanted):
    with contextlib.closing(JudgeProcess()) as judge:
        narrower = Narrower(judge.judge, is_known=lambda case, where: False)
        for case in (case for number in numbers for case in block(number, checks)):
            if counts["all"]["passed"] >= wanted:
                return
            outcome = list(narrower.results(case))[-1].explained
            for key in ("all", case.subject.dtype, case.check):
                counts[key][outcome.status] += 1
            if counts["all"].total() % 100 == 0:
                print(dict(counts["all"]), flush=True)
            if outcome.finding:
                print(
                    f"{case.id}, {case.subject.dtype}, seed {case.subject.seed}\n{outcome.finding.message}\n",
                    flush=True,
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=2000, help="how many must have passed")
    parser.add_argument("--first-block", type=int, default=0, help="another gives other draws")
    parser.add_argument("--check", action="append", choices=CHECKS)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    numbers, counts = itertools.count(arguments.first_block), defaultdict(Counter)
    with ThreadPoolExecutor(arguments.workers) as threads:
        work = (numbers, arguments.check or CHECKS, counts, arguments.cells)
        for each in [threads.submit(judge_blocks, *work) for _ in range(arguments.workers)]:
            each.result()
    for key, statuses in sorted(counts.items()):
        print(f"{key}: {dict(statuses)}")
    return counts["all"]["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
