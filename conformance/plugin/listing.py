"""The text of --hp-list."""

import contextlib
import textwrap

from conformance.judge.process import JudgeProcess
from conformance.plan.selection import checks_of
from conformance.plugin.settings.family_names import TP_PLAN_GROUP, known_families, named_families
from conformance.plugin.settings.request import Request


def listing(request: Request) -> str:
    with contextlib.closing(JudgeProcess()) as judge:
        families = named_families(request, judge) or known_families(request)
    lines = []
    for family in families:
        lines.append(family.name + "".join(f" (group {group})" for group in family.groups))
        rows = {
            "variants": [variant.name for variant in family.variants],
            "meshes": [*family.meshes, *(f"{mesh} (full)" for mesh in family.full_level_meshes)],
            "library": [
                mesh if mesh in dict(family.axis_cases) else f"{mesh} (full)" for mesh in family.axis_meshes
            ],
            "checks": checks_of(family),
        }
        for title, names in ({"skipped": [family.skip_reason]} if family.skip_reason else rows).items():
            lines += textwrap.wrap(
                "  ".join(names), 100, initial_indent=f"  {title:10}", subsequent_indent=" " * 12
            )
    lines.append(
        f"Any causal-LM model_type of transformers is a family too; {TP_PLAN_GROUP} is all with a TP plan."
    )
    return "\n".join(lines)
