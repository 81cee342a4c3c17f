"""Points the layout oracle at DTensor's own dispatch, and prints the first wrong answer for each call.

    python reports/audit_torch_rules.py RANKS [OP ...]

`pytest --hp-family all --hp-check layout --hp-rules torch` judges the same examples, and shows only one.
"""

import sys
from contextlib import closing

from conformance.cases import LIBRARY_PORT, PortSpec
from conformance.checks.layout_oracle.judging import Oracle
from conformance.ranks.launcher import Server
from conformance.ranks.pool import RankPool


def main(ranks: int, names: list[str]) -> None:
    server = Server(["conformance.ranks.group", "conformance.checks.layout_oracle.judging", "torch._dynamo"])
    with closing(server), closing(RankPool(server.launcher, ranks, timeout=20)) as pool:
        oracle = Oracle(pool, PortSpec(LIBRARY_PORT, LIBRARY_PORT), seed=0, natively=True)
        for op in oracle.ops:
            if names and op.name not in names:
                continue
            report = oracle.judge(op)
            print(f"{op.name}: {len(report.wrong)} wrong in {report.examples} examples", flush=True)
            firsts = {}
            for example, finding in report.wrong:
                firsts.setdefault(
                    example and (len(example.mesh), example.with_gradients, finding.kind), finding
                )
            for finding in firsts.values():
                print(
                    *(f"    {line}" for line in finding.message.splitlines()[:3][-2:]), sep="\n", flush=True
                )


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
