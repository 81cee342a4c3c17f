"""Groups the failures of audit runs by cause: `python group.py RUN/report.json ...`.

A later report's case takes the place of an earlier one's. Exits with 1 if a failure has no cause. A cause
explains only the types in which it was found, so the same symptom in another type is listed for a look.
"""

import json
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

_REPAIRED_PORT = "SumsEachBatchOnce"
_ACCUMULATION = "accumulated_gradient_summed_again"
_WRONG_VALUES = r"^first (divergence|wrong gradient)"
_CONVERSION = "automatic conversion of the weights"


@dataclass(frozen=True)
class Cause:
    """`name` is its function's in confirm.py. `message` is searched for; the other patterns match whole."""

    name: str
    message: str
    family: str = ".*"
    variant: str = ".*"
    mesh: str = "tp=.*"
    check: str = ".*"

    def explains(self, case: dict) -> bool:
        keys = ("family", "variant", "mesh", "check")
        return all(re.fullmatch(getattr(self, key), case[key]) for key in keys) and bool(
            re.search(self.message, case["finding"]["message"])
        )


CAUSES = [
    Cause("ranks_sample_apart", "each rank draws from a random state of its own", check="sampling"),
    Cause(
        "dropout_wrong_under_either_seeding", "^replicas drift(?s:.*)drop the same elements", check="dropout"
    ),
    Cause("heads_cut_in_two", "is invalid for input of size", variant=r"num_(attention|key_value)_heads.*"),
    Cause("activation_gradient_not_summed", r"gradient: \S+act_fn\.alpha_[pn]", "apertus.*"),
    Cause("head_norm_gradient_not_summed", "a reduction is missing", "phi", "qk_layernorm"),
    Cause("head_norm_gradient_not_summed", "a reduction is missing", "glm4_moe", "use_qk_norm"),
    Cause("queries_meet_wrong_kv_heads", "must match the size", "minicpm5_moe", r"num_\w+_heads(_6)?"),
    Cause("norm_weight_for_all_heads", "must match the size", "cohere", "use_qk_norm"),
    Cause("queries_left_whole", "must match the size", "glm4_moe_lite", "q_lora_rank"),
    Cause("mask_for_all_heads", r"must match the size.*\nin \S+self_attn\n", "doge"),
    Cause("sparsity_from_local_statistics", r"^first (divergence: \S+\.mlp,|wrong gradient)", "gemma3n_text"),
    Cause("view_changed_in_place", "is a view and is being modified inplace", "llama4(_text)?"),
    Cause("projections_clamped_in_place", "is a view and is being modified inplace", "olmoe?", "clip_qkv"),
    Cause("sharded_before_chunk", _WRONG_VALUES, "hrm_text", mesh=".*"),
    Cause(
        "sharded_before_concatenate",
        r"^first divergence: \S+\.0\.(self|linear)_attn",
        "bailing_hybrid|kimi_linear|olmo_hybrid",
        mesh="fsdp=2",
    ),
    Cause("sharded_before_split", _CONVERSION, "param2moe|sarvam_moe", mesh=".*"),
    Cause("sharded_before_split", _CONVERSION, "lara_mini", mesh="fsdp=2"),
    Cause(
        "query_taken_for_an_expert",
        f"{_CONVERSION}|ignore_mismatched_sizes",
        "inkling2_loop_text",
        mesh="fsdp=2",
    ),
    Cause("buffer_left_uninitialised", r"^first divergence: \S+\.mamba", "falcon_h1", mesh="fsdp=2"),
    Cause(_ACCUMULATION, r"^first wrong gradient: \S+norm\.weight(?s:.*)accumulated batches"),
]


def cause_of(case: dict, repaired: dict[str, dict]) -> str | None:
    name = next((cause.name for cause in CAUSES if cause.explains(case)), None)
    # That fault hides later ones, so it explains a case only if the repaired port has run it too.
    if name == _ACCUMULATION and repaired.get(_key(case), case) is case:
        return None
    return name


def _key(case: dict) -> str:
    return " / ".join(case[key] for key in ("family", "variant", "mesh", "check"))


def _print_counts(cases: list[dict]) -> None:
    parts = defaultdict(list)
    for case in cases:
        parts[f"{'base' if case['variant'] == 'base' else 'variants'} at {case['mesh']}"].append(case)
    for title, part in {**parts, "all": cases}.items():
        judged = {case["family"] for case in part if case["status"] in ("passed", "failed")}
        failing = {case["family"] for case in part if case["finding"] and case["check"] != "sampling"}
        statuses = dict(Counter(case["status"] for case in part))
        print(f"{title}: {len(judged)} types judged, {len(failing)} fail beyond sampling; cases: {statuses}")


def main(paths: list[str]) -> int:
    if not paths:
        sys.exit(__doc__)
    cases, repaired = {}, {}
    for path in paths:
        report = json.loads(Path(path).read_text())
        if not report["complete"]:
            print(f"{path} is of a run that didn't finish")
        for case in report["cases"]:
            (repaired if case["port"].endswith(_REPAIRED_PORT) else cases)[_key(case)] = case
    _print_counts(list((repaired | cases).values()))
    by_cause = defaultdict(list)
    for case in (*cases.values(), *repaired.values()):
        if case["finding"]:
            by_cause[cause_of(case, repaired)].append(case)
    unexplained = by_cause.pop(None, [])
    for name, failures in by_cause.items():
        types = sorted({case["family"] for case in failures})
        print(f"\n{name}: {len(failures)} cases in {len(types)} types\n  {', '.join(types)}")
    for case in unexplained:
        print(f"\nUNEXPLAINED {case['id']}\n{case['finding']['message']}")
    print(f"\n{len(unexplained)} failures have no cause")
    return bool(unexplained)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
