"""Sends each op's examples to the ranks, and makes a table of the verdicts."""

from collections.abc import Sequence
from typing import Any

from hypothesis.errors import Flaky

from conformance.checks.layout_oracle import on_rank, reference
from conformance.checks.layout_oracle.examples import OUTPUT, Example, Observation, name_places
from conformance.checks.layout_oracle.sampling import (
    crossed_examples,
    explore,
    tabled_examples,
)
from conformance.checks.layout_oracle.signatures import Signature, signatures
from conformance.findings import Failure
from conformance.ranks.pool import RankPool

# A rank may import the library first, which is no wait in a collective.
_IMPORT_SECONDS = 120

Table = dict[str, str]


def judge_rules(pool: RankPool, seed: int) -> dict[str, Any]:
    """Raises Failure at the first wrong rule. Otherwise returns verdicts that don't depend on the seed.

    Calls with the same verdicts share an entry. `unjudged` lists the ruled ops that the oracle doesn't know.
    """
    known = signatures()
    ruled = pool.run(on_rank.ruled_ops, timeout=max(pool.timeout, _IMPORT_SECONDS))[0]
    calls_by_table: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for op, signature in known.items():
        _judge_drawn(pool, op, signature, seed)
        if crossed := crossed_examples(op, next(iter(signature.tabled.values())), pool.world_size):
            _judge(pool, crossed)
        for caption, call in signature.tabled.items():
            table = _judge_tabled(pool, tabled_examples(op, call, pool.world_size))
            calls_by_table.setdefault(tuple(table.items()), []).append(op + caption)
    verdicts = {" ".join(calls): dict(table) for table, calls in calls_by_table.items()}
    return {"verdicts": verdicts, "unjudged": [op for op in ruled if op not in known]}


def _judge(pool: RankPool, examples: Sequence[Example]) -> list[Observation]:
    """Returns what rank 0 saw of each example."""
    by_rank = pool.run(on_rank.observe, examples)
    for example, *seen in zip(examples, *by_rank, strict=True):
        reference.check(example, seen)
    return by_rank[0]


def _judge_tabled(pool: RankPool, examples: Sequence[Example]) -> Table:
    table = {
        ", ".join(name_places(operand.places) for operand in example.operands): name_places(output.places)
        for example, seen in zip(examples, _judge(pool, examples), strict=True)
        if (output := seen.tensors.get(OUTPUT))
    }
    return table | {"others": "refused"}


def _judge_drawn(pool: RankPool, op: str, signature: Signature, seed: int) -> None:
    """All draws go out in one batch. Only after a failure do they go one by one, for Hypothesis to shrink."""
    examples: list[Example] = []
    explore(op, signature, pool.world_size, seed, examples.append)
    try:
        _judge(pool, examples)
    except Failure as failure:
        if failure.finding.where == op:  # not a hang or a dead rank, where each try costs a new pool
            _raise_shrunk(pool, op, signature, seed)
        raise


def _raise_shrunk(pool: RankPool, op: str, signature: Signature, seed: int) -> None:
    """Returns if the failure doesn't come again."""

    def judge_one(example: Example) -> None:
        _judge(pool, [example])

    try:
        explore(op, signature, pool.world_size, seed, judge_one)
    except Flaky:
        return
