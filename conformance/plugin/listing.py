"""The text of --hp-list."""

import contextlib
import textwrap

import pytest

from conformance.families.heads import Head
from conformance.families.subject import EVERY_RULE
from conformance.judge.process import JudgeFailed, JudgeProcess
from conformance.plan.cells import default_cells
from conformance.plan.conditions import named_models
from conformance.plan.default_meshes import full_meshes, own_meshes
from conformance.plan.limits import Limits
from conformance.plan.selection import checks_of
from conformance.plugin import options
from conformance.plugin.settings.family_names import TP_PLAN_GROUP, known_families, named_families
from conformance.plugin.settings.reading import read_port, read_shrunk_family, with_declaration
from conformance.plugin.settings.request import Request
from conformance.ports.built_in import LIBRARY_PORT
from conformance.report.shrinkage import shrinkage_lines, shrinkage_record


def listing(request: Request) -> str:
    with contextlib.closing(JudgeProcess()) as judge:
        try:
            shrunk = read_shrunk_family(request, judge)
        except JudgeFailed as failed:
            raise pytest.UsageError(f"{failed}\n{failed.output}") from None
        families = [shrunk] if shrunk else named_families(request, judge) or known_families(request)
        port = read_port(request, (request.values(options.PORT) or [LIBRARY_PORT])[0])
        declared = with_declaration(port, Limits(), 60, judge).declared
    lines = shrinkage_lines(shrinkage_record(families, request.value(options.SHRINK)))
    for family in families:
        lines.append(family.name + "".join(f" (group {group})" for group in family.groups))
        axes = declared.axes_for(family.name)
        cells = [] if family == EVERY_RULE else default_cells(family, axes)
        quick = list(dict.fromkeys(cell.mesh for cell in cells)) or own_meshes(family, axes)
        rows = {
            "variants": [variant.name for variant in family.variants],
            **{name: list(model.conditions) for name, model in named_models(family).items()},
            "meshes": [
                *map(str, quick),
                *(f"{mesh} (full)" for mesh in full_meshes(family, axes) if mesh not in quick),
            ],
            "cells": [f"{cell.variant.name}/{cell.mesh}" for cell in cells],
            "checks": checks_of(family),
        }
        for title, names in ({"skipped": [family.skip_reason]} if family.skip_reason else rows).items():
            lines += textwrap.wrap(
                "  ".join(names), 100, initial_indent=f"  {title:10}", subsequent_indent=" " * 12
            )
    lines += [
        f"A model_type of transformers is a family too; {TP_PLAN_GROUP} is all with a TP plan.",
        f"TYPE.HEAD picks a head, TYPE the first it has: {'  '.join(head.suffix for head in Head)}",
    ]
    return "\n".join(lines)
