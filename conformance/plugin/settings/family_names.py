"""From --hp-family to families: built in, registered by the user, or discovered from a model type."""

import functools

from conformance.families.catalogue import FAMILIES
from conformance.families.subject import EVERY_RULE, Family
from conformance.judge.process import JudgeProcess
from conformance.plugin import options
from conformance.plugin.settings.listed_types import refuse_if_unlisted
from conformance.plugin.settings.names import one_of
from conformance.plugin.settings.request import Request
from conformance.text import find_name

# The group of all model types for which transformers has a tensor-parallel plan.
TP_PLAN_GROUP = "tp_plan"


def known_families(request: Request) -> list[Family]:
    """A user's family takes the place of a built-in one of its name."""
    return list({**FAMILIES, **{family.name: family for family in request.users_families}}.values())


def named_families(request: Request, judge: JudgeProcess) -> list[Family]:
    known = known_families(request)
    choices = {"all": [*known, EVERY_RULE]}
    for family in known:
        for group in family.groups:
            choices.setdefault(group, []).append(family)
    choices |= {family.name: [family] for family in known}
    # Only a name that isn't ours makes the judge start this early.
    ask_for_types = functools.cache(functools.partial(judge.ask, "conformance.judge.queries:model_types"))
    families: list[Family] = []
    for typed in request.names(options.FAMILY):
        if name := find_name(typed, choices):
            families += choices[name]
            continue
        refuse_if_unlisted(typed, [*choices, TP_PLAN_GROUP])
        every_type, with_plan = ask_for_types()
        name = one_of(options.FAMILY, typed, [*choices, TP_PLAN_GROUP, *every_type])
        for model_type in with_plan if name == TP_PLAN_GROUP else [every_type[name]]:
            families += choices.get(model_type) or [
                judge.ask("conformance.judge.queries:family_of", model_type)
            ]
    return list(dict.fromkeys(families))
