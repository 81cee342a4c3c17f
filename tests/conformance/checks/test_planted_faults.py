import pytest

from tests.running import port, run_pytest, with_ports

EVERY_SWITCH = (
    "--hp-config tie_word_embeddings=true --hp-config attention_bias=true "
    "--hp-config pad_token_id=61 --hp-config num_key_value_heads=1"
)
FAULTS = {
    "faulty_state:UntiesTheHead": ("inventory", "lm_head.weight"),
    "faulty_state:EveryRankKeepsTheFirstShard": ("inventory", "up_proj.weight"),
    "faulty_state:ResetsANormOffTheFirstRank": ("inventory", "model.norm.weight"),
    "faulty_state:LeavesAWeightOnMeta": ("inventory", "layers.1.input_layernorm.weight"),
    "faulty_state:RoundsTheRotaryTable": ("inventory", "inv_freq"),
    "faulty_tp:SkipsTheMlpSum": ("forward", "logits"),
    "faulty_tp:AddsTheBiasOnEveryRank": ("forward", "logits"),
    "faulty_tp:SumsInHalfPrecision": ("forward", "logits"),
    "faulty_tp:DropsTheLastRowOfAVocabularyShard": ("forward", "logits"),
    "faulty_tp:SkipsTheHeadNormSum": ("backward", "k_norm.weight"),
    "faulty_tp:SkipsTheKeyValueSum": ("backward", "v_proj"),
    "faulty_tp:DividesTheBias": ("backward", "o_proj.bias"),
    "faulty_tp:TrainsThePaddingRow": ("backward", "embed_tokens.weight"),
    "faulty_tp:SumsGradientsInHalfPrecision": ("backward", "norm.weight"),
    "faulty_generation:AttendsToLeftPadding": ("generation", "step 0"),
    "faulty_generation:SkipsTheSumWhenDecoding": ("generation", "step 1"),
    "faulty_generation:KnowsOneEndToken": ("generation", "step"),
}
ENCODER_FAULTS = {
    "faulty_encoder:PlansAPatchTwice": "plan_segments",
    "faulty_encoder:GivesIdleRanksNothing": "plan_segments",
    "faulty_encoder:IdleRankLeavesTheGraph": "parameters.py",
    "faulty_encoder:ScalesTheFeatureGradient": "visual.merger",
    "faulty_encoder:EveryRankEncodesEveryImage": "patch_embed",
}


@pytest.fixture(scope="module")
def run():
    ports = with_ports("manual_tp:ManualTP", *FAULTS)
    return run_pytest(f"--hp-family qwen3 --hp-variant base --hp-mesh tp=2 {EVERY_SWITCH}", *ports)


@pytest.fixture(scope="module")
def encoder_run():
    arguments = "--hp-family qwen2_5_vl --hp-check encoder --hp-mesh tp=2 --hp-timeout 5"
    return run_pytest(arguments, *with_ports(*ENCODER_FAULTS))


def test_the_port_that_they_spoil_passes(run):
    assert {case["status"] for case in run.where(port=port("manual_tp:ManualTP"))} == {"passed"}


@pytest.mark.parametrize("name", FAULTS)
def test_its_check_finds_the_fault(run, name):
    check, where = FAULTS[name]
    assert where in run.only(port=port(name), check=check)["finding"]["where"]


@pytest.mark.parametrize("name", ENCODER_FAULTS)
def test_the_encoder_check_finds_the_fault(encoder_run, name):
    assert ENCODER_FAULTS[name] in encoder_run.only(port=port(name))["finding"]["where"]


def test_findings_name_the_likely_cause(run):
    def message(name):
        return run.only(port=port(f"faulty_tp:{name}"), check="backward")["finding"]["message"]

    assert "a reduction is missing" in message("SkipsTheHeadNormSum")
    assert "0.500 times the reference" in message("DividesTheBias")
