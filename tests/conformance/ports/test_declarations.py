import pytest

from conformance import Port, assert_conforms, declare
from conformance.families.catalogue import FAMILIES
from conformance.plan.cases import PortSpec
from conformance.plan.selection import select_cases
from conformance.ports.declaration import Declaration
from tests.conformance.checks.test_planted_faults import selection_of
from tests.running import port


def judge(name, check, mesh="dp=2", family="llama", variants="base"):
    spec = port(name) if ":" in name else f"tests.conformance.ports.lesser_ports:{name}"
    return assert_conforms(spec, family, mesh=mesh, checks=check, variants=variants)


def finding(*arguments, **options):
    with pytest.raises(AssertionError) as raised:
        judge(*arguments, **options)
    return str(raised.value)


@pytest.mark.parametrize(
    ("lacking", "name", "check", "options"),
    [
        ("IgnoresTheMask", "left_padding", "backward", {}),
        ("IgnoresPositions", "packed_rows", "forward", {}),
        ("IgnoresLabels", "labels", "backward", {}),
        ("HasNoAuxiliaryLoss", "auxiliary_loss", "backward", {"family": "qwen3_moe"}),
        ("HasNoBeams", "beam_search", "generation", {}),
        ("DropsTheBiases", "attention_bias", "forward", {"variants": "attention_bias+pad_token_id"}),
    ],
)
def test_a_finding_says_what_to_decline_and_then_the_port_passes(lacking, name, check, options):
    assert f'declare declines=["{name}"]' in finding(lacking, check, **options)
    (case,) = judge(f"no_{name}", check, **options)
    assert case["declined"] == [name]
    assert f"the port declines these, so they were not judged: {name}" in case["notes"]


def test_a_port_may_decline_generation():
    assert 'declines=["generation"]' in finding("CannotGenerate", "generation")
    assert "skipped: the port declines generation" in finding("no_generation", "generation")


def test_a_fault_that_needs_no_feature_gets_no_such_advice():
    assert "declare" not in finding("data_parallel:SumsTheReplicas", "backward")


def test_a_declined_condition_that_the_user_names_is_refused():
    assert "refused: the port declines attention_bias" in finding(
        "no_attention_bias", "forward", variants="attention_bias"
    )


@pytest.mark.parametrize(
    ("lacking", "mesh", "advice", "declared"),
    [
        ("TakesTokens", "tp=2", "declares takes_tokens=True", "foreign_tree:ForeignLlama"),
        ("SplitsTheVocabulary", "tp=2", 'split_logits={"tp": "vocabulary"}', "foreign_tree:ForeignLlama"),
        ("SplitsTheSequence", "tp=2", 'split_logits={"tp": "sequence"}', "by_sequence"),
        ("ComputesInBfloat16", "fsdp=2", "declares mixed_precision=True", "mixed"),
        ("HidesItsWeights", "fsdp=2", "overrides Port.weights", "own_engine:OwnEngine"),
        ("HidesItsGradients", "dp=2", "overrides Port.gradients", "data_parallel:ManualDP"),
    ],
)
def test_a_finding_says_how_to_declare_another_way(lacking, mesh, advice, declared):
    assert advice in finding(lacking, "backward", mesh)
    assert [case["status"] for case in judge(declared, "backward", mesh)] == ["passed"]


def test_accumulation_is_judged_whatever_the_port_declines():
    for check in ("backward", "step"):
        message = finding("overwrites_with_one_kind_of_batch", check, "fsdp=2")
        assert "first wrong gradient" in message
        assert "declare" not in message


def test_pieces_of_the_logits_in_another_order_are_named_as_that():
    assert "not in the ranks' order" in finding("ReversesTheVocabulary", "forward", "tp=2")


def test_pieces_of_the_logits_may_be_unequal():
    assert judge("by_sequence", "backward", "tp=2", variants="sequence_length")[0]["status"] == "passed"


def test_the_judge_does_not_step_weights_that_it_cannot_reach():
    assert "skipped: the port keeps its own weights or gradients" in finding("HasNoStep", "step", "fsdp=2")


def test_gradients_must_have_the_names_of_the_weights():
    assert "but no weight of that name" in finding("GivesGradientsOtherNames", "backward", "fsdp=2")


def test_a_crash_in_a_foreign_tree_names_the_ports_own_module():
    assert "\n  in blocks.1.ffn.w2\n" in finding("CrashesInItsOwnModule", "forward", "tp=2")


def test_a_misspelt_feature_is_a_usage_error():
    with pytest.raises(ValueError, match="'left_pading', which is unknown; did you mean left_padding"):
        judge("misspelt", "forward")


def conditions_by_mesh(**declared):
    spec = PortSpec("any", "any", declared=Declaration.of(**declared))
    cases = select_cases(selection_of("qwen3_moe", spec))
    assert len({case.id for case in cases}) == len(cases)
    found = {}
    for case in cases:
        found.setdefault(str(case.mesh), set()).update(case.subject.variant.conditions)
    return found


def test_uneven_splits_are_left_out_only_where_an_axis_cuts_them():
    axes = ["tp", "fsdp", "ep"]
    every, even = conditions_by_mesh(axes=axes), conditions_by_mesh(axes=axes, declines=["uneven_splits"])
    heads = {"num_key_value_heads", "num_attention_heads", "num_attention_heads_6"}
    assert every["tp=2"] - even["tp=2"] == {*heads, "sequence_length", "vocab_size", "moe_intermediate_size"}
    assert every["fsdp=2,ep=2"] - even["fsdp=2,ep=2"] == {"num_experts"}
    assert "num_key_value_heads_2" in every["tp=4"] - even["tp=4"]
    assert every["fsdp=2"] == even["fsdp=2"]


def test_declining_one_condition_keeps_all_others():
    every, lesser = conditions_by_mesh(), conditions_by_mesh(declines=["attention_bias"])
    assert lesser == {mesh: conditions - {"attention_bias"} for mesh, conditions in every.items()}
    assert "attention_bias" in {each.name for each in FAMILIES["qwen3_moe"].variants}


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"declines": "labels"}, "no list of names"),
        ({"declines": ["beam_search"], "offers": ["beam_search"]}, "both offers and declines beam_search"),
        ({"split_logits": "vocabulary"}, "split_logits='vocabulary'"),
        ({"split_logits": {"dp": "sequence"}}, "split_logits="),
        ({"mixed_precision": "bf16"}, "neither True nor False"),
        ({"mixed_precision": True, "declines": ["bfloat16"]}, "but declines bfloat16"),
    ],
)
def test_a_bad_declaration_names_its_mistake(attributes, words):
    with pytest.raises(ValueError, match=words):
        Declaration.of_port(declare(**attributes)(Port()), hooks=())
