"""Few experts. How many a token takes, their groups and the shared ones stay as they are."""

import math

from conformance.families.discovery import sizes
from conformance.families.discovery.config_fields import Values
from conformance.families.shrinking.counts import counts_named, divided_alike, first_count

KEPT = rf"{sizes.EXPERTS_PER_TOKEN}|{sizes.EXPERT_GROUPS}|topk_group|(n|num|moe_num)_shared_experts"
_LEAST = 8
# A group's score is the sum of its best two, which must leave some out.
_LEAST_IN_A_GROUP = 4


def few_experts(values: Values) -> Values:
    def count(*patterns: str) -> int:
        return values[name] if (name := first_count(values, *patterns)) else 1

    groups = count(sizes.EXPERT_GROUPS)
    # The router must have a choice, also within the groups that it has picked.
    in_a_group = math.ceil(2 * count(sizes.EXPERTS_PER_TOKEN, "top_k") / count("topk_group"))
    least = max(in_a_group, _LEAST if groups == 1 else _LEAST_IN_A_GROUP)
    return {
        name: groups * divided_alike(values[name] // groups, least)
        for name in counts_named(values, sizes.EXPERT_COUNT)
    }
