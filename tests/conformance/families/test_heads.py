"""Types with another head than the causal one: their names, their batches, and faults that only they show."""

import contextlib
import functools
from pathlib import Path

import pytest

from conformance.baselines.spellings import ID
from conformance.families.batches import IGNORED, batch_names, make_batch
from conformance.families.discovery import discover_family, discoverable_families
from conformance.families.heads import Head
from conformance.families.reference import build_reference
from conformance.families.subject import Subject
from conformance.judge.process import JudgeProcess
from conformance.plan.cases import Case, PortSpec
from conformance.plan.meshes import parse_mesh
from conformance.plan.selection import checks_of
from conformance.ports.built_in import LIBRARY_PORT
from conformance.reference.reach import unreached_weights
from tests.running import run_pytest

PORTS = Path(__file__).with_name("head_ports.py")
BERT, WHISPER = "bert.masked_lm", "whisper.speech_seq2seq"

discovered = functools.cache(discover_family)


@pytest.mark.parametrize(
    ("typed", "name", "head"),
    [
        ("bert", "bert", Head.CAUSAL_LM),
        ("whisper", "whisper", Head.CAUSAL_LM),
        (BERT, BERT, Head.MASKED_LM),
        ("t5", "t5", Head.SEQ2SEQ),
        ("t5.seq2seq", "t5", Head.SEQ2SEQ),
        ("gemma3.image_text", "gemma3", Head.CAUSAL_LM),
        ("bart.masked_lm", "bart.seq2seq", Head.SEQ2SEQ),
        ("xlm-roberta.masked_lm", "xlm-roberta.masked_lm", Head.MASKED_LM),
    ],
)
def test_each_model_has_one_name_which_an_id_gives_back(typed, name, head):
    assert discoverable_families()[typed] == (name, head)
    assert ID.fullmatch(f"{name}-base-tp=2-forward")["family"] == name


@pytest.mark.parametrize(
    ("name", "model_class", "condition", "further_checks"),
    [
        ("llava", "LlavaForConditionalGeneration", "mlp_bias", {"encoder", "generation", "sampling"}),
        ("t5", "T5ForConditionalGeneration", "feed_forward_proj", {"generation", "sampling"}),
        (WHISPER, "WhisperForConditionalGeneration", "encoder_ffn_dim", {"generation", "sampling"}),
        (BERT, "BertForMaskedLM", "vocab_size", set()),
        ("vit", "ViTForImageClassification", "num_labels", set()),
    ],
)
def test_a_type_gets_its_head_with_conditions_and_checks(name, model_class, condition, further_checks):
    subject = Subject(family := discovered(name))
    assert type(build_reference(subject)).__name__ == model_class
    assert condition in {each.name for each in family.variants}
    assert {"encoder", "generation", "sampling"}.intersection(checks_of(family)) == further_checks
    assert unreached_weights(subject) == ()
    first, later = (make_batch(subject, batch_names(subject)[0], shard).labels for shard in (0, 1))
    assert (first != IGNORED).sum() > (later != IGNORED).sum() > 0


def test_the_two_stacks_are_padded_in_other_rows_and_to_other_lengths():
    inputs = make_batch(Subject(discovered("t5")), "right-padded", 0).inputs
    assert inputs["attention_mask"].sum(1).tolist() == [13, 16, 1, 7]
    assert inputs["decoder_attention_mask"].sum(1).tolist() == [9, 17, 20, 1]


@pytest.fixture(scope="module")
def process():
    with contextlib.closing(JudgeProcess()) as process:
        yield process


@pytest.fixture(scope="module")
def judge(process):
    @functools.cache
    def outcome(name, port, check):
        mesh = (
            "fsdp=2" if port not in ("HeadsOfT5", "NoSumInCrossAttention", "BiasOfTheFirstHeads") else "tp=2"
        )
        spec = PortSpec(port, f"{PORTS}:{port}")
        return process.judge(Case(Subject(discovered(name)), spec, parse_mesh(mesh), check, timeout=20))

    return outcome


@pytest.mark.parametrize(
    ("name", "twin", "port", "check", "where"),
    [
        ("t5", "HeadsOfT5", "NoSumInCrossAttention", "generation", "decoder.block.0.layer.1.EncDecAttention"),
        ("t5", "HeadsOfT5", "BiasOfTheFirstHeads", "backward", "encoder.block.0.layer.0.SelfAttention"),
        ("t5", "Sharded", "DropsTheEncoderMask", "forward", "encoder.block.0.layer.0.SelfAttention"),
        ("t5", "Sharded", "DropsTheDecoderMask", "forward", "decoder.block.0.layer.0.SelfAttention"),
        (WHISPER, "Sharded", "KeepsTheLastEncoding", "generation", "model"),
        (BERT, "Sharded", "DropsTheTokenTypes", "backward", "bert.embeddings"),
        ("vit", "Sharded", "ShiftsTheLabels", "backward", "loss"),
    ],
)
def test_a_planted_fault_is_caught_and_its_twin_passes(judge, name, twin, port, check, where):
    right = judge(name, twin, check)
    assert right.status == "passed", right.finding or right.reason
    finding = judge(name, port, check).finding
    assert (finding.kind, finding.where[: len(where)]) == ("value", where), finding.message


@pytest.mark.parametrize(
    ("mesh", "check"),
    [
        ("tp=2", "backward"),  # its batches have no mask, which could hide whether its labels are shifted
        ("tp=2", "dropout"),  # its MLP is no module, but lies inside a checkpointed layer
        ("fsdp=2", "generation"),  # its generate doesn't wait for the other ranks by default
    ],
)
def test_the_library_passes_on_whisper(process, mesh, check):
    port = PortSpec(LIBRARY_PORT, LIBRARY_PORT)
    outcome = process.judge(Case(Subject(discovered(WHISPER)), port, parse_mesh(mesh), check, timeout=20))
    assert outcome.status == "passed", outcome.finding or outcome.reason


def test_a_failure_is_narrowed_and_its_rerun_line_names_the_head():
    choice = "--hp-variant vocab_size+sequence_length --hp-mesh fsdp=2 --hp-check forward"
    run = run_pytest(f"--hp-family BERT.Masked-LM {choice} --hp-port {PORTS}:DropsTheTokenTypes")
    assert run.only(family=BERT)["status"] == "failed"
    assert f"rerun: pytest --hp-family {BERT} --hp-variant base " in run.output, run.output
