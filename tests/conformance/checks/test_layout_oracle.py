import json
import re
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from conformance.checks.layout_oracle import judge_rules, judging, pieces, reference
from conformance.checks.layout_oracle.examples import OUTPUT, Example, Held, Observation, Operand
from conformance.checks.layout_oracle.signatures import signatures
from conformance.findings import Failure
from conformance.ranks.pool import RankPool
from fixtures import faulty_rules

# For each planted fault: its op, and what the message must say.
FAULTS = {
    "ScatterTakesSplitIndex": ("scatter_", "the output"),
    "ScatterIgnoresShapes": ("scatter_", "the output|the rule accepts"),
    "BiasOnEveryRank": ("linear", r"the output, as .*P\(sum\)"),
    "BiasOnceForEachAxis": ("linear", r"the output, as P\(sum\).P\(sum\)"),
    "SumForgetsPending": ("sum", "the output"),
    "TanhTakesPendingSum": ("tanh", r"the output, as .*P\(sum\)"),
    "AddsToEverySummand": ("add", r"the output, as .*P\(sum\)"),
    "WrongGradient": ("mul", "the gradient of tensor"),
    "RoundsToFloat32": ("exp", "the output"),
    "RefusesEverything": ("linear", "refused, though no data need move"),
}


def install(name):
    getattr(faulty_rules, name)().install()


def failure_of(launcher, name):
    world_size = 4 if name == "BiasOnceForEachAxis" else 2
    with closing(RankPool(launcher, world_size, timeout=60)) as pool:
        pool.run(install, name)
        with pytest.raises(Failure) as caught:
            judge_rules(pool, seed=0)
    return caught.value.finding


def judge_only(monkeypatch, op, **changes):
    signature = replace(signatures()[op], **changes)
    monkeypatch.setattr(judging, "signatures", lambda: {op: signature})


@pytest.fixture(scope="module")
def facts(ranks):
    return judge_rules(ranks(2), seed=0)


def test_the_table_has_the_verdicts_of_every_rule(facts):
    assert json.loads(json.dumps(facts)) == facts
    assert facts["unjudged"] == []
    assert facts["verdicts"]["linear(x, weight, bias)"] == {
        "R, R, R": "R",
        "R, S0, S0": "S1",
        "R, P(sum), R": "P(sum)",
        "S0, R, R": "S0",
        "S1, S1, R": "P(sum)",
        "P(sum), R, R": "P(sum)",
        "others": "refused",
    }


@pytest.mark.parametrize("world_size", [3, 4])
def test_the_rules_pass_with_one_table_for_any_seed_and_size(ranks, facts, world_size):
    assert judge_rules(ranks(world_size), seed=world_size) == facts


def test_one_rank_passes_and_hypothesis_leaves_no_folder(ranks, monkeypatch, tmp_path):
    judge_only(monkeypatch, "linear")
    monkeypatch.chdir(tmp_path)
    # Hypothesis fixes its default folder at import. This variable is read at the first use.
    monkeypatch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", str(tmp_path / ".hypothesis"))
    assert "sum" in judge_rules(ranks(1), seed=-1)["unjudged"]
    assert not list(tmp_path.iterdir())


def test_every_planted_fault_is_listed():
    assert {port.__name__ for port in faulty_rules.FaultyRulePort.__subclasses__()} == set(FAULTS)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fails_whatever_is_drawn(launcher, monkeypatch, name):
    op, problem = FAULTS[name]
    judge_only(monkeypatch, op, draws=1)
    finding = failure_of(launcher, name)
    assert finding.where == op
    assert finding.kind in ("value", "structure")
    assert finding.ranks
    assert re.search(problem, finding.message), finding.message


def test_a_failure_comes_with_a_shrunk_example(launcher, monkeypatch):
    judge_only(monkeypatch, "linear", draws=200)
    finding = failure_of(launcher, "BiasOnEveryRank")
    assert (finding.kind, finding.where, finding.ranks) == ("value", "linear", (0, 1))
    assert re.search(r"linear\(<1 as \S+>, <1x1 as \S+>, <1 as \S+>\)", finding.message), finding.message


@pytest.mark.parametrize("places", [(0, 0), (1, "sum"), ("avg", "avg"), ("max", None), (0, "min")])
def test_pieces_stand_for_the_whole(places):
    whole, mesh = torch.arange(10.0, dtype=torch.float64).reshape(5, 2), (3, 2)
    held = [pieces.piece_of(whole, places, mesh, at, seed=0) for at in pieces.coordinates(mesh)]
    shards = [pieces.shard_of(whole, places, mesh, at) for at in pieces.coordinates(mesh)]
    torch.testing.assert_close(pieces.reduce_pending(held, places, mesh), shards)
    assert not torch.equal(held[0], held[1]) or not torch.equal(held[0], held[2])


NEG = Example("neg", (2,), (Operand((1,), (None,)),), {}, required=False, with_gradients=False)


def observation(output=None):
    values = {name: tensor.tolist() for name, tensor in reference.unsplit_results(NEG).items()}
    values[OUTPUT] = output or values[OUTPUT]
    return Observation(tensors={k: Held((1,), (None,), torch.float64, (1,), v) for k, v in values.items()})


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        (observation([7.0]), "holds 7"),
        (observation([float("nan")]), "holds nan"),
        (Observation(refusal="neg: no"), "only some ranks refuse"),
        (Observation(error="KeyError: 1"), "KeyError"),
    ],
)
def test_one_wrong_replica_is_named(second, problem):
    reference.check(NEG, [observation(), observation()])
    with pytest.raises(Failure, match=problem) as caught:
        reference.check(NEG, [observation(), second])
    assert caught.value.finding.ranks == (1,)


def test_a_refusal_must_name_the_op():
    with pytest.raises(Failure, match="doesn't name the op"):
        reference.check(NEG, [Observation(refusal="too many values to unpack")] * 2)
