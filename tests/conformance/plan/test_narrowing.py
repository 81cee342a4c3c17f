"""The search itself, on verdicts that are given. `test_merged_cells.py` runs it on ranks."""

import pytest

from conformance.families.catalogue import FAMILIES
from conformance.families.subject import Subject
from conformance.findings import THE_REFERENCE, Finding, Outcome
from conformance.plan.cases import Case, PortSpec
from conformance.plan.conditions import find_variant
from conformance.plan.meshes import parse_mesh
from conformance.plan.narrowing import Narrower

QWEN3 = FAMILIES["qwen3"]
BIAS, TIE, VOCABULARY = "attention_bias", "tie_word_embeddings", "vocab_size"


def failing_at(where, kind="value"):
    return Outcome("failed", Finding(kind, where, (0,), f"wrong at {where}"))


def results(rules, known=(), variant="sizes1", advises=False):
    """`rules` are conditions and what they bring about; the first that fits counts."""
    judged = []

    def judge(case):
        judged.append(case)
        fitting = (
            outcome for needed, outcome in rules if set(needed) <= set(case.subject.variant.conditions)
        )
        return next(fitting, Outcome("passed"))

    narrower = Narrower(judge, lambda case, where: (case.subject.variant.name, where) in known, advises)
    subject = Subject(QWEN3, find_variant(QWEN3, variant))
    found = list(narrower.results(Case(subject, PortSpec("port", "port"), parse_mesh("tp=2"), "forward", 60)))
    return found, judged


def summary(found):
    return [
        (each.judged.subject.variant.name, each.narrowed.subject.variant.name, each.outcome.status)
        for each in found
    ]


@pytest.mark.parametrize(
    ("needed", "name"),
    [
        ([], "base"),
        ([BIAS], BIAS),
        ([TIE, BIAS], f"{TIE}+{BIAS}"),
        ([TIE, VOCABULARY, BIAS], f"{TIE}+{VOCABULARY}+{BIAS}"),
    ],
)
def test_a_failure_is_narrowed_to_what_it_needs(needed, name):
    found, judged = results([(needed, failing_at("mlp"))])
    assert summary(found) == [("sizes1", name, "failed")]
    assert found[0].explained.finding.message.endswith(
        f"show it: {', '.join(needed)}" if needed else "base fails too"
    )
    assert len(judged) <= 2 + 8 * len(needed)


def test_advice_takes_one_more_run_where_no_feature_is_to_blame():
    rules = [([BIAS], failing_at("mlp"))]
    (_, plain), (found, judged) = results(rules), results(rules, advises=True)
    assert len(judged) == len(plain) + 1
    assert found[0].explained.finding.message.endswith(f'declare declines=["{BIAS}"]')


def test_a_refusal_hides_no_fault():
    found, _ = results([([VOCABULARY], Outcome("refused", reason="odd")), ([BIAS], failing_at("bias"))])
    assert summary(found) == [
        ("sizes1", VOCABULARY, "refused"),
        ("sizes1_without_vocab_size", BIAS, "failed"),
    ]
    assert found[0].explained.reason == "with vocab_size: odd"


def test_conditions_that_are_refused_only_together_are_each_judged():
    found, _ = results([([TIE, VOCABULARY], Outcome("refused", reason="both"))])
    assert [(name, status) for name, _, status in summary(found)[1:]] == [
        (f"sizes1_without_{TIE}", "passed"),
        (f"sizes1_without_{VOCABULARY}", "passed"),
    ]


def test_a_known_failure_hides_no_fault():
    found, _ = results([([TIE], failing_at("head")), ([BIAS], failing_at("bias"))], known=[(TIE, "head")])
    assert summary(found) == [("sizes1", TIE, "failed"), (f"sizes1_without_{TIE}", BIAS, "failed")]
    assert [each.is_known for each in found] == [True, False]


def test_a_known_failure_of_base_does_not_stand_for_one_elsewhere():
    found, _ = results([([BIAS], failing_at("bias")), ([], failing_at("head"))], known=[("base", "head")])
    assert (summary(found), found[0].is_known) == ([("sizes1", BIAS, "failed")], False)


def test_conditions_that_transformers_cannot_join_are_no_fault_of_the_port():
    rules = [([TIE, BIAS], failing_at(THE_REFERENCE, "crash"))]
    assert [status for *_, status in summary(results(rules)[0])] == ["skipped", "passed", "passed"]
    assert [status for *_, status in summary(results(rules, variant=f"{TIE}+{BIAS}")[0])] == ["failed"]


def test_a_reference_that_never_ends_is_not_tried_again():
    found, judged = results([([], failing_at(THE_REFERENCE, "hang"))])
    assert (summary(found), len(judged)) == ([("sizes1", "sizes1", "failed")], 1)
