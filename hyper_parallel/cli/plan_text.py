"""A plan as tables."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from hyper_parallel.recipes.matching import for_every_layer


def plan_text(plan: dict[str, Any]) -> str:
    weights = Counter(
        (
            for_every_layer(name),
            " x ".join(map(str, each["shape"])),
            ", ".join(axes if isinstance(axes, str) else "+".join(axes) for axes in each["layout"]),
            _size(each["bytes_on_rank"]),
            each["note"] or "",
        )
        for name, each in plan["parameters"].items()
    )
    lines = [f"{plan['parameter_count']:,} parameters on {plan['ranks']} ranks", ""]
    rows = [(name, str(count), *rest) for (name, *rest), count in weights.items()]
    lines += _table([("parameter", "count", "shape", "layout", "each on a rank", ""), *rows])
    for stage in plan["stages"]:
        lines += ["", f"rank {stage['rank']} holds {_size(stage['bytes_on_rank'])} of weights"]
        rows = [
            (each["op"], each["over"], str(each["count"]), _size(each["bytes"]), each["purpose"])
            for each in stage["collectives"]
        ]
        lines += _table([("collective", "over", "count", "in all", "for"), *rows]) if rows else []
    rows_in_batch, length = plan["batch"]
    return "\n".join(
        [*lines, "", f"Collectives are of one training step on {rows_in_batch} x {length} tokens."]
    )


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    ]


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
