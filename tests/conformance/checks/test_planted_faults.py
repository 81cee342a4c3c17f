"""Holds the default plan to catching every planted fault. Only the case that catches each one is judged."""

import functools
import re
from dataclasses import dataclass, replace

import pytest

from conformance.families.catalogue import FAMILIES
from conformance.importing import load_object
from conformance.judge.process import JudgeProcess
from conformance.plan.cases import PortSpec
from conformance.plan.conditions import find_variant
from conformance.plan.limits import Limits
from conformance.plan.meshes import AXES, OPTIONS, parse_mesh
from conformance.plan.narrowing import Narrower
from conformance.plan.selection import Selection, select_cases
from conformance.ports.built_in import LIBRARY_PORT
from conformance.ports.contract import hooks_of
from conformance.ports.declaration import Declaration
from tests.conformance.checks.planted import CORRECT, FAULTY, HIDDEN_ON, SAME_CONDITION
from tests.running import ROOT, port

CORRECT_NAMES = {name for names in CORRECT.values() for name in names}
FAULTY_NAMES = {name for faults in FAULTY.values() for name in faults}
EVERY_AXIS = Declaration.of(AXES + OPTIONS)


@dataclass(frozen=True)
class Fault:
    family: str
    mesh: str
    model: str
    name: str
    check: str
    where: str
    condition: str | None = None

    def __str__(self):
        return f"{self.family}-{self.model}-{self.mesh}-{self.name}"


# In the table's order, which keeps each reference's results for the next fault.
FAULTS = [Fault(*cell, name, *row) for cell, faults in FAULTY.items() for name, row in faults.items()]


def first_row_of(name):
    return next(fault for fault in FAULTS if fault.name == name)


def read_ports():
    """Each faulty port's declaration and twin. Runs in the judge's process, which has all imports at hand."""
    found = {}
    for name in FAULTY_NAMES:
        kind = load_object(port(name))
        bases = [each.__name__ for each in kind.__mro__]
        twins = [each for base in bases for each in CORRECT_NAMES if each.endswith(f":{base}")]
        found[name] = (
            Declaration.of_port(kind, hooks_of(kind())),
            twins[0] if twins else LIBRARY_PORT,
        )
    return found


def spec_of(name):
    return PortSpec(name, name if name == LIBRARY_PORT else port(name))


def selection_of(family, spec):
    """What `--hp-family` and `--hp-port` ask for, with no other option."""
    return Selection(
        families=[FAMILIES[family]],
        ports=[spec],
        meshes=[],
        checks=[],
        variants=[],
        overrides=(),
        checkpoint=None,
        level="quick",
        dtype="float64",
        seed=0,
        timeout=20,
        limits=Limits(),
        rules=LIBRARY_PORT,
    )


@functools.cache
def default_plan(family, declared):
    cases = select_cases(selection_of(family, PortSpec("any", "any", declared=declared)))
    return {(str(case.mesh), case.subject.variant.name, case.check): case for case in cases}


def planned(fault, declared):
    return default_plan(fault.family, declared).get((fault.mesh, fault.model, fault.check))


class Bench:
    def __init__(self, judge):
        self.judge = judge
        self.ports = judge.ask(f"{__name__}:read_ports")
        self.results = functools.cache(self._results)

    def declared(self, fault):
        return self.ports[fault.name][0]

    def twin(self, fault):
        return self.ports[fault.name][1]

    def case(self, fault, name):
        """The briefer of the cases that this port, and one with every axis, get."""
        cases = [case for each in (self.declared(fault), EVERY_AXIS) if (case := planned(fault, each))]
        assert cases, "the default plan has no such case"
        return replace(max(cases, key=lambda case: case.is_brief), port=spec_of(name))

    def verdict(self, case):
        """The last result: those before it are refusals, after which the judge went on."""
        return self.results(case)[-1]

    def _results(self, case):
        return list(
            Narrower(self.judge.judge, is_known=lambda case, where: False, advises=False).results(case)
        )


@pytest.fixture(scope="module")
def bench():
    judge = JudgeProcess()
    yield Bench(judge)
    judge.close()


def require_a_pass(result):
    assert result.outcome.status == "passed", result.outcome.finding or result.outcome.reason


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_the_fault_is_caught_and_located_and_its_twin_passes(bench, fault):
    require_a_pass(bench.verdict(bench.case(fault, bench.twin(fault))))
    result = bench.verdict(bench.case(fault, fault.name))
    assert (finding := result.outcome.finding), f"it {result.outcome.status}: {result.outcome.reason}"
    assert fault.where in finding.where, finding.message
    assert [each.name for each in result.conditions] == ([fault.condition] if fault.condition else [])


def test_the_default_plan_has_a_case_that_catches_each_fault(bench):
    assert {fault.name for fault in FAULTS if planned(fault, bench.declared(fault))} == FAULTY_NAMES


def test_a_port_with_every_axis_gets_those_cases_too():
    """It gets fewer cells on a further mesh than a port that has only this one."""
    on_its_meshes = [
        fault
        for fault in FAULTS
        if any(mesh == fault.mesh for mesh, _, _ in default_plan(fault.family, EVERY_AXIS))
    ]
    caught = {fault.name for fault in on_its_meshes if planned(fault, EVERY_AXIS)}
    assert caught == {fault.name for fault in on_its_meshes}


@pytest.mark.parametrize(("name", "mesh"), [(name, mesh) for name in HIDDEN_ON for mesh in HIDDEN_ON[name]])
def test_the_fault_needs_its_mesh(bench, name, mesh):
    case = bench.case(first_row_of(name), name)
    require_a_pass(bench.verdict(replace(case, mesh=parse_mesh(mesh))))


def message_of(bench, name):
    return bench.verdict(bench.case(first_row_of(name), name)).outcome.finding.message


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("SkipsTheHeadNormSum", "a reduction is missing"),
        ("SkipsTheMlpSum", "a reduction is missing"),
        ("DividesTheBias", "0.500 times the reference"),
        ("SumsTheMlpTwice", "2.00 times the reference"),
        ("OneRankSkipsASum", "all_reduce of 7168 x float64 in model.layers.0.mlp.down_proj"),
    ],
)
def test_findings_name_the_likely_cause(bench, name, words):
    assert words in message_of(bench, f"faulty_tp:{name}")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (
            "faulty_state:LeavesTheHeadNormsOutOfTheNorm",
            r"left out of the norm: (\S+[qk]_norm.weight(, |$)){4}",
        ),
        ("faulty_state:ClipsReplicasOnEveryRank", r"counted 2 times: \S+norm.weight"),
        ("faulty_state:ClipsByTheLocalNorm", r"only a part is counted: model.embed_tokens.weight"),
        ("faulty_state:ClipsAllButOneWeight", "1 of 25 parameters are wrong, after one optimizer step"),
        ("faulty_state:ForgetsAdamsStepCount", "the optimizer's 'step' is not loaded"),
        (
            "checkpoints:ExportsKeysAsValuesInHalfPrecision",
            "^the exported folder is wrong: \\S+1.self_attn.v_proj",
        ),
        ("checkpoints:ExportsOneShard", r"has shape \(40, 64\), not \(80, 64\)"),
        ("noise:GivesAllHeadsOneSeed", "drop the same elements of different values"),
        ("noise:SeedsResidualMasksApart", "they have the same values, and draw different masks"),
        ("noise:RecomputesWithNewMasks", "draws a new dropout mask"),
        ("low_precision:NormsInTheModelsDtype", "off by a common factor"),
        ("own_engine:HasALearningRateOfZero", "it is zero"),
        ("own_engine:NeverClips", "the first step is right; the second needs clipping"),
        ("own_engine:RoundsItsMasterWeights", "its master weight is rounded"),
        ("as_users_get_it:ReturnsTheModelUntouched", r'declare leaves_alone=\["tp"\]'),
    ],
)
def test_findings_of_real_training_say_what_is_wrong(bench, name, words):
    assert re.search(words, message_of(bench, name))


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (
            "SwapsKeysAndValues",
            [
                "k_proj.weight and v_proj.weight are swapped",
                "k_proj.weight is blocks.0.mixer.qkv.w[24:32 + 56:64]",
            ],
        ),
        (
            "SwapsKeysAndValuesWhileFusing",
            [
                "are swapped in the fused",
                "rank 0, rows 16:24 hold v_proj.weight[0:8], and are used as k_proj",
            ],
        ),
        (
            "CutsGateAndUpAtTheMiddle",
            [
                "w13.w is cut at its middle",
                "rank 1, rows 0:40 hold up_proj.weight[0:40], and are used as gate",
            ],
        ),
        ("FusesHeadsInBlocks", ["not in the order in which the port reads them"]),
        ("KeepsTheRotaryHalves", ["each head of q_proj.weight and k_proj.weight", "rotary embedding"]),
        ("SwapsTheNorms", ["input_layernorm.weight and post_attention_layernorm.weight are swapped"]),
        ("SkipsTheSumOfTheLastMlp", ["down_proj (in the port, blocks.1.ffn.w2)", "a reduction is missing"]),
        (
            "SkipsTheGradientSumOfTheLastQkv",
            [
                "self_attn (in the port, blocks.1.mixer)",
                "gradient of its input is only a part",
                "blocks.1.norm1.w",
            ],
        ),
        ("NormalizesInBfloat16", ["input_layernorm (in the port, blocks.0.norm1)"]),
    ],
)
def test_findings_in_a_foreign_tree_name_both_trees_and_the_slip(bench, name, lines):
    message = message_of(bench, f"foreign_tree:{name}")
    assert [line for line in lines if line not in message] == [], message


def test_a_fault_in_the_code_is_not_taken_for_a_slip_in_the_weights(bench):
    assert "slip" not in message_of(bench, "foreign_tree:ScalesByTheHiddenSize")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("OnlyTheFirstRankGathers", "while exporting"),
        ("JoinsShardsInReverse", "after tp=1 loaded what tp=2 saved"),
        ("DropsTheMomentumOnAnotherMesh", "the optimizer's state"),
        ("OverwritesInPlace", "a killed save"),
        ("TidiesUpOnlyInAHandler", "a killed save"),
        ("StartsAfreshWithoutTheFile", "state.pt is missing"),
        ("OnlyOneRankSeesTheDamage", "is truncated"),
        ("ClearsTheWeightsBeforeItReads", "must change nothing"),
        ("OneRankMapsTheWholeFolder", "did not read on rank 1\n"),
        ("OneRankReadsTheWholeFolder", "more than its own shards on rank 1\n"),
    ],
)
def test_checkpoint_findings_name_the_part_of_the_check(bench, name, words):
    assert words in message_of(bench, f"checkpoints:{name}")


@pytest.mark.parametrize(("family", "mesh"), CORRECT)
def test_correct_ports_that_are_nobodys_twin_pass(bench, family, mesh):
    twins = {bench.twin(fault) for fault in FAULTS}
    for name in (name for name in CORRECT[family, mesh] if name not in twins):
        selection = selection_of(family, spec := spec_of(name))
        base = find_variant(FAMILIES[family], "base")
        for check in ("backward", "step", "dropout", "precision"):
            require_a_pass(
                bench.verdict(selection.case(FAMILIES[family], base, spec, parse_mesh(mesh), check))
            )


def test_every_condition_has_a_fault_of_its_own():
    conditions = {each.name for family in FAMILIES.values() for each in family.variants[1:]}
    assert {SAME_CONDITION.get(name, name) for name in conditions} <= {fault.condition for fault in FAULTS}


def test_every_port_in_the_folder_is_listed():
    for path in (ROOT / "fixtures/ports").glob("*.py"):
        for name in re.findall(r"^class (\w+)\((?!nn\.|torch\.)", path.read_text(), re.MULTILINE):
            assert f"{path.stem}:{name}" in CORRECT_NAMES | FAULTY_NAMES
