"""Points the layout oracle at DTensor's own dispatch, op by op.

    python reports/audit_torch_rules.py RANKS [OP ...]

`pytest --hp-family all --hp-check layout --hp-rules torch` judges the same examples, but only all at once.
"""

import sys
from contextlib import closing

from conformance.plan.cases import PortSpec
from conformance.ports.built_in import LIBRARY_PORT
from conformance.ports.hyper_parallel.layout_oracle.judging import Oracle
from conformance.ranks.launcher import Server
from conformance.ranks.pool import RankPool


def main(ranks: int, names: list[str]) -> None:
    server = Server(
        ["conformance.ranks.group", "conformance.ports.hyper_parallel.layout_oracle.judging", "torch._dynamo"]
    )
    with closing(server), closing(RankPool(server.launcher, ranks, timeout=20)) as pool:
        oracle = Oracle(pool, PortSpec(LIBRARY_PORT, LIBRARY_PORT), seed=0, natively=True)
        for op in oracle.ops:
            if names and op.name not in names:
                continue
            report = oracle.judge(op)
            print(f"{op.name}: {len(report.wrong)} wrong in {report.examples} examples", flush=True)
            for line in report.in_short():
                print(f"    {line}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
