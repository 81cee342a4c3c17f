"""The part of a case's facts that the report draws."""

import re
from collections import defaultdict
from typing import Any

from conformance.plan.cases import Case

# The field of report.json for each check that gives a picture.
FIELDS = {"inventory": "shards", "encoder": "packing"}


def picture_of(case: Case, facts: Any) -> dict[str, Any] | None:
    if not facts or case.check not in FIELDS:
        return None
    drawn = {"weights": _layers_folded(facts["shards"])} if case.check == "inventory" else {"batches": facts}
    return {"case": case.id, "ranks": case.mesh.world_size, **drawn}


class Gallery:
    """Keeps one picture for each family, mesh and port, so that the report stays small."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, ...], tuple[tuple[bool, str], dict[str, Any]]] = {}

    def offer(self, record: dict[str, Any], picture: dict[str, Any]) -> None:
        key = (FIELDS[record["check"]], record["family"], record["mesh"], record["port"])
        # The same one wins in whatever order xdist's workers finish.
        precedence = (record["variant"] != "base", record["variant"])
        if key not in self._kept or precedence < self._kept[key][0]:
            self._kept[key] = precedence, picture

    def fields(self) -> dict[str, list[dict[str, Any]]]:
        return {
            field: [self._kept[key][1] for key in sorted(self._kept) if key[0] == field]
            for field in FIELDS.values()
        }


def _layers_folded(shards: dict[str, str]) -> dict[str, str]:
    """Layers whose weight lies alike share an entry: `model.layers.0-27.mlp.up_proj.weight`."""
    layers = defaultdict(list)
    for name, held in shards.items():
        if found := re.fullmatch(r"(.*?\.)(\d+)(\..*)", name):
            layers[found[1], found[3], held].append(int(found[2]))
        else:
            layers[name, "", held] = []
    return {before + _in_runs(numbers) + after: held for (before, after, held), numbers in layers.items()}


def _in_runs(numbers: list[int]) -> str:
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
